"""Times the candidate kernels of each distinct node, and remembers the winners for the device and its driver."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

from pumice import cache, progress
from pumice.assembly.kernels import compile_kernels
from pumice.debug import Dump
from pumice.errors import LoweringError, PumiceWarning
from pumice.ir.graph import Node, Role, Tensor
from pumice.ir.index_ranges import at_typical_sizes
from pumice.kernels.generate import candidates, generate
from pumice.kernels.launch import Launch
from pumice.plan.model import Blob, Kernel
from pumice.plan.target import Target
from pumice.tuning.trial import Trial
from pumice.vulkan import Device, open_device
from pumice.vulkan.pipelines import Pipeline, build_pipelines, kernel_statistics
from pumice.vulkan.statistics import Statistics

_SECONDS = 120.0
_MOST_CANDIDATES = 6
_MOST_LEANER = 3
_MINOR_SHARE = 0.03  # A node with less of the model's work than this gets half as many.
_IDLE_SECONDS = 0.5  # After this long without work, a GPU may have lowered its clock.
_MARGIN = 0.98  # A candidate must beat the default by more than the timer's noise.
_DISPATCH_FLOPS = 50_000_000  # Work that takes about as long as an empty dispatch.


@dataclass(frozen=True)
class _Search:
    """One distinct node, with its default candidate first."""

    key: str
    node: Node
    choices: tuple[Hashable, ...]
    work: int
    leaner: tuple[Hashable, ...]  # More to try, if the driver says that the default spills.

    def stored(self) -> Hashable | None:
        record = cache.read("timings", self.key)
        winner = record and json.loads(record)["winner"]
        return next((choice for choice in self.choices + self.leaner if repr(choice) == winner), None)


_Built: TypeAlias = tuple[_Search, Sequence[Launch], Sequence[Kernel], dict[str, Blob]]


def tuned(nodes: Sequence[Node], target: Target, selection: int | str | Device | None) -> list[Hashable]:
    each = [_search_for(node, target) for node in nodes]
    searches, work = {x.key: x for x in each}, Counter[str]()
    for search in each:
        work[search.key] += search.work
    winners = {key: x.choices[0] if len(x.choices) == 1 else x.stored() for key, x in searches.items()}
    missing = []
    for key, own in work.most_common():  # The most work goes first, in case the time runs out.
        if winners[key] is None:
            count = _MOST_CANDIDATES if own >= _MINOR_SHARE * work.total() else _MOST_CANDIDATES // 2
            missing.append(dataclasses.replace(searches[key], choices=searches[key].choices[:count]))
    if missing and (device := _device(target, selection)):
        constants = {x for node in nodes if node.operands for x in node.reads if x.role is Role.CONSTANT}
        weights = sum(at_typical_sizes(x.numel) * x.dtype.itemsize for x in constants)
        winners.update(_search(missing, target, device, weights))
    return [winners[x.key] or x.choices[0] for x in each]


def _search_for(node: Node, target: Target) -> _Search:
    choices = tuple(dict.fromkeys(candidates(node, target)))
    launch = generate(node, target, choices[0])
    sizes = [at_typical_sizes(size) for size in (*launch.constants, *launch.groups) if not isinstance(size, Tensor)]
    key = cache.key(target.name, target.driver, launch.source, repr(sizes), repr(choices))
    # Where tensors share a binding, their places are not known until the plan is laid out. Nor has a trial the data
    # that some sizes depend on.
    placed = any(isinstance(x, Tensor) for x in launch.constants) or bool(node.counts)
    work = at_typical_sizes(launch.flops) + _DISPATCH_FLOPS
    return _Search(key, node, choices[:1] if placed else choices, work, _leaner(node, target))


def _leaner(node: Node, target: Target) -> tuple[Hashable, ...]:
    """The candidates of a target with a quarter fewer registers, whose kernels must take the same form."""
    poorer = dataclasses.replace(target, registers=max(3 * target.registers // 4, 1))
    return tuple(itertools.islice(candidates(node, poorer), _MOST_LEANER)) if poorer.lean == target.lean else ()


def _device(target: Target, selection: int | str | Device | None) -> Device | None:
    device = open_device(selection)
    if (device.target.name, device.target.driver) == (target.name, target.driver):
        return device
    message = f"Kernels for {target.name} cannot be timed on {device.name}, so they are not tuned."
    warnings.warn(message, PumiceWarning, stacklevel=7)
    return None


def _budget() -> float:
    text = os.environ.get("PUMICE_TUNE_SECONDS", str(_SECONDS))
    try:
        if (seconds := float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    raise LoweringError(f"PUMICE_TUNE_SECONDS is {text!r}. Set it to a number of seconds, or unset it.")


def _search(searches: Sequence[_Search], target: Target, device: Device, weights: int) -> dict[str, Hashable]:
    seconds = _budget()
    deadline = time.monotonic() + seconds
    winners: dict[str, Hashable] = {}
    records, last_busy = [], -math.inf
    with contextlib.closing(_built(searches, target, device)) as built:
        for search, launches, kernels, blobs in progress.track(built, "Tuning", len(searches)):
            if time.monotonic() >= deadline:
                message = (
                    f"Tuning stopped after {seconds:g} s with {len(searches) - len(winners)} kernels left, which keep "
                    "their defaults. Compile again to go on from there, or raise PUMICE_TUNE_SECONDS."
                )
                warnings.warn(message, PumiceWarning, stacklevel=7)
                break
            compiled = kernel_statistics(device, kernels, blobs)
            if kernels[0] in compiled and compiled[kernels[0]].spills:
                more = tuple(choice for choice in search.leaner if choice not in search.choices)
                search = dataclasses.replace(search, choices=search.choices + more)
                launches = [*launches, *(generate(search.node, target, choice) for choice in more)]
                kernels = compile_kernels(launches, target, blobs)
                compiled = kernel_statistics(device, kernels, blobs)
            with Trial(search.node, device, weights) as trial:
                trial.load(launches, kernels, blobs)
                if time.monotonic() - last_busy > _IDLE_SECONDS and not target.software:
                    trial.warm_up()
                winner, times = _race(trial)
            last_busy = time.monotonic()
            winners[search.key] = search.choices[winner]
            records.append(_record(search, launches[0], times, winner, [compiled.get(x) for x in kernels]))
            cache.write("timings", search.key, json.dumps(records[-1]).encode())
    Dump()("tuning.json", lambda: json.dumps(records, indent=1))
    return winners


def _built(searches: Sequence[_Search], target: Target, device: Device) -> Generator[_Built, None, None]:
    """Each search with its kernels. Compilers work on the next batch, in threads, while this one is timed."""

    def build(launches: Sequence[Launch]) -> tuple[Sequence[Kernel], dict[str, Blob], list[Pipeline]]:
        blobs: dict[str, Blob] = {}
        kernels = compile_kernels(launches, target, blobs)
        return kernels, blobs, build_pipelines(device, kernels, blobs, save=False, counted=True)

    size = max((os.cpu_count() or 1) // 2, 1)
    batches = [searches[start : start + size] for start in range(0, len(searches), size)]
    waiting = None
    with ThreadPoolExecutor(1) as builder:
        for batch in [*batches, ()]:
            launches = [[generate(x.node, target, choice) for choice in x.choices] for x in batch]
            ready, waiting = waiting, (batch, launches, builder.submit(build, [x for own in launches for x in own]))
            if ready:
                kernels, blobs, _alive = ready[2].result()  # A pipeline that is still held is not built again.
                remaining = iter(kernels)
                for search, own in zip(ready[0], ready[1], strict=True):
                    yield search, own, [next(remaining) for _ in own], blobs


def _race(trial: Trial) -> tuple[int, list[float]]:
    """The fastest candidate that gives the default's results, and the time of each."""
    times = trial.seconds()
    faster = sorted((i for i, seconds in enumerate(times) if seconds < _MARGIN * times[0]), key=times.__getitem__)
    expected = trial.results(0) if faster else []
    for number in faster:
        if trial.agree(trial.results(number), expected):
            return number, times
        times[number] = math.inf
    return 0, times


def _record(
    search: _Search, launch: Launch, times: Sequence[float], winner: int, compiled: Sequence[Statistics | None]
) -> dict[str, object]:
    return {
        "kernel": launch.name,
        "operators": list(dict.fromkeys(origin.op for origin in search.node.origins)),
        "extents": [at_typical_sizes(axis.extent) for axis in search.node.axes],
        "flops": at_typical_sizes(launch.flops),
        "winner": repr(search.choices[winner]),
        "microseconds": {
            repr(choice): round(1e6 * seconds, 2) if math.isfinite(seconds) else "other results"
            for choice, seconds in zip(search.choices, times, strict=True)
        },
        "statistics": {repr(choice): vars(x) for choice, x in zip(search.choices, compiled, strict=True) if x},
    }
