"""How the threads of a kernel share a `Loops` node: the usual way, and others that tuning may try.

The axes that reductions depend on make the rows. A team of threads takes each row, shares its reductions, and
then shares the row's other axes. Pointwise work is the case of one element to a row and one thread to a team.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.ir.algebra import known_multiple
from pumice.ir.graph import Loops, Node, Role
from pumice.ir.index import Index, Var, free, product
from pumice.ir.index_ranges import ample, evaluate, longest, step, typical
from pumice.ir.length import own_length
from pumice.ir.scalar import Fold, Load, Reduce, Scalar, loads, walk
from pumice.kernels.codegen.teams import has_shuffles
from pumice.kernels.loops.arrangements import (
    MOST_CHOICES,
    band_of,
    banded,
    choosing_axis,
    padded,
    slides_along,
    stacked,
    tiled,
    turning_point,
)
from pumice.plan.target import SOFTWARE_LOOP_LIMIT, Target

_SHARED_FROM = 16  # A shorter reduction is not worth sharing among threads.
_WINDOW_LOADS, _ROW_LOADS = 12, 8  # The fewest of a whole window, and of a part that a loop takes at a time.
_MOST_WINDOW_ROWS = 64  # A longer reduction is no window, and its threads should read side by side.
_LINE_BYTES = 128
_LONGEST_VECTOR = 2400  # Longer code costs more to compile and to fetch than wide loads save.


@dataclass(frozen=True)
class Schedule:
    team: int = 1  # Threads to a row: a power of two.
    width: int = 1  # Neighbouring elements of a row that a thread takes at once.
    rows: int = 1  # Neighbouring rows that a thread takes at once.
    invocations: int = 128
    stack: int = 1  # Neighbours along the axis before the last that a thread takes too, as their windows overlap.
    interleaved: bool = False  # Neighbouring threads take neighbouring rows, so those of a team lie apart.
    tiled: bool = False  # For a transposition.
    ragged: bool = False  # The last axis is padded to a multiple of `rows`.
    band: int = 0  # Channels after which threads go on to the next line of an image, if not all.


@dataclass(frozen=True)
class Nest:
    rows: tuple[Var, ...]
    inner: tuple[Var, ...]
    reductions: tuple[Reduce, ...]

    @property
    def row_count(self) -> Index:
        return product(axis.extent for axis in self.rows)

    @property
    def inner_count(self) -> Index:
        return product(axis.extent for axis in self.inner)


def nest_of(node: Node) -> Nest:
    axes = frozenset(node.axes)
    outermost = [x for x in walk(*node.expressions) if isinstance(x, Reduce) and x.free <= axes]
    long = [x for x in outermost if ample(x.var.extent) >= _SHARED_FROM]
    shared = long or [x for x in outermost if x.free != axes]
    if not shared:
        return Nest(node.axes, (), tuple(outermost))
    rows = frozenset().union(*(x.free for x in shared))
    return Nest(tuple(x for x in node.axes if x in rows), tuple(x for x in node.axes if x not in rows), tuple(shared))


def held_elements(target: Target) -> int:
    """How many elements of a row a thread can keep in registers between its passes over them."""
    return min(48, target.registers // 4)


def length_along(values: Sequence[Scalar], rows: Sequence[Var]) -> int:
    """The length of the code that is repeated for each element of a row."""
    return sum(own_length(step) for step in walk(*values) if not step.free.issubset(rows))


def arranged(node: Loops, schedule: Schedule) -> Loops:
    node = stacked(tiled(node) if schedule.tiled else node, schedule.stack)
    return banded(padded(node, schedule.rows) if schedule.ragged else node, schedule.band)


def default_schedule(node: Loops, target: Target) -> Schedule:
    nest = nest_of(node)
    schedule = _fastest(node, nest, target)
    if not target.software or not nest.reductions:
        return schedule
    # A team large enough for the longest rows that may come, unless nothing bounds them.
    rounds = longest(nest.inner_count) + sum(longest(x.var.extent) for x in nest.reductions)
    team = min(_power_of_two(4 * rounds // SOFTWARE_LOOP_LIMIT), 256, target.most_threads)
    if schedule.team < team and rounds <= target.limits.buffer_range:
        return replace(schedule, team=team, invocations=max(team, schedule.invocations))
    return schedule


def _fastest(node: Loops, nest: Nest, target: Target) -> Schedule:
    accesses = [*node.loads, *(store.tensor[store.index] for store in node.stores)]
    steps, along_row = sum(map(own_length, walk(*node.expressions))), length_along(node.expressions, nest.rows)
    rows, wanted = typical(nest.row_count), target.busy_threads
    length = max((typical(nest.inner_count), *(typical(x.var.extent) for x in nest.reductions)))
    along = max((_width(loads(x.body), x.var) for x in nest.reductions), default=1)
    across = _width(accesses, nest.rows[-1]) if nest.rows else 1
    across = _fitting(across, nest.row_count, steps)
    if along > 1 and _gathers_rows(nest):
        along = 1
    if folds := [x for x in node.steps if isinstance(x, Fold)]:
        wanted *= 4 if nest.reductions else 1  # Each round of a search waits for memory.
        along, across = 1, across if rows >= across * wanted and _in_step(folds, nest, across) else 1
    elif not nest.reductions and (schedule := _rearranging(node, target)):
        return schedule
    if target.lean and nest.reductions and length < _SHARED_FROM:
        # Compilers write a short reduction out, and start all its loads at once: for each row, a window's worth.
        across = min(across, target.registers // max(64, length * len(node.loads)) or 1)
    elif not nest.inner and (schedule := _sliding(node, nest, across, length, target)):
        return schedule
    most = min(256, target.most_threads)
    if along == 1 or (length < _SHARED_FROM and not nest.inner):
        # Neighbouring rows are neighbours in memory. Share a row only to fill the device.
        while across > 4 and rows // across < wanted:
            across //= 2
        idle = length < _SHARED_FROM and 2 * rows < 5 * wanted  # Narrower loads cost less than idle cores.
        across = 2 if across == 4 and idle and all(x.dtype.itemsize > 1 for x in node.writes) else across
        team = min(_power_of_two(wanted * across // max(rows, 1)), _power_of_two(length // 4), most)
        team = team if length >= _SHARED_FROM else 1
        if length >= _SHARED_FROM and (schedule := _columns(node, nest, across, length, target)):
            return schedule
        return Schedule(team, 1, across, max(team, 128 if rows * team // across >= wanted // 4 else 64))
    if not nest.inner and rows >= 4 * wanted and nest.rows and not target.lean and _read_by_all(nest):
        width = _fitting(along, 0, along_row * 4)
        return Schedule(1, width, _fitting(4, nest.rows[-1].extent, width * along_row))
    if not nest.inner and (schedule := _matrix_vector(nest, along, target)):
        width = _fitting(schedule.width, 0, along_row)
        return replace(schedule, width=width, rows=_fitting(schedule.rows, 0, steps))
    along = _fitting(along, 0, along_row * 4)
    vectors = -(-length // along)
    subgroup = target.subgroup_size if target.subgroup_size and has_shuffles(target) else 32
    team = max(_power_of_two(wanted // max(rows, 1)), 8, _power_of_two(2 * length // held_elements(target)))
    # Once the device is busy, a few more loads for each thread cost less than a trip through shared memory.
    if vectors <= 4 * subgroup and 4 * rows * subgroup >= wanted:
        team = min(team, subgroup)
    team = min(team, _power_of_two(2 * vectors - 1), most)
    return Schedule(team, along, 1, max(team, 128 if rows * team >= wanted // 4 else 64))


def _gathers_rows(nest: Nest) -> bool:
    """Whether only a table of positions is contiguous along the reductions, and what it points to along the rows."""
    read = [(load, x.var) for x in nest.reductions for load in loads(x.body) if x.var in load.free]
    load, var = max(read, key=lambda x: typical(x[0].tensor.numel))
    return any(var in x.free for x in load.children) and bool(nest.rows) and step(load.index[0], nest.rows[-1]) == 1


def _in_step(folds: Sequence[Fold], nest: Nest, width: int) -> bool:
    """Whether neighbouring rows go round their loops equally often, and read neighbours in each round."""
    if not nest.rows or nest.reductions or not known_multiple((last := nest.rows[-1]).extent, width):
        return False
    read = [load for x in folds for load in loads(*x.updated) if x.var in load.free and last in load.free]
    plain = all(step(x.index[0], last) == 1 and not any(last in y.free for y in x.children) for x in read)
    return bool(read) and plain and not any(last in free(x.count) for x in folds)


def _read_by_all(nest: Nest) -> bool:
    """Whether neighbouring rows reduce the same elements, as in a scan or a sort. A team would then share nothing."""
    read = [load for x in nest.reductions for load in loads(x.body) if x.var in load.free]
    return all(not x.children and evaluate(x.index[0], {nest.rows[-1]: 7}) == evaluate(x.index[0], {}) for x in read)


def _rearranging(node: Loops, target: Target) -> Schedule | None:
    """For pointwise work in which a thread's neighbours along two axes share their loads."""
    steps = sum(map(own_length, node.steps))
    if typical(node.size) < 2 * target.busy_threads:
        return None
    if (axis := choosing_axis(node)) is not None:
        count = min(typical(axis.extent), MOST_CHOICES)
        each = sum(map(own_length, stacked(node, count).steps))
        return Schedule(rows=_fitting(2 if target.lean else 4, node.axes[-1].extent, each), stack=count)
    if 16 * steps <= _LONGEST_VECTOR and turning_point(node):
        return Schedule(rows=4, stack=2 if target.lean else 4, tiled=True)
    return None


def _columns(node: Loops, nest: Nest, across: int, length: int, target: Target) -> Schedule | None:
    """For long rows that lie side by side. A workgroup takes enough of them to use whole lines of the cache."""
    read = [load for x in nest.reductions for load in loads(x.body) if x.var in load.free]
    rows = typical(nest.row_count)
    if not read or rows * length < 2 * target.busy_threads or any(isinstance(x, Fold) for x in node.steps):
        return None
    guide, run = max(read, key=lambda load: typical(load.tensor.numel)), 1
    for axis in reversed(nest.rows):
        run *= typical(axis.extent) if step(guide.index[0], axis) == run else 1
    again = bool(nest.inner) or any(y in nest.reductions for x in nest.reductions for y in walk(x.body))
    across = min(across, 2 if target.lean else 4) if again else across
    items, size = rows // across, across * guide.dtype.itemsize
    team = _power_of_two((2 if rows * length > 64 * target.busy_threads else 1) * target.busy_threads // items)
    if again:  # What is read for one pass should stay in registers for the next.
        team = max(team, _power_of_two(2 * length * across // held_elements(target) - 1))
    most = min(256 if target.lean or not again else 512, target.most_threads)
    team = min(team, _power_of_two(length // 4), most)
    spacing = _power_of_two(min(_LINE_BYTES // size, 32, run // across, 2 * items // target.cores))
    spacing = min(spacing, max(most // team, _LINE_BYTES // 2 // size))
    team = min(team, most // spacing)
    if spacing == 1:
        return None
    width = _fitting(
        4 if length >= 4 * team and not target.lean else 1, 0, across * length_along(node.expressions, nest.rows)
    )
    invocations = max(team * spacing, 128)
    return Schedule(team, width, across, invocations, interleaved=team * spacing > 32)


def _sliding(node: Loops, nest: Nest, across: int, length: int, target: Target) -> Schedule | None:
    """For windows that overlap, as a depthwise convolution's do. A thread takes several, and loads each element once.

    That makes its code longer, and a small kernel mostly waits for its code to be fetched. So those take fewer.
    """
    if len(node.axes) < 2 or len(node.loads) < (_ROW_LOADS if nest.reductions else _WINDOW_LOADS):
        return None
    *_, line, last = node.axes
    each, is_even = typical(nest.row_count) / target.busy_threads, known_multiple(last.extent, 2)
    has_large_loops = bool(nest.reductions) and each >= 8 and length <= _MOST_WINDOW_ROWS and not target.lean
    if line.extent == 1 or not (has_large_loops or (across > 1 and is_even and length < _SHARED_FROM)):
        return None
    if 2 * len(stacked(node, 2).loads) > 3 * len(node.loads) or any(x.dtype.itemsize == 1 for x in node.writes):
        return None
    if has_large_loops and slides_along(node, last):  # An image that lies by planes.
        rows = 8 if each >= 32 and known_multiple(last.extent, 8) else 4
        return Schedule(rows=rows, stack=4 if each >= 32 and rows == 4 else 2, ragged=True)
    if each >= 4:
        is_long = each >= 32 and nest.reductions and known_multiple(line.extent, 8)
        stack = 8 if is_long else 4 if each >= 16 or not is_even else 2
        return Schedule(rows=1 + is_even, stack=stack, band=band_of(node))
    return Schedule(team=4, rows=2, stack=4) if nest.reductions else None


def _matrix_vector(nest: Nest, width: int, target: Target) -> Schedule | None:
    """For rows of weights that all meet one vector.

    Small products only wait for memory, and want many threads. In large ones the vector, which is wider than the
    weights, would be most of what is loaded, so a thread uses each piece of it for several rows.
    """
    products = [x for x in nest.reductions if x.free]
    read = [load for x in products for load in loads(x.body) if x.var in load.free]
    weights = [load.tensor for load in read if not load.free.isdisjoint(nest.rows)]
    if not weights or len(weights) == len(read) or any(x.role is not Role.CONSTANT for x in weights):
        return None
    rows, length = typical(nest.row_count), max(typical(x.var.extent) for x in products)
    share = rows * length * len(products) // target.cores
    together = math.gcd(4 if share >= 1 << 16 else 2 if share >= 1 << 14 else 1, rows)
    together = together if len(products) <= 3 and known_multiple(nest.row_count, together) else 1
    vectors = -(-length // width)
    team = _power_of_two(2 * target.busy_threads * together // (rows * len(products)))
    # More than 32 threads cost a trip through shared memory, and fewer waste lines of the cache on a long row.
    team = min(max(team, 8), 32) if vectors <= 96 else max(team, 32)
    team = min(team, _power_of_two(2 * vectors - 1), 256, target.most_threads)
    return Schedule(team, width, together, max(team, 128 if rows * team // together >= 128 * target.cores else 64))


def schedules(node: Loops, target: Target) -> Iterator[Schedule]:
    """The default, then others worth timing."""
    usual, nest = default_schedule(node, target), nest_of(node)
    yield usual
    teams = (int(usual.team * factor) for factor in (2, 0.5, 4, 0.25) if nest.reductions)
    others = [
        *(replace(usual, team=team, invocations=max(team, usual.invocations)) for team in teams if team),
        *(replace(usual, stack=stack) for stack in (2 * usual.stack, usual.stack // 2) if usual.stack > 1),
        *(replace(usual, rows=rows) for rows in (2 * usual.rows, usual.rows // 2) if 1 <= rows <= 8),
        *(replace(usual, invocations=count) for count in (256, 128, 64) if count != usual.invocations),
    ]
    for other in others:
        fits = other.team <= other.invocations <= min(target.most_threads, 512)
        if fits and known_multiple(nest_of(arranged(node, other)).row_count, other.rows):
            yield other


def slowness(node: Loops, target: Target, choices: Sequence[Schedule]) -> list[float]:
    """There is no model of these kernels' time. One with four times too many threads, or too few, loses a fifth."""

    def threads(schedule: Schedule) -> float:
        return math.log2(schedule.team / (schedule.rows * schedule.stack))

    usual = threads(default_schedule(node, target))
    return [1 + 0.05 * (threads(choice) - usual) ** 2 for choice in choices]


def _width(accesses: Sequence[Load], var: Var) -> int:
    """How many steps of a variable fill the widest load of the largest tensor that it walks contiguously."""
    contiguous = [x.tensor for x in accesses if var in x.free and _is_contiguous(x.index[0], var)]
    if not contiguous:
        return 1
    return 8 if max(contiguous, key=lambda tensor: typical(tensor.numel)).dtype.itemsize <= 2 else 4


def _is_contiguous(offset: Index, var: Var) -> bool:
    """Or staying put for a few steps, and then moving as little."""
    moved = step(offset, var)
    return moved == 1 or (moved == 0 and abs(evaluate(offset, {var: 8}) - evaluate(offset, {})) <= 8)


def _fitting(width: int, extent: Index, steps: int) -> int:
    while width > 1 and (not known_multiple(extent, width) or width * steps > _LONGEST_VECTOR):
        width //= 2
    return width


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1
