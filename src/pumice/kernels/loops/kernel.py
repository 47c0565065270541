"""Kernels for `Loops` nodes and checks: pointwise work, and rows that are reduced and then written."""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple, unflatten
from pumice.ir.graph import STATUS, Check, Loops, Store
from pumice.ir.index import Atom, Index, Var, product
from pumice.ir.length import LONGEST_UNROLLED
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Scalar
from pumice.kernels.codegen.builder import KernelBuilder, stores_at_each
from pumice.kernels.codegen.emitter import Emitter
from pumice.kernels.codegen.teams import Team, has_shuffles
from pumice.kernels.launch import Launch
from pumice.kernels.loops.schedules import Schedule, arranged, held_elements, length_along, nest_of
from pumice.plan.dtypes import DType
from pumice.plan.target import Target


def generate_loops(node: Loops, target: Target, schedule: Schedule) -> Launch:
    node = arranged(node, schedule)
    kernel, nest = KernelBuilder(node, target), nest_of(node)
    invocations = min(schedule.invocations, target.most_threads)
    # Substituting one flat variable first lets contiguous axes merge, whatever their extents.
    row, inner = Var(nest.row_count), Var(nest.inner_count)
    stores = stores_at_each(node.stores, [{**_spread(row, nest.rows), **_spread(inner, nest.inner)}])
    item, lane = Var(nest.row_count // schedule.rows), Var(schedule.team)
    stores = stores_at_each(stores, [{row: item * schedule.rows + i} for i in range(schedule.rows)])

    body = kernel.emitter(())
    number = Var(item.extent + invocations)
    teams = invocations // schedule.team
    own, place = f"thread / {schedule.team}", f"thread % {schedule.team}"
    if schedule.interleaved:
        own, place = f"thread % {teams}", f"thread / {teams}"
    body.names[number], body.names[lane] = body.let("int", f"group * {teams} + {own}"), body.let("int", place)
    if schedule.team == 1:
        body.line(f"if ({body.index(number)} >= {kernel.size(item.extent)}) return;")
        body.names[item] = body.index(number)
    else:
        # Spare threads must still reach every barrier and shuffle, so they repeat the last row and store nothing.
        body.names[item] = body.let("int", f"min({body.index(number)}, {kernel.size(item.extent - 1)})")
        if not known_multiple(item.extent, teams):
            stores = [store.guarded(ops.less(number, item.extent)) for store in stores]
    along_row = length_along([x for store in stores for x in store.expressions], [item, number])
    held = held_elements(target) // (schedule.rows if target.lean else 1)
    unrolled = min(held, LONGEST_UNROLLED // max(along_row, 1)) if schedule.stack == 1 else 0
    team = Team(lane, schedule.team, schedule.width, unrolled, teams if schedule.interleaved else 1)
    if nest.reductions:
        body.team = team
    elif schedule.stack > 1:  # Stores that have different guards would each work out what they share.
        body.prepare(store.value for store in stores)
    _store_row(body, stores, inner, team)

    _define_main(kernel, body)
    work = sum(nest.row_count * x.var.extent for x in nest.reductions) + nest.row_count * nest.inner_count
    return kernel.finish(
        "reduce" if nest.reductions else "pointwise",
        groups=ceil_div(item.extent, teams),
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
                # Other kernels of the wave may be reporting overflows there.
                body.line(f"InterlockedOr({status}[{word}], uint({name}));")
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
        f"    if (group >= GROUPS) return;\n{body.text}\n    report_overflows();\n}}"
    )
