"""Decides which of the sizes that depend on data can stay on the device, and keeps their kernels in bounds.

Staying saves a trip to the host, and a new recording for each new value. But memory is then set aside for the bound,
so a size whose bound is far above the model's other tensors is read instead.
"""

from collections.abc import Iterable, Iterator, Mapping

from pumice.ir import ops
from pumice.ir.control import with_inner
from pumice.ir.graph import Attention, Check, Graph, HostNode, Loops, MatMul, Node, Role, Softmax, Store, Tensor
from pumice.ir.handwritten import Handwritten
from pumice.ir.index import INT32_MAX, Atom, Binary, Counted, Expr, Index, Var, counts, symbols
from pumice.ir.index_ranges import evaluate, interval, known_le
from pumice.ir.rooms import room
from pumice.ir.scalar import Fold, IndexValue, Reduce
from pumice.passes.graph.partition import partition
from pumice.passes.graph.prune import prune
from pumice.plan.target import Target

_KERNELS = (Loops, Softmax, MatMul, Attention, Check, Handwritten)  # The host cuts no loop of theirs.
_LEAST_ROOM, _MOST_ROOM = 32 << 20, 128 << 20  # For one temporary, in bytes: on a phone, and on a large GPU.
_RESULT_ROOM = 1 << 20  # All of a result's room is copied to the host, and this much takes about as long as a trip.
_PAST_32_BITS = INT32_MAX + (1 << 20)  # Rounding a size up does not count.


def sizes_to_read(graph: Graph, given: tuple[Tensor, ...], target: Target) -> set[str]:
    """By name. Reading them cuts the graph anew, so ask again once it has been lowered that way."""
    graph = prune(graph)
    found = {*_too_large(graph, target), *(x for node in graph.nodes for x in _unserved(node, target))}
    return {size.name for size in found or _crossing(graph, given)}


def _too_large(graph: Graph, target: Target) -> Iterator[Counted]:
    """Each is judged at the example's sizes, and where all are as large as they may be."""
    tensors = {x for node in graph.nodes for x in node.reads + node.writes if x.role is not Role.CONSTANT}
    always = min(max(target.limits.buffer_range // 32, _LEAST_ROOM), _MOST_ROOM)
    for sizes in ({}, _bounds(tensors)):
        largest = max((_bytes(x, sizes) for x in tensors if not counts(x.numel)), default=0)
        for tensor in tensors:
            allowed = max(_RESULT_ROOM, largest // 8) if tensor.role is Role.OUTPUT else max(always, largest)
            if _bytes(tensor, sizes) > allowed:
                yield from counts(tensor.numel)


def _bounds(tensors: Iterable[Tensor]) -> dict[Atom, int]:
    return {x: x.high for tensor in tensors for x in symbols(room(tensor.numel))}


def _bytes(tensor: Tensor, sizes: Mapping[Atom, int]) -> int:
    return evaluate(room(tensor.numel), sizes) * tensor.dtype.itemsize


def _unserved(node: Node, target: Target) -> Iterator[Counted]:
    if isinstance(node, HostNode):
        for each in with_inner([node]):
            tensors = each.reads + each.writes
            told = (x.host.size for x in tensors if x.host and x.host.size is not None)
            yield from each.counts
            yield from (x for size in (*told, *(n for x in tensors for n in x.shape)) for x in counts(size))
    elif node.counts:
        if not isinstance(node, _KERNELS) or any(_may_be_cut(x, target) for x in node.reads + node.writes):
            yield from node.counts
        loops: list[Var] = [*node.axes, *(x.var for x in node.steps if isinstance(x, Reduce | Fold))]
        # What makes an extent negative is refused, but only after these kernels have run.
        yield from (x for var in loops if not known_le(0, var.extent) for x in counts(var.extent))
        yield from (x for step in node.steps if isinstance(step, IndexValue) for x in _too_wide(step.index))


def _may_be_cut(tensor: Tensor, target: Target) -> bool:
    bounds = _bounds([tensor])
    return INT32_MAX not in bounds.values() and _bytes(tensor, bounds) > target.limits.buffer_range


def _too_wide(index: Index) -> Iterator[Counted]:
    """The host works sizes out in 64 bits, and kernels in 32."""
    if isinstance(index, Expr) and not isinstance(index, Var) and counts(index):
        is_wide = any(abs(end) > _PAST_32_BITS for x in index.operands for end in interval(x))
        if isinstance(index, Binary) and index.is_size and is_wide:
            yield from counts(index)
        for operand in index.operands:
            yield from _too_wide(operand)


def _crossing(graph: Graph, given: tuple[Tensor, ...]) -> Iterator[Counted]:
    """Those that a later segment uses. The host has been told them by then."""
    for stage in partition(graph, given):
        if isinstance(stage, Graph):
            yield from (x for node in stage.nodes for x in node.counts if x.tensor not in stage.writer)
            yield from (x for node in stage.nodes for y in node.writes if y.held for x in counts(y.numel))


def keep_stores_inside(graph: Graph) -> Graph:
    """A lowering may count on what it requires of the sizes, and of these the host tests that only afterwards."""

    def inside(store: Store) -> Store:
        is_inside = ops.all_of([*map(ops.within, store.index, store.tensor.shape)])
        return store if store.tensor.numel == 0 else store.guarded(is_inside)

    return graph.with_nodes(x.replace(stores=tuple(map(inside, x.stores))) if x.counts else x for x in graph.nodes)
