"""Ranks the tilings of a product by a model of their time.

A core takes its workgroups in waves of as many as its registers and shared memory hold. A step of a wave takes about as
long as the slowest of: the core's loads, its arithmetic, its traffic in shared memory, one worker's own instructions,
and the wait for memory. The rates were fitted together to timings on an H100, so none is a measurement by itself.
Only their ratios matter here. For another device they are scaled by how its `Core` compares with an H100's.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pumice.kernels.matmul.tiling import UNIT, Footprint, Form, Problem, Tiling, longest_span
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT, Core, Target

_Column: TypeAlias = NDArray[np.float64]

_CANDIDATES = 6
_ALIKE = 2  # Candidates of one tile's shape.
_LEAST_ROOM = 16  # Registers for sums and operands. Some tiling must remain, whatever the budget.
_BOOKKEEPING = 24  # Registers for positions, addresses and counters.
_UNPACKING = 5, 30  # Cycles for a packed weight, and for a span's scale. They were fitted to 280 timings of Q4_K.
_UNPACKING_REGISTERS = 8, 24  # As a rule, and at most.
_OVERCOUNTED = 50  # Registers, for packed weights on NVIDIA. A tile of Q4_K that is counted at 304 takes 244.
_ROW_REGISTERS = 3  # For each vector of uneven rows: where it lies, and which of its taps are padding.
_OVERLAPPED = 0.65  # The share of a step's stores that the matrix units still wait for, in a tiling that overlaps.
_LINE_BYTES = 128
_CYCLE = 0.57  # Nanoseconds.
_GATHER_CODE = 40  # Nanoseconds to fetch the instructions of one gathered element, when a kernel first runs.


@dataclass(frozen=True, kw_only=True)
class _Rates:
    """Of one core, in nanoseconds."""

    start: float  # Of a wave.
    loaded_byte: float
    loaded_row: float
    vector: float  # The instructions that move one.
    gather: float  # Each load of a vector after its first.
    product: float
    worker_product: float  # When 32 threads have the core to themselves.
    shared_byte: float
    stored_byte: float  # While a workgroup fills shared memory, and multiplies nothing.
    barrier: float
    latency: float
    overlap: float  # The latency is divided by the stages to this power.
    sharpness: float  # The norm that combines times which overlap in part.
    result: float
    partial: float  # Adding one slice's part of a result.
    result_pass: float
    least_registers: float
    sum_registers: float
    staged_registers: tuple[float, float]  # For each word of a step: at least, and more for each stage.
    operand_registers: float  # For each row and column of a worker.
    spill: tuple[float, float]  # From what share of the registers a kernel slows, and how fast.
    shallow: float  # What is lost where a step takes less than a line of the cache from each row.

    def on(self, core: Core, *, matrix: bool) -> "_Rates":
        moving, computing = Core.bandwidth / core.bandwidth, Core.products / core.products
        multiplying = Core.matrix_products / core.matrix_products if matrix else computing
        factors = (
            dict.fromkeys(("loaded_byte", "loaded_row", "shared_byte", "stored_byte"), moving)
            | dict.fromkeys(("vector", "gather", "result", "partial"), computing)
            | dict.fromkeys(("product", "worker_product"), multiplying)
        )
        return replace(self, **{name: getattr(self, name) * factor for name, factor in factors.items()})


MATRIX_RATES = _Rates(
    start=410,
    loaded_byte=1 / 92,
    loaded_row=0.05,
    vector=0.004,
    gather=0.05,
    product=1 / 2270,
    worker_product=1 / 567,
    shared_byte=1 / 247,
    stored_byte=1 / 84,
    barrier=85,
    latency=256,
    overlap=0.57,
    sharpness=3,
    result=0.11,
    partial=0.03,
    result_pass=145,
    least_registers=13,
    sum_registers=0.64,
    staged_registers=(0.38, 0.96),
    operand_registers=0.72,
    spill=(1.13, 2.9),
    shallow=0.16,
)
_SCALAR = _Rates(
    start=127,
    loaded_byte=1 / 144,
    loaded_row=0.3,
    vector=0.047,
    gather=0.033,
    product=1 / 256,
    worker_product=1 / 305,
    shared_byte=1 / 472,
    stored_byte=0,
    barrier=55,
    latency=276,
    overlap=0.81,
    sharpness=1.9,
    result=0.087,
    partial=0.075,
    result_pass=135,
    least_registers=4,
    sum_registers=1,
    staged_registers=(3.8, 0.58),
    operand_registers=10.9,
    spill=(0.8, 0.23),
    shallow=0,
)


@functools.lru_cache(1024)
def ranked(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The tilings most likely to be fastest, best first."""
    if target.software:
        return (_for_software(problem, target),)
    tilings, _ = space(target, problem.half)
    chosen: list[Tiling] = []
    shapes: Counter[tuple[int, int]] = Counter()
    times = nanoseconds(problem, target)
    if target.family != "nvidia":  # The times fitted there already say what a spill costs.
        times = _within_budget(times, problem, target)
    elif any(problem.packed):  # Except in the loop, for formats that take more words than those that were timed.
        times = _within_budget(times, replace(problem, addends=0), target, _OVERCOUNTED)
    for number in np.argsort(times, kind="stable")[: np.isfinite(times).sum()]:
        tiling = tilings[number]
        shapes[tiling.rows, tiling.columns] += 1
        if shapes[tiling.rows, tiling.columns] <= _ALIKE:
            chosen.append(tiling)
        if len(chosen) == _CANDIDATES:
            break
    return tuple(chosen)


def _within_budget(times: _Column, problem: Problem, target: Target, slack: int = 0) -> _Column:
    """Rules out the tilings that would spill. If all would, those that come closest stay."""
    excess = live_registers(problem, target) - slack - space(target, problem.half)[1].most_registers
    return np.where(excess <= max(excess[np.isfinite(times)].min(), 0), times, np.inf)


def live_registers(problem: Problem, target: Target) -> NDArray[np.float64]:
    """For each tiling of the target's `space`, the most words that a thread holds at once."""
    tilings, table = space(target, problem.half)
    rows, columns, depth, down, across = table.rows, table.columns, table.depth, table.down, table.across
    slices, stages, overlaps, threads, passes = table.slices, table.stages, table.overlaps, table.threads, table.passes
    sums = rows * columns * slices / threads
    if tilings[0].form == "matrix":
        shape = target.fragment(DType.F16)
        assert shape and target.subgroup_size
        lines = np.where(overlaps, 2 * (rows / down + columns / across), shape.m + columns / across)
        operands = lines * shape.k / 2 / target.subgroup_size
        sums, operands = (x * target.core.fragment_percent / 100 for x in (sums, operands))
    else:
        operands = 4 * rows / down + (4 if target.lean else 16)
    vectors = [np.ceil(side * depth / (8 if problem.half else 4) / threads) for side in (rows, columns)]
    fetched = sum(count * words for count, words in zip(vectors, problem.words, strict=True))
    # Compilers work out what they can of each load's address before the loop.
    addresses = sum(count * (3 * loads - 1) for count, loads in zip(vectors, problem.loads, strict=True))
    looping = addresses + np.where(stages > 0, operands + stages * fetched, np.maximum(operands, fetched))
    looping += _UNPACKING_REGISTERS[1] * (any(problem.packed) and not target.lean)
    results = 4 if target.lean else 2 * rows * columns / threads / passes
    live: NDArray[np.float64] = _BOOKKEEPING + sums + np.maximum(looping, results * (2 + problem.addends))
    return live


def _for_software(problem: Problem, target: Target) -> Tiling:
    """A software driver takes long to build a kernel and gains nothing from hiding latency, so its code is short."""
    deep = 4 if problem.depth > 4 * SOFTWARE_LOOP_LIMIT else 1
    if problem.half and (shape := target.fragment(DType.F16)):
        return Tiling("matrix", 4 * shape.m, 4 * shape.n, 2 * shape.k * deep, 4, 2)
    return Tiling("scalar", 32, 32, 8 * deep, 8, 8)


def nanoseconds(problem: Problem, target: Target) -> NDArray[np.float64]:
    """The estimate for each tiling of the target's `space`."""
    tilings, table = space(target, problem.half)
    rows, columns, depth, down, across, slices, stages, buffers, overlaps, threads, shared, passes, most = table
    matrix = tilings[0].form == "matrix"
    core = target.core
    rates, itemsize = (MATRIX_RATES if matrix else _SCALAR).on(core, matrix=matrix), 2 if problem.half else 4
    groups = np.ceil(problem.batch * np.ceil(problem.rows / rows) * np.ceil(problem.columns / columns) / target.cores)
    steps = np.ceil(problem.depth / depth)
    loaded, products = (rows + columns) * depth * itemsize, rows * columns * depth
    gathers = (rows * (problem.loads[0] - 1) + columns * (problem.loads[1] - 1)) * depth * itemsize / UNIT

    sides = [side for side, packed in zip((rows, columns), problem.packed, strict=True) if packed]
    unpacking = sum(_unpacking(side, depth * itemsize / UNIT, threads, UNIT // itemsize, target) for side in sides)
    fetched = loaded - sum(sides) * depth * (itemsize - 0.7)

    staged = (rates.staged_registers[0] + rates.staged_registers[1] * stages) * (loaded / 4 + gathers)
    staged += _ROW_REGISTERS * problem.uneven * matrix * rows * depth * itemsize / UNIT
    registers = rates.least_registers + (rates.sum_registers * rows * columns * slices + staged) / threads
    registers += rates.operand_registers * (1 + 0.11 * overlaps) * (rows / down + columns / across)
    registers += _UNPACKING_REGISTERS[0] * (any(problem.packed) and not matrix)
    crowding = registers / most
    if target.lean:  # Its loops leave a compiler no way to take more than it must.
        registers, crowding = live_registers(problem, target), np.zeros_like(crowding)
    room = core.registers / (np.minimum(registers, most) * threads)
    resident = np.clip(np.minimum(np.floor(room) if matrix else room, core.shared_bytes // shared), 1, groups)

    read = (rows * across + columns * down) * depth * (2 if matrix else 4)
    waits = rates.barrier * (3 - buffers) + rates.latency * (stages == 0)
    waits += loaded * rates.stored_byte * np.where(overlaps, _OVERLAPPED, 1)
    # Drivers do worse with two buffers, with few threads, and with two stages beside two sets of fragments.
    risk = 1 + 0.08 * (buffers - 1) + 0.04 * (threads < 128) + 0.13 * overlaps * (stages - 1)
    risk += rates.shallow * (depth * itemsize < _LINE_BYTES)
    risk *= 1 + rates.spill[1] * np.maximum(crowding - rates.spill[0], 0)

    def wave(count: _Column) -> _Column:
        limits = (
            count * (fetched * rates.loaded_byte + (rows + columns) * rates.loaded_row + gathers * rates.gather),
            count * (products * rates.product + loaded / UNIT * rates.vector + gathers * rates.gather),
            count * (read + 2 * loaded) * rates.shared_byte,
            products / (threads / 32) * rates.worker_product + waits,
            rates.latency / np.maximum(stages, 1) ** rates.overlap,
        )
        unpacked = unpacking * np.maximum(count * threads / core.products, 1)  # Between barriers, where all else waits.
        step = (np.linalg.norm(limits, rates.sharpness, axis=0) + unpacked) * risk
        results = count * rows * columns * (rates.result + rates.partial * slices) + passes * rates.result_pass
        time: _Column = rates.start + steps * step + results
        return time

    full, rest = np.divmod(groups, resident)
    total = full * wave(resident) + np.minimum(rest, 1) * wave(np.maximum(rest, 1))
    total += (stages + 1) * gathers / threads * _GATHER_CODE
    total *= 1 + 10 * ((gathers > 0) & (crowding > 0.8))
    possible = (np.maximum(stages, buffers) <= steps) & ((overlaps == 0) | (problem.fixed_depth & (steps > 1)))
    return np.where(possible, total, np.inf)


def _unpacking(rows: _Column, vectors: _Column, threads: _Column, width: int, target: Target) -> _Column:
    """The nanoseconds that a thread takes to issue what unpacks its share of so many rows of so many vectors."""
    share = rows * vectors / threads
    span = 2 ** np.floor(np.log2(np.clip(np.minimum(share, vectors), 1, longest_span(target))))
    times: _Column = np.ceil(share / span) * (span * width * _UNPACKING[0] + _UNPACKING[1]) * _CYCLE
    return times


class Table(NamedTuple):
    """The numbers of many tilings side by side: first a `Tiling`'s own, and then what follows from them."""

    rows: _Column
    columns: _Column
    depth: _Column
    down: _Column
    across: _Column
    slices: _Column
    stages: _Column
    buffers: _Column
    overlaps: _Column
    threads: _Column
    shared_bytes: _Column
    passes: _Column
    most_registers: _Column


@functools.lru_cache(16)
def space(target: Target, half: bool, matrix: bool = True) -> tuple[tuple[Tiling, ...], Table]:
    """Every sensible tiling that fits the target."""
    found = [x for x in (Footprint(tiling, target) for tiling in _tilings(target, half, matrix)) if x.fits]
    if matrix and not found:
        return space(target, half, matrix=False)
    table = [
        (
            *[*vars(x.tiling).values()][1:],
            x.invocations,
            x.shared_units * UNIT,
            x.passes,
            target.registers_for(x.invocations),
        )
        for x in found
    ]
    return tuple(x.tiling for x in found), Table(*np.array(table, np.float64).T)


def _tilings(target: Target, half: bool, matrix: bool) -> Iterator[Tiling]:
    shape = target.fragment(DType.F16) if half and matrix else None
    form: Form
    if shape:
        form, width, grain, most_threads = "matrix", target.subgroup_size or 1, shape.k, 512
        counts, spans = (1, 2, 4), [(i * shape.m, j * shape.n) for i in (1, 2, 3, 4, 5, 7) for j in (1, 2, 3, 4)]
    else:
        form, width, grain, most_threads = "scalar", 1, 4, 256
        counts, spans = (4, 8, 16), [(i, j) for i in (2, 4, 7, 8) for j in (4, 8)]
    in_flight = (0, 1) if target.lean else (1, 2, 3) if shape else (1, 2)
    for down, across, slices in itertools.product(counts, counts, (1, 2, 4, 8, 16)):
        threads = down * across * slices * width
        if not 64 <= threads <= most_threads:
            continue
        room = max(min(round(0.75 * (target.registers + 1)), target.core.registers // threads - 40), _LEAST_ROOM)
        for (rows, columns), depth in itertools.product(spans, (16, 32, 64, 128, 256)):
            vectors = (down * rows + across * columns) * depth / (8 if half else 4) / threads
            sums = rows * columns // width
            too_long = form == "scalar" and not target.lean and sums * depth // slices > 1024
            if depth % (slices * grain) or not 1 <= vectors <= (16 if shape else 12) or too_long:
                continue
            for stages, buffers in itertools.product(in_flight, (1, 2)):
                if sums + 4 * stages * vectors <= room:
                    tiling = Tiling(form, down * rows, across * columns, depth, down, across, slices, stages, buffers)
                    yield tiling
                    if shape and not target.lean and buffers == 1 and stages < 3 and depth % (2 * slices * grain) == 0:
                        yield replace(tiling, overlaps=True)
