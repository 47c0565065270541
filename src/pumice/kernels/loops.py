"""Kernels for `Loops` nodes and checks: pointwise work, and rows that are reduced and then written.

The axes that reductions depend on make the rows. A team of threads takes each row, shares its reductions, and
then shares the row's other axes. Pointwise work is the case of one element to a row and one thread to a team.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple, unflatten
from pumice.ir.graph import STATUS, Check, Loops, Node, Role, Store
from pumice.ir.index import Atom, Index, Var, product
from pumice.ir.ranges import step, typical
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Fold, Load, Reduce, Scalar, loads, walk
from pumice.kernels.builder import KernelBuilder, stores_at_each
from pumice.kernels.emitter import Emitter
from pumice.kernels.launch import Launch
from pumice.kernels.reductions import UNROLLED_ELEMENTS, Team, has_shuffles
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_THREADS_PER_CORE = 512  # About what it takes to hide the latency of memory.
_SHARED_FROM = 16  # A shorter reduction is not worth sharing among threads.
_UNROLLED_STEPS = 2400  # Longer code costs more to compile and to fetch than wide loads save.


@dataclass(frozen=True)
class Schedule:
    team: int = 1  # Threads to a row: a power of two.
    width: int = 1  # Neighbouring elements of a row that a thread takes at once.
    rows: int = 1  # Neighbouring rows that a thread takes at once.
    invocations: int = 128


@dataclass(frozen=True)
class _Nest:
    rows: tuple[Var, ...]
    inner: tuple[Var, ...]
    reductions: tuple[Reduce, ...]

    @property
    def row_count(self) -> Index:
        return product(axis.extent for axis in self.rows)

    @property
    def inner_count(self) -> Index:
        return product(axis.extent for axis in self.inner)


def _nest(node: Node) -> _Nest:
    axes = frozenset(node.axes)
    outermost = [x for x in walk(*node.expressions) if isinstance(x, Reduce) and x.free <= axes]
    long = [x for x in outermost if typical(x.var.extent) >= _SHARED_FROM]
    shared = long or [x for x in outermost if x.free != axes]
    if not shared:
        return _Nest(node.axes, (), tuple(outermost))
    rows = frozenset().union(*(x.free for x in shared))
    return _Nest(tuple(x for x in node.axes if x in rows), tuple(x for x in node.axes if x not in rows), tuple(shared))


def default_schedule(node: Loops, target: Target) -> Schedule:
    nest = _nest(node)
    accesses = [*node.loads, *(store.tensor[store.index] for store in node.stores)]
    steps = sum(1 for _ in walk(*node.expressions))
    rows, wanted = typical(nest.row_count), target.cores * _THREADS_PER_CORE
    length = max((typical(nest.inner_count), *(typical(x.var.extent) for x in nest.reductions)))
    along = max((_width(loads(x.body), x.var) for x in nest.reductions), default=1)
    across = _width(accesses, nest.rows[-1]) if nest.rows else 1
    across = _fitting(across, nest.row_count, steps)
    if any(isinstance(x, Fold) for x in walk(*node.expressions)):  # Copies of a loop would only run in turn.
        along, across = 1, 1
    most = min(256, target.limits.invocations)
    if along == 1 or (length < _SHARED_FROM and not nest.inner):
        # Neighbouring rows are neighbours in memory. Share a row only to fill the device.
        while across > 4 and rows // across < wanted:
            across //= 2
        idle = length < _SHARED_FROM and 2 * rows < 5 * wanted  # Narrower loads cost less than idle cores.
        across = 2 if across == 4 and idle and all(x.dtype.itemsize > 1 for x in node.writes) else across
        team = min(_power_of_two(wanted * across // max(rows, 1)), _power_of_two(length // 4), most)
        team = team if length >= _SHARED_FROM else 1
        return Schedule(team, 1, across, max(team, 128 if rows * team // across >= wanted // 4 else 64))
    if not nest.inner and (schedule := _matrix_vector(nest, along, target)):
        return schedule
    along = _fitting(along, 0, steps * 4)
    vectors = -(-length // along)
    subgroup = target.subgroup_size if target.subgroup_size and has_shuffles(target) else 32
    team = max(_power_of_two(wanted // max(rows, 1)), 8, _power_of_two(2 * length // UNROLLED_ELEMENTS))
    # Once the device is busy, a few more loads for each thread cost less than a trip through shared memory.
    if vectors <= 4 * subgroup and 4 * rows * subgroup >= wanted:
        team = min(team, subgroup)
    team = min(team, _power_of_two(2 * vectors - 1), most)
    return Schedule(team, along, 1, max(team, 128 if rows * team >= wanted // 4 else 64))


def _matrix_vector(nest: _Nest, width: int, target: Target) -> Schedule | None:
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
    if any(x.dtype is DType.U32 for x in weights):  # Packed, with a scale to read for each run.
        width = 16 if together == 4 else 8
    vectors = -(-length // width)
    team = _power_of_two(2 * _THREADS_PER_CORE * target.cores * together // (rows * len(products)))
    # More than 32 threads cost a trip through shared memory, and fewer waste lines of the cache on a long row.
    team = min(max(team, 8), 32) if vectors <= 96 else max(team, 32)
    team = min(team, _power_of_two(2 * vectors - 1), 256, target.limits.invocations)
    return Schedule(team, width, together, max(team, 128 if rows * team // together >= 128 * target.cores else 64))


def schedules(node: Loops, target: Target) -> Iterator[Schedule]:
    """The default, then others worth timing."""
    usual, nest = default_schedule(node, target), _nest(node)
    yield usual
    teams = (int(usual.team * factor) for factor in (2, 0.5, 4, 0.25) if nest.reductions)
    others = [
        *(replace(usual, team=team, invocations=max(team, usual.invocations)) for team in teams if team),
        *(replace(usual, rows=rows) for rows in (2 * usual.rows, usual.rows // 2) if 1 <= rows <= 8),
        *(replace(usual, invocations=count) for count in (256, 128, 64) if count != usual.invocations),
    ]
    for other in others:
        fits = other.team <= other.invocations <= min(target.limits.invocations, 512)
        if fits and known_multiple(nest.row_count, other.rows):
            yield other


def _width(accesses: Sequence[Load], var: Var) -> int:
    """How many steps of a variable fill the widest load of the largest tensor that it walks contiguously."""
    contiguous = [x.tensor for x in accesses if var in x.free and step(x.index[0], var) <= 1]
    if not contiguous:
        return 1
    return 8 if max(contiguous, key=lambda tensor: typical(tensor.numel)).dtype.itemsize <= 2 else 4


def _fitting(width: int, extent: Index, steps: int) -> int:
    while width > 1 and (not known_multiple(extent, width) or width * steps > _UNROLLED_STEPS):
        width //= 2
    return width


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


def generate_loops(node: Loops, target: Target, schedule: Schedule) -> Launch:
    kernel, nest = KernelBuilder(node, target), _nest(node)
    invocations = min(schedule.invocations, target.limits.invocations)
    # Substituting one flat variable first lets contiguous axes merge, whatever their extents.
    row, inner = Var(nest.row_count), Var(nest.inner_count)
    stores = stores_at_each(node.stores, [{**_spread(row, nest.rows), **_spread(inner, nest.inner)}])
    item, lane = Var(nest.row_count // schedule.rows), Var(schedule.team)
    stores = stores_at_each(stores, [{row: item * schedule.rows + i} for i in range(schedule.rows)])

    body = kernel.emitter(())
    number = Var(item.extent + invocations)
    body.names[number] = body.let("int", f"group * {invocations // schedule.team} + thread / {schedule.team}")
    body.names[lane] = body.let("int", f"thread % {schedule.team}")
    if schedule.team == 1:
        body.line(f"if ({body.index(number)} >= {kernel.size(item.extent)}) return;")
        body.names[item] = body.index(number)
    else:
        # Spare threads must still reach every barrier and shuffle, so they repeat the last row and store nothing.
        body.names[item] = body.let("int", f"min({body.index(number)}, {kernel.size(item.extent - 1)})")
        if not known_multiple(item.extent, invocations // schedule.team):
            stores = [store.guarded(ops.less(number, item.extent)) for store in stores]
    if nest.reductions:
        body.team = Team(lane, schedule.team, schedule.width)
    _store_row(body, stores, inner, Team(lane, schedule.team, schedule.width))

    _define_main(kernel, body)
    work = sum(nest.row_count * x.var.extent for x in nest.reductions) + nest.row_count * nest.inner_count
    return kernel.finish(
        "reduce" if nest.reductions else "pointwise",
        groups=ceil_div(item.extent, invocations // schedule.team),
        invocations=invocations,
        subgroups=schedule.team > 1 and has_shuffles(target),
        flops=2 * work,
    )


def _store_row(body: Emitter, stores: Sequence[Store], inner: Var, team: Team) -> None:
    if positions := team.unrolled(inner.extent):
        placed = [x.rewritten(Rewriter({inner: at})).guarded(exists) for at, exists in positions for x in stores]
        body.store(placed)
        return
    body.prepare(x for store in stores for x in store.expressions)
    width = team.width_for(inner.extent)
    var = Var(inner.extent // width)
    with body.loop(var, start=body.index(team.lane), stride=team.size):
        body.store(stores_at_each(stores, [{inner: var * width + i} for i in range(width)]))


def generate_check(node: Check, target: Target, number: int) -> Launch:
    kernel = KernelBuilder(node, target)
    flat = Var(product(axis.extent for axis in node.axes))
    node = node.rewritten(Rewriter(_spread(flat, node.axes)))
    body = kernel.emitter(())
    body.names[flat] = body.let("int", "group * INVOCATIONS + thread")
    body.line(f"if ({body.index(flat)} >= {kernel.size(flat.extent)}) return;")
    with body.block(f"if ({body.values([node.failed])[0]})"):
        status = kernel.storage.view(STATUS, "uint", writes=True)
        body.line("uint earlier;")
        body.line(f"InterlockedCompareExchange({status}[0], 0u, uint({kernel.push(number + 1)}), earlier);")
        with body.block("if (earlier == 0u)"):
            value = node.value if node.value.dtype is DType.I64 else ops.cast(node.value, DType.I32)
            high = value >> (32 if value.dtype is DType.I64 else 31)
            for word, name in enumerate(body.values([ops.cast(x, DType.I32) for x in (value, high)]), start=1):
                body.line(f"{status}[{word}] = uint({name});")
    _define_main(kernel, body)
    invocations = min(128, target.limits.invocations)
    return kernel.finish("check", groups=ceil_div(flat.extent, invocations), invocations=invocations)


def _spread(flat: Var, axes: Sequence[Var]) -> dict[Atom | Scalar, Index | Scalar]:
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes]), strict=True))


def _define_main(kernel: KernelBuilder, body: Emitter) -> None:
    kernel.define(
        '[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]\n'
        "void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)\n{\n"
        "    int group = group_index(id), thread = int(local.x);\n"
        f"    if (group >= GROUPS) return;\n{body.text}\n}}"
    )
