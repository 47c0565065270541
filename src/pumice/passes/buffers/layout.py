"""Chooses the order of each kernel's loops and each tensor's axes in memory, then makes every tensor flat.

A tensor lies in the order in which its kernel makes it, so a convolution's output is channels-last, and a kernel
walks its axes in the order of its largest input. Layouts therefore spread from the templates, and nothing is ever
copied only to change one. A reduction over several axes also walks them as they lie.
"""

import dataclasses
from collections.abc import Sequence

from pumice.ir.algebra import flatten, unflatten
from pumice.ir.digits import shape_of
from pumice.ir.graph import STATUS, Attention, Count, Graph, Loops, MatMul, Node, Role, Store, Tensor
from pumice.ir.index import Div, Index, Mod, Var, free, product, terms
from pumice.ir.index_ranges import evaluate, hint, step, typical
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Load, Reduce, Scalar, loads

_FIRST_STEPS = 7


def lay_out(graph: Graph) -> Graph:
    orders: dict[Tensor, Sequence[int]] = {}
    flat: dict[Tensor, Tensor] = {STATUS: STATUS}
    bases = {store.base for node in graph.nodes for store in node.stores}
    wanted_last = _contiguous_for_templates(graph)

    def flattened(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Count):  # Sizes name it.
            return tensor
        if tensor not in flat:
            flat[tensor] = dataclasses.replace(tensor, shape=(tensor.numel,), part_of=tensor.whole)
        return flat[tensor]

    def place(load: Load) -> Load:
        order = orders.get(load.tensor, range(len(load.index)))
        offset = flatten([load.index[dim] for dim in order], [load.tensor.shape[dim] for dim in order])
        return flattened(load.tensor)[(offset,)]

    nodes: list[Node] = []
    for original in graph.nodes:
        node = _reducing_in_order(original.rewritten(Rewriter(on_load=place)))
        movable = [x for x in node.stores if x.tensor.role is Role.TEMPORARY and not x.base and x.tensor not in bases]
        if isinstance(node, Loops) and len(movable) == len(node.stores):
            node = node.replace(axes=_loop_order(node, wanted_last))
        orders.update({store.tensor: _axis_order(store, node.axes) for store in movable})
        stores = []
        for store in node.stores:
            where = place(store.tensor[store.index])
            stores.append(
                Store(where.tensor, where.index, store.value, store.guard, store.base and flattened(store.base))
            )
        nodes.append(node.replace(stores=tuple(stores)))
    return graph.with_nodes(nodes)


def _contiguous_for_templates(graph: Graph) -> dict[Tensor, int]:
    """The axis of each template operand along which its wide loads go. The first reader decides."""
    wanted: dict[Tensor, int] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, MatMul):
            sides = zip(node.operands, node.axes[1:], strict=True)
            operands = [(x, var) for x, row in sides if (var := _contiguous_in(x, row, node)) is not None]
        elif isinstance(node, Attention):
            operands = [(node.query, node.d), (node.key, node.d), (node.value, node.axes[2]), (node.score, node.j)]
        else:
            continue
        for operand, var in operands:
            for load in loads(operand):
                wanted.update((load.tensor, dim) for dim, i in enumerate(load.index) if step(i, var) == 1)
    return wanted


def _contiguous_in(operand: Scalar, row: Var, node: MatMul) -> Var | None:
    if node.window or not _sums_over_batch(operand, node):
        return node.k
    # The channels of a single image come first too. A matrix may be that or a batch, and is best left as it lies.
    indices = [load.index for load in loads(operand) if len(load.index) > 1]
    if all(len(index) == 2 for index in indices):
        return None
    return node.k if all(node.k not in free(i) for index in indices for i in index[1:]) else row


def _sums_over_batch(operand: Scalar, node: MatMul) -> bool:
    """As a weight's gradient does. It then takes each tensor as the forward pass left it, in runs of its rows."""
    k, part = node.k, node.axes[0]  # A long depth is cut into parts, and one may lie within an image.
    return any(
        k in free(first) or (part in free(first) and any({k, part} <= free(i) for i in rest[:-1]))
        for first, *rest in (load.index for load in loads(operand) if len(load.index) > 1)
    )


def _loop_order(node: Loops, wanted_last: dict[Tensor, int]) -> tuple[Var, ...]:
    axes = list(node.axes)
    guides = [x for x in node.loads if x.tensor.role is not Role.CONSTANT and not x.free.isdisjoint(axes)]
    last = None
    if guides:
        offset = max(guides, key=lambda load: typical(load.tensor.numel)).index[0]
        strides = {axis: stride for axis in axes if (stride := _stride(offset, axis))}
        ordered = iter(sorted(strides, key=lambda axis: -strides[axis]))
        axes = [next(ordered) if axis in strides else axis for axis in axes]
        last = next((axis for axis in reversed(axes) if strides.get(axis) == 1), None)
    for store in node.stores:
        if store.tensor in wanted_last and isinstance(wanted := store.index[wanted_last[store.tensor]], Var):
            last = wanted
    return tuple(sorted(axes, key=lambda axis: axis is last))


def _stride(offset: Index, axis: Var) -> float:
    """An average, since an upsampled axis does not move at every step. One that joins several counts as their last."""
    last, start = max(hint(axis.extent) - 1, 1), evaluate(offset, {})
    near, far = (abs(evaluate(offset, {axis: end}) - start) / end for end in (min(last, _FIRST_STEPS), last))
    return min(near, far) if near else far


def _reducing_in_order(node: Node) -> Node:
    reordered: dict[Scalar, Scalar] = {}
    for original in node.steps:
        if isinstance(original, Reduce):
            reduction = Rewriter(reordered)(original) if reordered else original
            assert isinstance(reduction, Reduce)
            if (better := _in_order(reduction)) is not reduction:
                reordered[original] = better
    return node.rewritten(Rewriter(reordered)) if reordered else node


def _in_order(reduction: Reduce) -> Reduce:
    var = reduction.var
    guides = [x for x in loads(reduction.body) if var in x.free]
    if not guides:
        return reduction
    (offset,) = max(guides, key=lambda load: typical(load.tensor.numel)).index
    shape, start = shape_of(var, offset), evaluate(offset, {})
    strides = [abs(evaluate(offset, {var: hint(product(shape[dim + 1 :]))}) - start) for dim in range(len(shape))]
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    if order == sorted(order) or 0 in strides:
        return reduction
    new = Var(var.extent, var.name)
    digits = dict(zip(order, unflatten(new, [shape[dim] for dim in order]), strict=True))
    old = flatten([digits[dim] for dim in range(len(shape))], shape)
    return Reduce(reduction.kind, new, substitute(reduction.body, {var: old}))


def _axis_order(store: Store, axes: Sequence[Var]) -> Sequence[int]:
    periods, period = {}, 1
    for axis in reversed(axes):
        periods[axis] = period
        period *= max(hint(axis.extent), 2)

    def period_of(index: Index) -> float:
        """How many of the kernel's positions go by before this index changes."""
        if isinstance(index, Var):
            return periods[index]
        if isinstance(index, Div | Mod):
            return period_of(index.left) * (max(hint(index.right), 2) if isinstance(index, Div) else 1)
        atoms = (atom for monomial, _ in terms(index) for atom in monomial if atom is not index and not atom.is_size)
        return min(map(period_of, atoms), default=float("inf"))

    if any(not isinstance(i, int) and i.lookups for i in store.index):
        return range(len(store.index))
    return sorted(range(len(store.index)), key=lambda dim: -period_of(store.index[dim]))
