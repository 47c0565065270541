"""What compiling, running, saving and loading other weights add to the host's memory, over the model's size.

  python -m benchmarks.memory
  python -m benchmarks.memory --megabytes 4000 lopsided:int4

A case is `even` or `lopsided`, where one tensor is half of the model, with `fp32`, `fp16`, `int8` or `int4`. Each runs
in a new process, after a small model of the same kind has loaded the libraries. Where the device's memory is the
host's, as under a software driver, its copy of the weights is not counted. It needs Linux.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

LIMIT = 0.3
OPTIONS = {"fp32": {}, "fp16": {"precision": "fp16"}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}
WIDTH = 2048


def build(shape, layers, width):
    """Half of the layers store their weights transposed, which the compiler must undo."""
    import torch
    from torch import nn

    class Transposed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(width, width).normal_(std=width**-0.5))

        def forward(self, x):
            return x @ self.weight

    count = layers if shape == "even" else layers // 2
    body = [
        nn.Sequential(Transposed() if n % 2 else nn.Linear(width, width), nn.LayerNorm(width)) for n in range(count)
    ]
    head = [] if shape == "even" else [nn.Linear(width, count * width)]
    return nn.Sequential(*body, *head).eval(), torch.randn(1, width)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(case, megabytes, jobs):
    import torch

    import pumice

    torch.set_num_threads(max(torch.get_num_threads() // jobs, 1))
    shape, kind = case.split(":")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        small, x = build(shape, 4, 256)
        with pumice.compile(small, (x,), **OPTIONS[kind]) as program:
            program(x)
        model, x = build(shape, megabytes * 10**6 // (4 * WIDTH**2), WIDTH)
        size, want = sum(p.nbytes for p in model.parameters()), model(x)
        before, peaks = resident("VmRSS"), []

        def record(copies):
            on_device = copies * program.report().weight_bytes if program.device.target.software else 0
            peaks.append((resident("VmHWM") - before - on_device) / size)
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.

        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        program = pumice.compile(model, (x,), **OPTIONS[kind])
        compiling = time.perf_counter() - start
        error = float((program(x) - want).norm() / want.norm())
        record(1)
        program.save(Path(folder, "model.pumice"))
        record(1)
        for parameter in model.parameters():
            parameter.neg_()
        start = time.perf_counter()
        program.load_state_dict(model.state_dict())
        loading = time.perf_counter() - start
        record(2)  # The old weights stay until the new ones are whole.
    added = " | ".join(f"{peak:.2f}" for peak in peaks)
    print(f"| {case} | {size / 1e6:.0f} | {added} | {compiling:.1f} | {loading:.1f} | {error:.1e} |", flush=True)
    return max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[f"{a}:{b}" for a in ("even", "lopsided") for b in OPTIONS])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="cases to run side by side, which slows each")
    arguments = parser.parse_args()
    columns = "case", "MB", "compile and run", "save", "load_state_dict", "compile, s", "load, s", "relative error"
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|", flush=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=1) as pool:
        peaks = list(pool.map(partial(measure, megabytes=arguments.megabytes, jobs=arguments.jobs), arguments.cases))
    return max(peaks) > LIMIT


if __name__ == "__main__":
    sys.exit(main())
