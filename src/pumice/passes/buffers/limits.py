"""Fits nodes to a device that has few bindings, or small ones."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from pumice.errors import LoweringError
from pumice.ir import ops
from pumice.ir.graph import Graph, Loops, MatMul, Node, Role, Store, Tensor, replace_tensors
from pumice.ir.index import Var, constant_term, variables
from pumice.ir.index_ranges import hint, known_le
from pumice.ir.recurrence import Recurrence
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, IndexValue, Load, Scalar, walk
from pumice.ir.shared_bindings import fits_bindings, longest_part, part_length, row_length
from pumice.plan.target import Limits, Target

_PASSES_PER_PART = 16  # Beyond that they multiply with each access, and compiling would never end.


def stage_inputs(graph: Graph, target: Target) -> Graph:
    """An input is a buffer of its own, so a node with too many reads copies of them, which can share a binding."""
    copies: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        apart = (x for x in node.reads if x.role is Role.INPUT or (x.held and x not in node.overwrites))
        inputs = [x for x in apart if not part_length(x, target.limits)]
        while inputs and not fits_bindings(node, target):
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
    """A static tensor that is larger than a binding becomes parts, and each access selects among them.

    Where an axis of the node decides the part, as a product's columns do for its weight, the node is cut there.
    Where data decides, as in a gather, and the parts outnumber the bindings, the node runs as masked passes.
    Dynamic tensors are cut in `assembly/cutting.py`.
    """

    parts: dict[Tensor, list[Tensor]] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        for tensor in node.reads + node.writes:
            if tensor not in parts and (length := part_length(tensor, target.limits)):
                numel = hint(tensor.numel)
                runs = ((start, min(length, numel - start)) for start in range(0, numel, length))
                parts[tensor] = [dataclasses.replace(tensor, shape=(size,), start=start) for start, size in runs]
        if parts.keys().isdisjoint(node.reads + node.writes):
            nodes.append(node)
            continue
        most = _PASSES_PER_PART * sum(len(parts.get(x, ())) for x in node.reads + node.writes)
        pieces = list(itertools.islice(_in_passes(in_parts(node, parts, target.limits), target), most + 1))
        if len(pieces) > most:
            raise LoweringError(
                f"{node.origins[-1]} reads more than a kernel on {target.name} can bind, from too many places at once. "
                "Make it smaller, or name the operator in host_ops."
            )
        written = {tensor for piece in pieces for tensor in piece.writes}
        for store in node.stores:
            if store.base in parts:  # A part that is left as it was stays the base's, whose writer its readers need.
                pairs = zip(parts[store.tensor], parts[store.base], strict=True)
                parts[store.tensor] = [new if new in written else old for new, old in pairs]
        nodes += pieces
    return graph.with_nodes(nodes)


def in_parts(node: Node, parts: Mapping[Tensor, Sequence[Tensor]], limits: Limits) -> Node:
    """Each access to one of these tensors chooses among its parts, which all but the last are as long as can be."""

    def selected(load: Load) -> Scalar:
        if load.tensor not in parts:
            return load
        value: Scalar = load
        for at, before in reversed([*_places(load, parts[load.tensor], limits)]):
            value = ops.where(before, at, value)
        return value

    def routed(store: Store) -> Iterator[Store]:
        if store.tensor not in parts:
            yield store
            return
        passed: Scalar = ops.TRUE
        for number, (at, before) in enumerate(_places(store.tensor[store.index], parts[store.tensor], limits)):
            base = store.base and parts[store.base][number]
            yield Store(at.tensor, at.index, store.value, store.guard & passed & before, base)
            passed = ~before

    node = node.rewritten(Rewriter(on_load=selected))
    return node.replace(stores=tuple(x for store in node.stores for x in routed(store)))


def _places(access: Load, parts: Sequence[Tensor], limits: Limits) -> Iterator[tuple[Load, Scalar]]:
    """The access in each part, and whether it comes before the next.

    That is asked in rows where it can be, so that only the row's index matters.
    """
    (offset,), length, row = access.index, longest_part(access.tensor, limits), row_length(access.tensor, limits)
    row = row if length % row == 0 else 1
    for number, part in enumerate(parts, start=1):
        before = ops.less(offset // row, number * length // row) if number < len(parts) else ops.TRUE
        yield part[(offset - (number - 1) * length,)], before


def independent_axes(node: Node) -> tuple[Var, ...]:
    """Those along which a node may be cut anywhere, and its pieces run one after another."""
    if isinstance(node, Recurrence):
        return () if node.stacked else node.axes[:1]
    return node.axes[:2] if isinstance(node, MatMul) and node.paired else node.axes


def _in_passes(node: Node, target: Target) -> Iterator[Node]:
    if node.stores:
        node = node.replace(stores=tuple(store for store in node.stores if store.guard is not ops.FALSE))
        if not node.stores:
            return
    conditions = [x for x in _part_conditions(node) if x.free <= set(independent_axes(node))]
    cuts = [cut for x in conditions if (cut := cut_by(x, node))]
    if cuts:
        axis, at = cuts[len(cuts) // 2]
        for start, extent in ((0, at), (at, axis.extent - at)):
            piece = Var(extent, axis.name)
            axes = tuple(piece if x is axis else x for x in node.axes)
            yield from _in_passes(node.rewritten(Rewriter({axis: piece + start})).replace(axes=axes), target)
    elif conditions and node.stores and not fits_bindings(node, target):
        condition = conditions[len(conditions) // 2]
        for truth, guard in ((ops.TRUE, condition), (ops.FALSE, ~condition)):
            masked = node.rewritten(Rewriter({x: truth for x in conditions if _follows(x, condition, truth)}))
            yield from _in_passes(masked.replace(stores=tuple(x.guarded(guard) for x in masked.stores)), target)
    elif _is_scatter_to_parts(node) and not fits_bindings(node, target):
        half = len(node.stores) // 2
        for stores in (node.stores[:half], node.stores[half:]):
            yield from _in_passes(node.replace(stores=stores), target)
    else:
        yield node


def _follows(other: Scalar, condition: Scalar, truth: Scalar) -> bool:
    """Whether it must be as true or as false. A window's taps cross a border in order, and not in every combination."""
    match other, condition:
        case Apply("lt", (IndexValue(index=a), bound)), Apply("lt", (IndexValue(index=b), same)) if bound is same:
            return known_le(a, b) if truth is ops.TRUE else known_le(b, a)
    return other is condition


def _is_scatter_to_parts(node: Node) -> bool:
    """Whether it writes to several parts of one tensor, and reads none of them."""
    one = isinstance(node, Loops) and len(node.stores) > 1 and len({x.whole for x in node.writes}) == 1
    return one and {load.tensor for load in node.loads}.isdisjoint(node.overwrites)


def _part_conditions(node: Node) -> list[Scalar]:
    def is_part(value: Scalar) -> bool:
        return isinstance(value, Load) and value.tensor.numel != value.tensor.whole.numel

    selects = (x for x in walk(*node.expressions) if isinstance(x, Apply) and x.op == "select")
    found = [x.arguments[0] for x in selects if is_part(x.arguments[1])]
    guards = (store.guard for store in node.stores if store.tensor.numel != store.tensor.whole.numel)
    return list(dict.fromkeys(found + [x for x in walk(*guards) if cut_by(x, node)]))


def cut_by(condition: Scalar, node: Node) -> tuple[Var, int] | None:
    """The axis and the position, if the condition is axis < position."""
    match condition:
        case Apply("lt", (IndexValue(index=index), _)):
            axis, at = index - constant_term(index), -constant_term(index)
            if isinstance(axis, Var) and isinstance(axis.extent, int) and 0 < at < axis.extent:
                return (axis, at) if axis in independent_axes(node) else None
    return None
