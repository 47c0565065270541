"""Ranks the tilings of a product by a model of their time."""

import functools
import itertools
import math
from collections.abc import Iterator

from pumice.kernels.matmul_tiling import UNIT, Footprint, Problem, Tiling, fragment
from pumice.plan.target import Target

_CANDIDATES = 12


@functools.lru_cache(1024)
def ranked(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The tilings most likely to be fastest, best first."""
    if target.software:
        return (_for_software(problem, target),)
    return tuple(sorted(feasible(problem, target), key=lambda x: cycles(problem, x, target))[:_CANDIDATES])


def _for_software(problem: Problem, target: Target) -> Tiling:
    """A software driver takes long to build a kernel and gains nothing from hiding latency, so its code is short."""
    if problem.half and (shape := fragment(target)):
        return Tiling("matrix", 4 * shape.m, 4 * shape.n, 2 * shape.k, 4, 2)
    return Tiling("scalar", 32, 32, 8, 8, 8)


def feasible(problem: Problem, target: Target) -> Iterator[Tiling]:
    matrix = problem.half and fragment(target) is not None
    for tiling in _space(target, matrix, problem.half):
        steps = math.ceil(problem.depth / tiling.depth)
        if tiling.stages <= steps and tiling.buffers <= steps:
            yield tiling


@functools.lru_cache(16)
def _space(target: Target, matrix: bool, half: bool) -> tuple[Tiling, ...]:
    found = []
    for form, rows, columns, down, across, grain in _matrix_tiles(target) if matrix else _scalar_tiles(target):
        for slices, depth in itertools.product((1, 2, 4, 8, 16), (8, 16, 32, 64, 128, 256)):
            footprint = Footprint(Tiling(form, rows, columns, depth, down, across, slices), target)
            threads = footprint.invocations
            if (
                depth % (slices * grain)
                or not min(64, threads * 8) <= threads <= (512 if matrix else 256)
                or not footprint.fits
            ):
                continue
            loads = (rows + columns) * depth / (8 if half else 4) / threads
            sums = rows * columns * slices // threads
            if (
                not 1 <= loads <= 12
                or threads % (depth // (8 if half else 4))
                or (not matrix and sums * depth // slices > 1024)
            ):
                continue
            for stages, buffers in itertools.product((1, 2, 3, 4), (1, 2)):
                tiling = Tiling(form, rows, columns, depth, down, across, slices, stages, buffers)
                registers = sums + 4 * stages * math.ceil(loads) + (40 if matrix else 64)
                if (
                    registers <= min(232, 65536 // threads)
                    and (matrix or stages <= 2)
                    and Footprint(tiling, target).fits
                ):
                    found.append(tiling)
    return tuple(found)


def _matrix_tiles(target: Target) -> Iterator[tuple]:
    shape = fragment(target)
    assert shape
    for down, across, rows, columns in itertools.product((1, 2, 4), (1, 2, 4), (1, 2, 3, 4), (1, 2, 3, 4)):
        yield "matrix", down * rows * shape.m, across * columns * shape.n, down, across, shape.k


def _scalar_tiles(target: Target) -> Iterator[tuple]:
    for down, across, rows, columns in itertools.product((4, 8, 16), (4, 8, 16), (2, 4, 7, 8), (4, 8)):
        yield "scalar", down * rows, across * columns, down, across, 4


def cycles(problem: Problem, tiling: Tiling, target: Target) -> float:
    footprint = Footprint(tiling, target)
    threads, t = footprint.invocations, tiling
    groups = problem.batch * math.ceil(problem.rows / t.rows) * math.ceil(problem.columns / t.columns)
    steps = math.ceil(problem.depth / t.depth)
    each = math.ceil(groups / target.cores)
    loaded = (t.rows + t.columns) * t.depth * (2 if problem.half else 4)
    sums = t.rows * t.columns * t.slices / threads
    registers = sums + t.stages * loaded / 4 / threads + 48
    resident = max(1, min(each, int(65536 / (registers * threads)), 200_000 // (footprint.shared_units * UNIT)))
    macs = t.rows * t.columns * t.depth
    read = (t.rows * t.across + t.columns * t.down) * t.depth
    if t.form == "scalar":
        work = max(macs / 110, read / 56 + loaded / 128)
    else:
        work = max(macs / 1200, (2 * read + loaded) / 128)
    work *= max(1, 192 / (threads * resident))
    step = max(resident * max(work, loaded / 40), 700 / t.stages, work + 60 * (3 - t.buffers) + loaded / 128)
    epilogue = t.rows * t.columns * (t.slices / 16 + 0.1) * resident + 150 * footprint.passes
    return each / resident * (700 + steps * step + epilogue)
