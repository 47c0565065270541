"""Timing calls from the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_LEAST_RUNS = 3


@dataclass(frozen=True)
class Timing:
    runs: int
    first_ms: float  # It records the command buffers, and is left out of the rest.
    least_ms: float
    median_ms: float
    p90_ms: float


def time_calls(call: Callable[[], object], seconds: float, runs: int | None = None) -> Timing:
    """Times `runs` calls, or as many as fit in `seconds`. A tenth of that time goes first, to raise the GPU's clock."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    first, start = timed(), time.perf_counter()
    while time.perf_counter() - start < seconds / 10:
        call()
    times: list[float] = []
    while len(times) < (runs or _LEAST_RUNS) or (not runs and time.perf_counter() - start < seconds):
        times.append(timed())
    return Timing(len(times), first, *map(float, np.percentile(times, [0, 50, 90])))
