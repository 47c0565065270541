"""Writes out a product's operand as plain rows, where it would otherwise be gathered many times over.

A tile reads its operand once for each tile beside it. That is cheap with wide loads, but reflected padding, an odd
depth or a transposed tensor takes a load for each element. A convolution's pixels are written once each, with their
padding and channels last, and not once for every tap.
"""

from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.algebra import flatten, round_up
from pumice.ir.graph import Graph, Loops, MatMul, Node, Role, Store, Tensor
from pumice.ir.index import Index, Var, product
from pumice.ir.index_ranges import at_most, hint, minimum, typical
from pumice.ir.rewrite import substitute
from pumice.ir.runs import runs_along, runs_along_rows
from pumice.ir.scalar import Load, Scalar, loads
from pumice.ir.shared_bindings import fits_bindings
from pumice.ir.windows import as_convolution
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_VECTOR_BYTES = 16
_TILE = 64
_GATHER = 6  # Operations.


def write_out_gathered_operands(graph: Graph, target: Target) -> Graph:
    if target.software:  # It has no wide loads.
        return graph
    return graph.with_nodes(
        x for node in graph.nodes for x in (_with_plain_operands(node, target) if isinstance(node, MatMul) else [node])
    )


def _with_plain_operands(node: MatMul, target: Target) -> Iterator[Node]:
    """Where an operand is too large for a binding, the product gathers it after all."""
    (batch, m, n), changed = node.axes, node
    writers: list[Loops] = []
    fits: Index = 1
    for field, row, other in (("a", m, n), ("b", n, m)):
        operand: Scalar = getattr(node, field)
        repeats = typical(other.extent) // _TILE - 1
        repeats = max(repeats, 1) if field == "a" and node.window else repeats
        gathers = repeats * typical(batch.extent * row.extent * node.k.extent)
        costly = gathers * _GATHER > target.core.dispatch_work * target.cores
        gathered = any(_is_gathered(x, node.k) for x in loads(operand))
        if not (costly and gathered) or _is_better_transposed(node, operand, row, target):
            continue
        writer, plain, own = _written_out(node, operand, row, target)
        both = changed.replace(**{field: plain})
        may_vary = own == 1 or not node.overwrites
        if hint(own) and may_vary and fits_bindings(writer, target) and fits_bindings(both, target):
            writers.append(writer)
            changed, fits = both, fits * own
    yield from (x if fits == 1 else x.replace(when=fits) for x in (*writers, changed))
    yield from [] if fits == 1 else [node.replace(when=1 - fits)]


def _is_gathered(load: Load, k: Var) -> bool:
    is_weight = load.tensor.role is Role.CONSTANT  # Packed weights are meant to stay packed.
    return not is_weight and k in load.free and not runs_along(load, k, 4)


def _is_better_transposed(node: MatMul, operand: Scalar, row: Var, target: Target) -> bool:
    """Matrix units take a tile either way round. And windows that overlap would be many times their tensor."""
    on_units = node.precision.itemsize == 2 and target.multiplying(node.precision).fragment(DType.F16)
    overlaps = typical(node.axes[0].extent * row.extent * node.k.extent) > 2 * max(
        typical(x.tensor.numel) for x in loads(operand)
    )
    return bool(on_units or overlaps) and runs_along_rows(operand, row, node.k)


def _written_out(node: MatMul, operand: Scalar, row: Var, target: Target) -> tuple[Loops, Scalar, Index]:
    """The node that writes it, the operand as it is then read, and whether it fits."""
    vector = max(_VECTOR_BYTES // node.precision.itemsize, 8)
    convolution = as_convolution(node) if row is node.axes[1] else None
    depth = convolution.channel if convolution else node.k
    k = Var(round_up(depth.extent, vector), "k")
    outer, filling, finding = convolution.covering(convolution.axes) if convolution else ([], {}, [])
    operand = convolution.pixel if convolution else operand
    first = [axis for axis in (node.axes[0], convolution.image if convolution else row) if axis in operand.free]
    axes = (*first, *outer, k)
    extents = [axis.extent for axis in axes]
    most = target.limits.buffer_range // node.precision.itemsize
    tensor = Tensor(f"{node.writes[0]}_operand", (minimum(product(extents), most),), node.precision)
    value = ops.where(ops.less(k, depth.extent), substitute(operand, filling | {depth: k}), 0)
    value = ops.narrow(value, node.precision) if node.precision.itemsize == 2 else value
    writer = Loops(axes=axes, stores=(Store(tensor, (flatten(axes, extents),), value),), origins=node.origins)
    plain = ops.cast(tensor[(flatten((*first, *finding, depth), extents),)], operand.dtype)
    if convolution:
        plain = convolution.folded(ops.where(convolution.real, plain, 0), row, node.k)
    return writer, plain, at_most(product(extents), most)
