"""Loops inside a kernel: reductions, by one thread or shared among several, and folds."""

import functools
import itertools
from collections.abc import Hashable, Sequence

from pumice.ir import ops
from pumice.ir.index import Index, Var
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Fold, Load, Placeholder, Reduce, Scalar, walk
from pumice.kernels.codegen.body import Body
from pumice.kernels.codegen.spelling import literal, type_name
from pumice.kernels.codegen.teams import Team, has_shuffles
from pumice.plan.dtypes import DType

_SHUFFLED = (DType.F32, DType.I32, DType.U32, DType.BOOL)  # Shuffling wider types is a further feature.
_FOLDS_AT_ONCE = 8


def emit_reductions(body: Body, reductions: Sequence[Reduce]) -> None:
    """Reductions that do not depend on each other. Those of one length run together and share their loads."""
    groups: dict[tuple[Index, bool], list[Reduce]] = {}
    for node in reductions:
        shared = body.team is not None and body.team.lane not in node.free
        groups.setdefault((node.var.extent, shared), []).append(node)
    for (extent, shared), group in groups.items():
        team = body.team if shared else None
        totals = [Placeholder("total", node.dtype) for node in group]
        for total, node in zip(totals, group, strict=True):
            body.names[total] = body.let(type_name(node.dtype), literal(ops.identity(node.kind, node.dtype)))
        width = team.width_for(extent) if team else 1
        if team and (positions := team.unrolled(extent)) and _may_be_written_out(body, group, len(positions)):
            _accumulate(body, group, totals, positions, width)
        else:
            var = Var(extent // width, "r")
            with body.loop(var, start=body.index(team.lane) if team else "0", stride=team.size if team else 1):
                _accumulate(body, group, totals, [(var * width + part, ops.TRUE) for part in range(width)], width)
        if team and team.size > 1:
            _combine(body, team, group, totals)
        for total, node in zip(totals, group, strict=True):
            body.names[node] = body.names[total]


def _may_be_written_out(body: Body, group: Sequence[Reduce], copies: int) -> bool:
    """Drivers start all the loads of straight-line code at once, and spill what they then cannot hold.

    Copies of a body that has a loop share nothing, and dozens of loops take drivers minutes to compile.
    """
    steps = {x for node in group for x in walk(node.body) if node.var in x.free}
    halves = copies * sum(isinstance(x, Load) for x in steps)
    return halves <= 2 * body.kernel.target.registers and not any(isinstance(x, Reduce | Fold) for x in steps)


def _accumulate(
    body: Body,
    group: Sequence[Reduce],
    totals: Sequence[Placeholder],
    positions: Sequence[tuple[Index, Scalar]],
    width: int,
) -> None:
    running: list[Scalar] = list(totals)
    for start in range(0, len(positions), width):
        for exists, run in itertools.groupby(positions[start : start + width], key=lambda position: position[1]):
            # A variable at a time, since one reduction of the group may also occur inside another.
            places = [position for position, _ in run]
            rewrites = {node.var: [Rewriter({node.var: at}) for at in places] for node in group}
            running = [
                ops.where(exists, _steps(node, total, rewrites[node.var]), total)
                for node, total in zip(group, running, strict=True)
            ]
    for total, name in zip(totals, body.values(running), strict=True):
        body.line(f"{body.names[total]} = {name};")


def _steps(node: Reduce, total: Scalar, places: Sequence[Rewriter]) -> Scalar:
    return functools.reduce(functools.partial(_step, node), (at(node.body) for at in places), total)


def _step(node: Reduce, total: Scalar, term: Scalar) -> Scalar:
    """A small difference must be taken before it joins the total, so only other terms may be regrouped."""
    is_plain = not isinstance(term, Apply) or term.op not in ("mul", "add", "sub")
    if is_plain and (node.kind, node.dtype) == ("add", DType.F32):
        return ops.apply("accumulate", total, term)
    return ops.joined(node.kind, total, term)


def _combine(body: Body, team: Team, group: Sequence[Reduce], totals: Sequence[Placeholder]) -> None:
    """Leaves every thread of the team with the same totals. The order is fixed, so replays agree to the bit."""
    target = body.kernel.target
    subgroup = (target.subgroup_size or 1) if has_shuffles(target) else 1

    def merge(node: Reduce, total: Placeholder, other: str) -> None:
        mine, theirs = Placeholder("mine", node.dtype), Placeholder("theirs", node.dtype)
        body.names[mine], body.names[theirs] = body.names[total], body.let(type_name(node.dtype), other)
        body.line(f"{body.names[total]} = {body.values([ops.apply(node.kind, mine, theirs)])[0]};")

    span, near = team.size * team.spacing, max(subgroup, team.spacing)  # In threads: the team, and what shuffles join.
    spread: list[tuple[Reduce, Placeholder]] = []  # Floats of which each of the team's subgroups has a part.
    for node, total in zip(group, totals, strict=True):
        name = body.names[total]
        joined = min(near, span) if node.dtype in _SHUFFLED else team.spacing
        for bit in range(team.spacing.bit_length() - 1, joined.bit_length() - 1):
            merge(node, total, f"WaveShuffle({name}, int(WaveGetLaneIndex() ^ {1 << bit}))")
        if joined == span:
            continue
        if node.dtype is DType.F32 and span <= 16 * near:
            spread.append((node, total))
            continue
        # One array of each type serves the whole kernel, so each use waits until the last has been read.
        parts = body.kernel.scratch(type_name(node.dtype))
        while joined < span:
            radix = min(span // joined, 8)
            body.line("GroupMemoryBarrierWithGroupSync();")
            body.line(f"{parts}[thread] = {name};")
            body.line("GroupMemoryBarrierWithGroupSync();")
            first = body.let("int", f"thread & ~{joined * radix - team.spacing}")
            body.line(f"{name} = {parts}[{first}];")
            for i in range(1, radix):
                merge(node, total, f"{parts}[{first} + {i * joined}]")
            joined *= radix
    # As many as the array holds cross between subgroups together, behind one pair of barriers.
    for start in range(0, len(spread), room := near // team.spacing):
        together = spread[start : start + room]
        parts, pitch = body.kernel.scratch("float"), len(together) * team.spacing
        own = f"thread % {team.spacing}"
        body.line("GroupMemoryBarrierWithGroupSync();")
        with body.block(f"if (thread % {near} < {team.spacing})"):
            for slot, (_, total) in enumerate(together):
                body.line(f"{parts}[thread / {near} * {pitch} + {slot * team.spacing} + {own}] = {body.names[total]};")
        body.line("GroupMemoryBarrierWithGroupSync();")
        first = body.let("int", f"(thread & ~{span - 1}) / {near} * {pitch} + {own}")
        for slot, (node, total) in enumerate(together):
            body.line(f"{body.names[total]} = {parts}[{first} + {slot * team.spacing}];")
            for i in range(1, span // near):
                merge(node, total, f"{parts}[{first} + {i * pitch + slot * team.spacing}]")


def emit_folds(body: Body, folds: Sequence[Fold]) -> None:
    """Folds that do not depend on each other. Copies of one that have its count run together and share their loads."""
    groups: dict[tuple[Var, Index], dict[Hashable, Fold]] = {}
    for node in folds:
        if _loop_of(node) not in body.names:  # Another of its results may have run it.
            groups.setdefault((node.var, node.count), {})[_loop_of(node)] = node
    for group in groups.values():
        for start in range(0, len(group), _FOLDS_AT_ONCE):
            _run_together(body, list(group.values())[start : start + _FOLDS_AT_ONCE])
    for node in folds:
        body.names[node] = body.names[_loop_of(node)][node.result]


def _loop_of(node: Fold) -> Hashable:
    return node.var, node.count, node.initial, node.updated


def _run_together(body: Body, group: Sequence[Fold]) -> None:
    names: dict[Placeholder, str] = {}
    updated: list[Scalar] = []
    for number, node in enumerate(group):
        own = [Placeholder(x.name, x.dtype) if number else x for x in node.carried]
        names |= {x: body.let(type_name(x.dtype), name) for x, name in zip(own, body.values(node.initial), strict=True)}
        updated += map(Rewriter(dict(zip(node.carried, own, strict=True))), node.updated) if number else node.updated
        body.names[_loop_of(node)] = [names[x] for x in own]
    with body.loop(group[0].var, count=group[0].count):
        body.names.update(names.items())
        copies = [body.let(type_name(x.dtype), new) for x, new in zip(names, body.values(updated), strict=True)]
        for name, copy in zip(names.values(), copies, strict=True):
            body.line(f"{name} = {copy};")
