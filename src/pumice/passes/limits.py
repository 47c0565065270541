"""Fits nodes to a device that has few bindings, or small ones."""

import dataclasses
import functools
from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.bindings import fits_bindings, part_length, row_length
from pumice.ir.graph import Graph, HostCall, Loops, Node, Role, Store, Tensor
from pumice.ir.index import Index, Var, constant_term, variables
from pumice.ir.recurrence import Recurrence
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, IndexValue, Load, Scalar, walk
from pumice.passes.in_place import replace_tensors
from pumice.plan.target import Target


def stage_inputs(graph: Graph, target: Target) -> Graph:
    """An input is a buffer of its own, so a node with too many reads copies of them, which can share a binding."""
    copies: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        inputs = [x for x in node.reads if x.role is Role.INPUT and not part_length(x, target.limits)]
        while inputs and not isinstance(node, HostCall) and not fits_bindings(node, target):
            source = inputs.pop()
            if source not in copies:
                copies[source] = Tensor(f"{source}_copy", source.shape, source.dtype)
                axes = variables(source.shape)
                store = Store(copies[source], axes, source[axes])
                nodes.append(Loops(axes=axes, stores=(store,), origins=node.origins, pinned=True))
            node = replace_tensors(node, {source: copies[source]})
        nodes.append(node)
    return graph.with_nodes(nodes)


def split_large_tensors(graph: Graph, target: Target) -> Graph:
    """A flat tensor that is larger than a binding becomes parts, and each access selects among them.

    Where an axis of the node decides the part, as a product's columns do for its weight, the node is cut there.
    Where data decides, as in a gather, and the parts outnumber the bindings, the node runs as masked passes.
    """

    @functools.cache
    def parts(tensor: Tensor) -> list[Tensor]:
        length, numel = part_length(tensor, target.limits), tensor.numel
        if length is None or not isinstance(numel, int):
            return [tensor]
        starts = range(0, numel, length)
        return [dataclasses.replace(tensor, shape=(min(length, numel - start),), start=start) for start in starts]

    def split(node: Node) -> Iterator[Node]:
        if all(len(parts(x)) == 1 for x in node.reads + node.writes):
            yield node
            return
        node = node.rewritten(Rewriter(on_load=lambda load: _selected(load, parts(load.tensor))))
        bases = (parts(store.base) if store.base else None for store in node.stores)
        stores = (
            x for store, base in zip(node.stores, bases, strict=True) for x in _routed(store, parts(store.tensor), base)
        )
        yield from _in_passes(node.replace(stores=tuple(stores)), target)

    return graph.with_nodes(x for node in graph.nodes for x in split(node))


def _before(offset: Index, part: Tensor) -> Scalar:
    """Whether an offset comes before a part. Asked in rows where it can be, so that only the row's index matters."""
    row = row_length(part)
    row = row if part.start % row == 0 else 1
    return ops.less(offset // row, part.start // row)


def _selected(load: Load, parts: list[Tensor]) -> Scalar:
    if len(parts) == 1:
        return load
    (offset,) = load.index
    value: Scalar = parts[-1][(offset - parts[-1].start,)]
    for part, following in zip(parts[-2::-1], parts[::-1], strict=False):
        value = ops.where(_before(offset, following), part[(offset - part.start,)], value)
    return value


def _routed(store: Store, parts: list[Tensor], bases: list[Tensor] | None) -> Iterator[Store]:
    if len(parts) == 1:
        yield store
        return
    (offset,) = store.index
    for number, part in enumerate(parts):
        guard = store.guard & (~_before(offset, part) if number else ops.TRUE)
        guard &= _before(offset, parts[number + 1]) if number + 1 < len(parts) else ops.TRUE
        yield Store(part, part[(offset - part.start,)].index, store.value, guard, bases[number] if bases else None)


def _in_passes(node: Node, target: Target) -> Iterator[Node]:
    if node.stores:
        node = node.replace(stores=tuple(store for store in node.stores if store.guard is not ops.FALSE))
        if not node.stores:
            return
    conditions = [x for x in _part_conditions(node) if x.free <= set(node.axes)]
    cuts = [cut for x in conditions if (cut := _cut(x, node))]
    if cuts:
        axis, at = cuts[len(cuts) // 2]
        for start, extent in ((0, at), (at, axis.extent - at)):
            piece = Var(extent, axis.name)
            axes = tuple(piece if x is axis else x for x in node.axes)
            yield from _in_passes(node.rewritten(Rewriter({axis: piece + start})).replace(axes=axes), target)
    elif conditions and node.stores and not fits_bindings(node, target):
        condition = conditions[len(conditions) // 2]
        for truth, guard in ((ops.TRUE, condition), (ops.FALSE, ~condition)):
            masked = node.rewritten(Rewriter({condition: truth}))
            yield from _in_passes(masked.replace(stores=tuple(x.guarded(guard) for x in masked.stores)), target)
    else:
        yield node


def _part_conditions(node: Node) -> list[Scalar]:
    def is_part(value: Scalar) -> bool:
        return isinstance(value, Load) and value.tensor.numel != value.tensor.whole.numel

    selects = (x for x in walk(*node.expressions) if isinstance(x, Apply) and x.op == "select")
    found = [x.arguments[0] for x in selects if is_part(x.arguments[1])]
    guards = (store.guard for store in node.stores if store.tensor.numel != store.tensor.whole.numel)
    return list(dict.fromkeys(found + [x for x in walk(*guards) if _cut(x, node)]))


def _cut(condition: Scalar, node: Node) -> tuple[Var, int] | None:
    """The axis and the position, if the condition is axis < position."""
    match condition:
        case Apply("lt", (IndexValue(index=index), _)):
            axis, at = index - constant_term(index), -constant_term(index)
            independent = node.axes[:1] if isinstance(node, Recurrence) else node.axes
            if isinstance(axis, Var) and axis in independent and isinstance(axis.extent, int) and 0 < at < axis.extent:
                return axis, at
    return None
