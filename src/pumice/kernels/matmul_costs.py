"""Ranks the tilings of a product by a model of their time.

A core takes its workgroups in waves of as many as its registers and shared memory hold. A step of a wave takes about as
long as the slowest of: the core's loads, its arithmetic, its traffic in shared memory, one worker's own instructions,
and the wait for memory. The rates were fitted to some thousands of timings on an H100. Only their ratios matter, and
those differ much less from one GPU to another than the rates do.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.kernels.matmul_tiling import UNIT, Footprint, Problem, Tiling, fragment
from pumice.plan.target import Target

_CANDIDATES = 8
_ALIKE = 2  # Candidates of one tile's shape.
_CORE_REGISTERS = 65536
_CORE_SHARED_BYTES = 200_000
_THREAD_REGISTERS = 255


@dataclass(frozen=True)
class _Rates:
    """Of one core, with time in nanoseconds."""

    loaded_bytes: float
    row_bytes: float  # What starting on a row costs, as more bytes.
    products: float
    shared_bytes: float
    worker_products: float  # Of 32 threads.
    latency: float
    overlap: float  # The latency is divided by the stages to this power.
    barrier: float
    result: float  # The time to store one.
    partial: float  # The time to add one slice's part of it.
    staged_registers: float  # For each word that is in flight.
    operand_registers: float  # For each row and column of a worker.
    sharpness: float  # The norm that combines times which overlap in part.
    start: float
    spill: float  # How fast a kernel slows as it runs out of registers.


_MATRIX = _Rates(179, 153, 2150, 187, 235, 264, 0.27, 53, 0.084, 0.065, 0.64, 0.62, 2.8, 840, 1.2)
_SCALAR = _Rates(58, 18, 173, 449, 60, 377, 0.6, 11, 0.25, 0.087, 0.88, 14.2, 2.6, 140, 0.34)


@functools.lru_cache(1024)
def ranked(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The tilings most likely to be fastest, best first."""
    if target.software:
        return (_for_software(problem, target),)
    tilings, _ = space(target, problem.half)
    chosen: list[Tiling] = []
    shapes: Counter[tuple[int, int]] = Counter()
    times = nanoseconds(problem, target)
    for number in np.argsort(times, kind="stable")[: np.isfinite(times).sum()]:
        tiling = tilings[number]
        shapes[tiling.rows, tiling.columns] += 1
        if shapes[tiling.rows, tiling.columns] <= _ALIKE:
            chosen.append(tiling)
        if len(chosen) == _CANDIDATES:
            break
    return tuple(chosen)


def _for_software(problem: Problem, target: Target) -> Tiling:
    """A software driver takes long to build a kernel and gains nothing from hiding latency, so its code is short."""
    if problem.half and (shape := fragment(target)):
        return Tiling("matrix", 4 * shape.m, 4 * shape.n, 2 * shape.k, 4, 2)
    return Tiling("scalar", 32, 32, 8, 8, 8)


def nanoseconds(problem: Problem, target: Target) -> NDArray[np.float64]:
    """The estimate for each tiling of the target's `space`."""
    tilings, table = space(target, problem.half)
    rows, columns, depth, down, across, slices, stages, buffers, threads, shared = table
    matrix = tilings[0].form == "matrix"
    rates, itemsize = _MATRIX if matrix else _SCALAR, 2 if problem.half else 4
    groups = np.ceil(problem.batch * np.ceil(problem.rows / rows) * np.ceil(problem.columns / columns) / target.cores)
    steps = np.ceil(problem.depth / depth)
    loaded, products = (rows + columns) * depth * itemsize, rows * columns * depth

    registers = 10 + (rows * columns * slices + rates.staged_registers * stages * loaded / 4) / threads
    registers += rates.operand_registers * (rows / down + columns / across)
    room = np.minimum(
        _CORE_REGISTERS / (np.minimum(registers, _THREAD_REGISTERS) * threads), _CORE_SHARED_BYTES / shared
    )
    resident = np.clip(room, 1, groups)
    crowding = np.maximum(registers / np.minimum(_THREAD_REGISTERS, _CORE_REGISTERS / threads) - 0.8, 0)

    read = (rows * across + columns * down) * depth * (2 if matrix else 4)
    limits = (
        resident * (loaded + (rows + columns) * rates.row_bytes) / rates.loaded_bytes,
        resident * products / rates.products,
        resident * (read + 2 * loaded) / rates.shared_bytes,
        products / (threads / 32) / rates.worker_products + rates.barrier * (3 - buffers),
        rates.latency / stages**rates.overlap,
    )
    step = np.linalg.norm(limits, rates.sharpness, axis=0) * (1 + rates.spill * crowding)
    results = resident * rows * columns * (rates.result + rates.partial * slices)
    total = groups / resident * (rates.start + steps * step + results)
    return np.where(np.maximum(stages, buffers) <= steps, total, np.inf)


@functools.lru_cache(16)
def space(target: Target, half: bool, matrix: bool = True) -> tuple[tuple[Tiling, ...], NDArray[np.float64]]:
    """Every sensible tiling that fits the target; and their numbers, threads and shared bytes as columns of a table."""
    found = [x for x in (Footprint(tiling, target) for tiling in _tilings(target, half, matrix)) if x.fits]
    if matrix and not found:
        return space(target, half, matrix=False)
    table = [(*tuple(vars(x.tiling).values())[1:], x.invocations, x.shared_units * UNIT) for x in found]
    return tuple(x.tiling for x in found), np.array(table, np.float64).T


def _tilings(target: Target, half: bool, matrix: bool) -> Iterator[Tiling]:
    shape, vector = fragment(target) if half and matrix else None, 8 if half else 4
    if shape:
        form, width, grain, most_threads = "matrix", target.subgroup_size or 1, shape.k, 512
        counts, spans = (1, 2, 4), [(i * shape.m, j * shape.n) for i in (1, 2, 3, 4, 5, 7) for j in (1, 2, 3, 4)]
    else:
        form, width, grain, most_threads = "scalar", 1, 4, 256
        counts, spans = (4, 8, 16), [(i, j) for i in (2, 4, 7, 8) for j in (4, 8)]
    for down, across, slices in itertools.product(counts, counts, (1, 2, 4, 8, 16)):
        threads = down * across * slices * width
        if not 64 <= threads <= most_threads:
            continue
        for (rows, columns), depth in itertools.product(spans, (16, 32, 64, 128, 256)):
            loads = (down * rows + across * columns) * depth / vector / threads
            sums = rows * columns // width
            if depth % (slices * grain) or not 1 <= loads <= 12 or (not shape and sums * depth // slices > 1024):
                continue
            for stages, buffers in itertools.product((1, 2, 3) if shape else (1, 2), (1, 2)):
                if sums + 4 * stages * loads + 40 <= min(_THREAD_REGISTERS - 24, _CORE_REGISTERS // threads):
                    yield Tiling(form, down * rows, across * columns, depth, down, across, slices, stages, buffers)
