"""How a contender is timed and judged. It is a function that returns only once its results are on the host."""

import shutil
import statistics
import subprocess
import time

import torch

from pumice.plan.model import Segment, Space

LEAST_COSINE = {"fp32": 0.999999, "fp16": 0.999}


def latency(call, inputs, runs=100, seconds=2.0):
    """Median milliseconds over `runs` calls after a tenth as many to warm up. Slow calls stop at `seconds`."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < runs * 11 // 10 and (len(times) < 4 or time.perf_counter() < deadline):
        start = time.perf_counter()
        call(*inputs)
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times[max(1, len(times) // 11) :]), 4)


def clock_under_load(call, inputs):
    """The GPU's clock in MHz while it serves these calls, where NVIDIA's tool can tell. It warms the GPU up too."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=clocks.sm", "--format=csv,noheader,nounits"]
    warm = time.perf_counter() + 0.1
    while time.perf_counter() < warm:
        call(*inputs)
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            call(*inputs)
        return next((int(word) for word in process.stdout.read().split() if word.isdigit()), None)


def cosine(got, want):
    """The least cosine of any output, and 0 if one has the wrong shape or is not finite."""
    pairs = list(zip(got, want, strict=True))
    if any(a.shape != b.shape or not a.isfinite().all() for a, b in pairs):
        return 0.0
    return min(float(torch.cosine_similarity(a.double().flatten(), b.double().flatten(), 0, 1e-30)) for a, b in pairs)


def is_right(got, want, precision, ranked):
    if (similarity := cosine(got, want)) > LEAST_COSINE[precision]:
        pairs = zip(got, want, strict=True)  # A cosine is blind to scale.
        return all(abs(a.double().norm() / b.double().norm() - 1) < 0.01 for a, b in pairs)
    if not ranked or not similarity:
        return False
    if precision != "fp32":
        return None
    rows = [torch.cosine_similarity(a.double(), b.double(), -1) for a, b in zip(got, want, strict=True)]
    return all((row > 0.9999).double().mean() >= 0.95 for row in rows)  # A few near-ties may change places.


def activation_memory(program):
    """The arenas' bytes over those of the largest set of activations that any one dispatch finds live."""
    ratios = [1.0]
    for segment in (stage for stage in program.plan.methods[0].stages if isinstance(stage, Segment)):
        live, most = set(), 0
        for dispatch in reversed(segment.dispatches):
            windows = {(w.buffer, w.offset, w.size): w.writes for w in dispatch.windows if w.space is Space.ARENA}
            most = max(most, sum(size for _, _, size in live | windows.keys()))
            live = (live | windows.keys()) - {place for place, writes in windows.items() if writes}
        ratios += [sum(segment.arenas) / most] if most else []
    return round(max(ratios), 3)
