"""The ways to share an attention among threads, which of them fit a target, and which is likely to be fastest."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir.graph import ALL_KEYS, Attention
from pumice.ir.index_ranges import interval, typical
from pumice.ir.scalar import loads
from pumice.kernels.codegen.teams import has_shuffles
from pumice.plan.dtypes import DType
from pumice.plan.target import Core, Feature, MatrixShape, Target

_VECTOR_BYTES = 16
_SPARE_BYTES = 16  # For the words in which a workgroup agrees where its keys begin and end.
_TYPICAL_FILL = 256
_LOCKSTEP = 0.4  # A lone workgroup's subgroups multiply together and then weigh together, which takes this much longer.
_WAITS_FOR_SLICES = 1.25  # What the deep form's further barriers cost it on an H100, with heads of 256.
_TAKEN = 1.17  # Of the registers that the matrix form needs, where a compiler has them to spare.
_MOST_STAGED = 96  # Halves of keys and values that a thread fetches. Past that, their addresses and masks tell.
_MOST_HELD = 256  # Floats of queries and results in one thread. More would only spill, and take long to compile.
_LONGEST_SHALLOW = 160  # The longest head whose queries and results leave a subgroup registers for the rest.


@dataclass(frozen=True)
class Problem:
    """An attention's sizes, with typical values for dynamic ones, and the largest that a head can be."""

    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    half: bool
    loads: int = 1  # That an element of a key or a value takes: more where it is computed.
    masked: bool = False  # Or biased.

    @staticmethod
    def of(node: Attention) -> "Problem":
        batch, i, e = node.axes
        heads, queries, keys = (max(typical(x.extent), 1) for x in (batch, i, node.j))
        if queries == 1 and node.visible is not ALL_KEYS:  # A cache is planned for by what it holds.
            keys = min(keys, _TYPICAL_FILL)
        depth, width = (max(interval(x.extent)[1], 1) for x in (node.d, e))
        most_loads = max(len(loads(node.key)), len(loads(node.value)), 1)
        half, masked = node.precision is not DType.F32, node.j in node.score.free
        return Problem(heads, queries, keys, depth, width, half, most_loads, masked)


@dataclass(frozen=True)
class Workgroup:
    """What follows from a tiling: see `attention_softmax.slang`. Memory is counted in vectors of 16 bytes."""

    invocations: int
    rows: int
    step: int
    parts: int
    pass_vectors: int
    part_stride: int
    tile_vectors: int
    scratch_vectors: int = 0

    @property
    def shared_bytes(self) -> int:
        return (self.tile_vectors + self.scratch_vectors) * _VECTOR_BYTES + _SPARE_BYTES

    def fits(self, target: Target) -> bool:
        return self.invocations <= target.most_threads and self.shared_bytes <= target.limits.shared_bytes


@dataclass(frozen=True)
class RegisterTiling:
    """For `attention.slang`."""

    lanes: int  # Threads in a team: a power of two.
    team_rows: int  # A power of two, and no more than `lanes`.
    teams: int  # In each split.
    splits: int
    chunk: int  # Keys between two updates of the peak.
    staged: int  # Chunks that each split finds in shared memory at a time. With none, it reads them itself.

    def slice(self, head: int) -> int:
        """How many vectors of a head each lane takes."""
        return _ceil(head, 4 * self.lanes)

    def exchanges(self, target: Target) -> bool:
        """Whether a team adds its slices in shared memory, for want of shuffles."""
        return self.lanes > 1 and not has_shuffles(target)

    def is_lean(self, target: Target) -> bool:
        return target.lean or self.exchanges(target)

    def workgroup(self, problem: Problem, target: Target) -> Workgroup:
        rows, threads = self.teams * self.team_rows, self.teams * self.lanes
        subgroup = _shuffle_width(target)
        parts = self.splits // (math.gcd(self.splits, subgroup // threads) if subgroup % threads == 0 else 1)
        step = self.splits * self.chunk * max(self.staged, 1)
        staging = step * self.lanes * (self.slice(problem.depth) + self.slice(problem.width)) if self.staged else 0
        scratch = threads * self.splits if self.exchanges(target) else 0
        room = ((target.limits.shared_bytes - _SPARE_BYTES) // _VECTOR_BYTES - scratch) // (parts * rows) - 1
        vectors = self.lanes * _largest_divisor(self.slice(problem.width), room // self.lanes)
        tile = max(staging, parts * rows * (vectors + 1))
        return Workgroup(threads * self.splits, rows, step, parts, vectors, vectors + 1, tile, scratch)


@dataclass(frozen=True)
class MatrixTiling:
    """For `attention_matrix.slang`."""

    subgroups: int  # In each split.
    bands: int
    splits: int
    key_tiles: int
    in_registers: bool  # Uses NV matrix 2.
    slices: int = 1  # Subgroups that share the columns of the same rows.
    deep: bool = False  # The slices also share the depth of the first product.

    def is_lean(self, target: Target) -> bool:
        return target.lean

    def own_depth(self, problem: Problem) -> int:
        """Columns of a band's queries, in one subgroup."""
        return _ceil(problem.depth, self.slices) if self.deep else problem.depth

    def depth_tiles(self, problem: Problem, shape: MatrixShape) -> int:
        return _ceil(self.own_depth(problem), shape.n) * (self.slices if self.deep else 1)

    def own_tiles(self, problem: Problem, shape: MatrixShape) -> int:
        """Of a band's results, in one subgroup."""
        return _ceil(problem.width, shape.n * self.slices)

    def workgroup(self, problem: Problem, target: Target) -> Workgroup:
        shape = matrix_shape(target)
        assert shape and target.subgroup_size
        rows, step = self.subgroups * self.bands * shape.m, self.splits * self.key_tiles * shape.n
        own = self.own_tiles(problem, shape)
        key_stride, value_stride = (x * shape.n // 8 + 1 for x in (self.depth_tiles(problem, shape), self.slices * own))
        floats, subgroups = shape.n // 4, self.subgroups * self.splits * self.slices
        scratch = 0 if self.in_registers else (subgroups + target.lean) * shape.m * (floats + 1)
        room = ((target.limits.shared_bytes - _SPARE_BYTES) // _VECTOR_BYTES - scratch) // (self.splits * rows)
        vectors = floats * self.slices * _largest_divisor(own, ((room - 1) // floats - 1) // self.slices)
        stride = vectors + floats + 1
        products = subgroups * self.bands * self.key_tiles * shape.m * (floats + 1)
        staging = step * max(key_stride, value_stride) + products if self.deep else step * (key_stride + value_stride)
        operands = rows * key_stride, staging
        tile = max(sum(operands) if target.lean else max(operands), self.splits * rows * stride)
        return Workgroup(subgroups * target.subgroup_size, rows, step, self.splits, vectors, stride, tile, scratch)


Tiling: TypeAlias = RegisterTiling | MatrixTiling


def matrix_shape(target: Target) -> MatrixShape | None:
    """A shape whose float results can be rounded to halves and multiplied again."""
    if not target.has(Feature.MATRIX) or target.subgroup_size is None:
        return None
    halves = [x for x in target.matrix_shapes if x.operand is DType.F16 and x.n == x.k and x.n % 8 == 0]
    rounded = {(x.m, x.n) for x in halves if x.accumulator is DType.F16}
    usable = (x for x in halves if x.accumulator is DType.F32 and (x.m, x.n) in rounded)
    return min(usable, key=lambda x: (abs(x.n - 16), abs(x.m - 16)), default=None)


def register_tilings(problem: Problem, target: Target) -> Iterator[RegisterTiling]:
    subgroup, head, shuffles = _shuffle_width(target), max(problem.depth, problem.width), has_shuffles(target)
    widest = min(subgroup if shuffles else 32, 32, max(head // 2 - 1, 1))
    fewest = 32 if target.subgroup_size else 64  # A subgroup may be that wide.
    for lanes, team_rows, chunk, staged in itertools.product((1, 2, 4, 8, 16, 32), (1, 2, 4), (4, 8), (0, 1, 2, 4)):
        held = 4 * team_rows * (_ceil(problem.depth, 4 * lanes) + _ceil(problem.width, 4 * lanes))
        if lanes > widest or team_rows > (lanes if shuffles else 1) or held > _MOST_HELD:
            continue
        # With one query nothing is reused, and all that counts is how many loads are under way at once. It is better
        # served by twice the threads than by a longer chunk.
        if problem.queries == 1 and (chunk > 4 or (shuffles and 2 * lanes <= widest)):
            continue
        for teams, splits in itertools.product((1, 2, 4, 8, 16, 18, 20, 24, 32, 64), (1, 2, 4, 8, 16, 32, 64)):
            tiling, threads = RegisterTiling(lanes, team_rows, teams, splits, chunk, staged), lanes * teams * splits
            shares = teams > 1 if staged else teams <= 4 or lanes == 1  # Staging pays where teams share their keys.
            written = chunk == 4 or not tiling.is_lean(target)  # The lean form keeps its scores in one vector.
            if fewest <= threads <= 512 and threads % subgroup == 0 and shares and written:
                yield tiling


def matrix_tilings(problem: Problem, target: Target) -> Iterator[MatrixTiling]:
    if not matrix_shape(target):
        return
    head, in_registers = max(problem.depth, problem.width), target.has(Feature.MATRIX2)
    most_repeats = 8 if _slices_matrices(target) else 2 if head > _LONGEST_SHALLOW else 1  # Of the same scores.
    for subgroups, bands, splits, key_tiles in itertools.product(range(1, 9), (1, 2), (1, 2, 3, 4, 8), (1, 2, 4)):
        for slices in (x for x in (1, 2, 4, 8, 16) if subgroups * splits * x <= 16):
            if head <= _MOST_HELD and slices <= most_repeats:
                yield MatrixTiling(subgroups, bands, splits, key_tiles, in_registers, slices)
            if slices > 1 and _LONGEST_SHALLOW < head <= slices * _MOST_HELD:
                yield MatrixTiling(subgroups, bands, splits, key_tiles, in_registers, slices, deep=True)


@dataclass(frozen=True)
class _Effort:
    """One thread's part. The coefficients below are cycles, fitted to timings on an H100: 560 of the matrix form."""

    work: float
    waiting: float  # What the thread would take with a core to itself.
    registers: float
    lockstep: float = 0


def _matrix_effort(tiling: MatrixTiling, problem: Problem, group: Workgroup, target: Target) -> _Effort:
    shape = matrix_shape(target)
    assert shape and target.subgroup_size
    depth = shape.n * _ceil(tiling.own_depth(problem), shape.n)
    width, steps = shape.n * tiling.own_tiles(problem, shape), _ceil(problem.keys, group.step)
    staged = group.step * (problem.depth + problem.width) / group.invocations
    slowness = Core.matrix_products / target.core.matrix_products * target.core.products / Core.products
    tile = 34 + 0.6 * (depth + width) * slowness + (0 if tiling.in_registers else 160)
    tile += 20 * (tiling.slices + 1) if tiling.deep else 0  # A tile of floats into shared memory, and each slice's out.
    step = tiling.bands * (tiling.key_tiles * tile + 37) + 0.29 * tiling.key_tiles * (depth + width) + 4.5 * staged
    work = steps * step + merges(problem, group) * (190 + 4 * group.parts) + 160
    work *= _WAITS_FOR_SLICES if tiling.deep and not _slices_matrices(target) else 1
    # The words of a tile of floats in one thread, as a share of the H100's eight.
    size = shape.m * shape.n / target.subgroup_size / 8 * target.core.fragment_percent / 100
    if target.lean:
        held = size * tiling.bands * (12 * tiling.own_tiles(problem, shape) + 8 * tiling.key_tiles + 6)
    else:
        held = size * tiling.bands * (depth / 4 + width / 2 + 12 * tiling.key_tiles)
        if _slices_matrices(target):  # Its compiler also keeps each element's position, and each load's address.
            held += 24 * size + staged / 2
    registers = held + staged / 2 + 2 * max(staged - _MOST_STAGED, 0) + 40
    crowding = (registers + 16 * problem.masked) / target.registers_for(group.invocations)
    work *= 1 if target.lean else 1 + 3 * max(crowding - 0.85, 0)
    return _Effort(work, 0.68 * work + (870 if target.lean else 220) * steps + 3000, registers, _LOCKSTEP)


def _register_effort(tiling: RegisterTiling, problem: Problem, group: Workgroup, target: Target) -> _Effort:
    steps, chunks = _ceil(problem.keys, group.step), _ceil(problem.keys, tiling.splits * tiling.chunk)
    slices, rows = (tiling.slice(problem.depth), tiling.slice(problem.width)), tiling.team_rows
    vectors = sum(slices)
    staged = group.step * (problem.depth + problem.width) / group.invocations if tiling.staged else 0
    load = 7.5 if tiling.staged else 6 + 48 / tiling.lanes + max(vectors * tiling.chunk - 16, 0) / 2
    adding = 3 * tiling.lanes + 10 if tiling.exchanges(target) else 5 * tiling.lanes.bit_length()
    key = vectors * (6.6 * rows + load) + 2 * rows + adding
    work = chunks * (tiling.chunk * key + 2 * vectors * rows) + 14 * steps * staged
    work += merges(problem, group) * (115 + 2 * group.parts) + 490
    if tiling.is_lean(target):
        read = 4 * max(slices) * (1 if tiling.staged else problem.loads) + 1.25 * staged * problem.loads
        uneven = group.invocations.bit_count() > 1  # The last loads of a step then need tests and clamps.
        registers = 4 * vectors * rows + read + 4 * rows + 26 + 10 * uneven
    else:
        registers = 4 * vectors * rows + (staged or 2 * tiling.chunk * vectors) + 40
    work *= max(registers / target.registers_for(group.invocations), 1) ** 2
    return _Effort(work, 0.5 * work + steps * (60 if tiling.staged else 870) + 900, registers)


def _effort(tiling: Tiling, problem: Problem, group: Workgroup, target: Target) -> _Effort:
    if isinstance(tiling, MatrixTiling):
        return _matrix_effort(tiling, problem, group, target)
    return _register_effort(tiling, problem, group, target)


def _spills(tiling: Tiling, problem: Problem, target: Target) -> bool:
    """Whether a thread is likely to need more registers than it can have."""
    group = tiling.workgroup(problem, target)
    return _effort(tiling, problem, group, target).registers > target.registers_for(group.invocations)


def merges(problem: Problem, group: Workgroup) -> int:
    """How many vectors of the result a thread adds up from their parts."""
    return _ceil(group.rows * group.pass_vectors, group.invocations) * _ceil(problem.width, 4 * group.pass_vectors)


def estimate(tiling: Tiling, problem: Problem, target: Target) -> float:
    """Roughly the cycles it takes: the busiest core's work and one thread's waiting, which overlap in part."""
    group, core = tiling.workgroup(problem, target), target.core
    effort = _effort(tiling, problem, group, target)
    rounds = _ceil(problem.heads * _ceil(problem.queries, group.rows), target.cores)
    taken = effort.registers * (_TAKEN if isinstance(tiling, MatrixTiling) and not target.lean else 1)
    threads = core.registers // min(taken, target.registers)
    if isinstance(tiling, MatrixTiling) and not target.lean:  # Each part of a core has registers for whole subgroups.
        threads -= threads % core.products
    by_registers = threads // group.invocations
    resident = max(min(by_registers, core.shared_bytes // group.shared_bytes, rounds), 1)
    busy = effort.work * _ceil(rounds * _ceil(group.invocations, 32) * 32, core.products)
    return math.hypot(busy * (1 + effort.lockstep / resident), effort.waiting * math.ceil(rounds / resident))


@functools.lru_cache(32)
def ranked(problem: Problem, target: Target) -> list[Tiling]:
    """Every tiling that fits, the most promising first."""

    def that_fit(tilings: Iterator[Tiling]) -> list[Tiling]:
        return [tiling for tiling in tilings if tiling.workgroup(problem, target).fits(target)]

    fitting = that_fit(matrix_tilings(problem, target)) if problem.half and problem.queries > 1 else []
    # Slices repeat the softmax, which can cost more than matrices save.
    if _slices_matrices(target) or all(isinstance(tiling, MatrixTiling) and tiling.deep for tiling in fitting):
        fitting += that_fit(register_tilings(problem, target))
    # Unrolled code that spills is slow, and NVIDIA's driver has been seen to miscompile it.
    fitting = [tiling for tiling in fitting if not _spills(tiling, problem, target)] or fitting
    if target.software:  # It spends longer compiling a kernel than running it.
        return sorted(fitting, key=lambda tiling: (_code_size(tiling, problem), estimate(tiling, problem, target)))
    return sorted(fitting, key=lambda tiling: estimate(tiling, problem, target))


def _code_size(tiling: Tiling, problem: Problem) -> int:
    if isinstance(tiling, MatrixTiling):
        return tiling.bands * tiling.key_tiles + tiling.splits * tiling.slices + abs(tiling.subgroups - 4)
    vectors = tiling.slice(problem.depth) + tiling.slice(problem.width)
    return tiling.chunk * vectors * (tiling.team_rows + tiling.staged) + tiling.splits + 8


def _slices_matrices(target: Target) -> bool:
    """Whether matrices take so many registers that one subgroup may not hold the results of a whole head."""
    return target.core.fragment_percent > 100


def _shuffle_width(target: Target) -> int:
    return (target.subgroup_size or 1) if has_shuffles(target) else 1


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _largest_divisor(number: int, at_most: int) -> int:
    return next(d for d in range(max(min(number, at_most), 1), 0, -1) if number % d == 0)
