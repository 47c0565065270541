"""Cuts the depth of a product with few results, so that its workgroups can have large tiles and still fill the device.

Such a product takes as long as a core needs to read the operands of its tile. The parts' sums are added in a fixed
order by the norm that follows, which takes no dispatch, or else by a kernel of their own.
"""

import dataclasses
import functools
import math
import operator

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.bindings import fits_bindings
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Role, Store, Tensor
from pumice.ir.index import Var, product
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LONGER_NORM = 0.16  # What adding the parts costs a norm, in dispatches.
_TILE_SIDES = 16, 96
_GRAIN = 64  # A part is a whole number of a kernel's steps.


def split_deep_products(graph: Graph, target: Target) -> Graph:
    if target.software:
        return graph
    replaced: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if not isinstance(node, MatMul) or _parts(node, target, _LONGER_NORM) == 1:
            continue
        partial, sums = _split(node, _parts(node, target, _LONGER_NORM))
        reader = min(graph.readers.get(node.writes[0], ()), key=graph.order.__getitem__, default=None)
        joined = reader and reader not in replaced and _joined(sums, reader, graph)
        if reader and joined and fits_bindings(joined, target):
            replaced |= {node: (partial,), reader: (joined,)}
        elif (parts := _parts(node, target, 1)) > 1 and fits_bindings(sums, target):
            replaced[node] = _split(node, parts)
    return graph.with_nodes(x for node in graph.nodes for x in replaced.get(node, (node,)))


def _parts(node: MatMul, target: Target, dispatches: float) -> int:
    batch, m, n, k = (axis.extent for axis in (*node.axes, node.k))
    if not (isinstance(batch, int) and isinstance(m, int) and isinstance(n, int) and isinstance(k, int)):
        return 1  # What helps a few rows would hurt many.
    if node.paired:
        return 1

    def cost(parts: int) -> float:
        """The bytes that one core could read in the same time."""
        area = parts * batch * m * n / target.cores
        low, high = _TILE_SIDES
        short = max(min(math.sqrt(area), m, n, high), low)
        long = max(area / short, low)
        read = (short + min(long, high)) * max(long / high, 1) * k / parts * node.precision.itemsize
        return read if parts == 1 else read + 2 * area * DType.F32.itemsize + dispatches * target.core.dispatch_work

    choices = (parts for parts in (2, 3, 4, 6, 8, 12) if k % (parts * _GRAIN) == 0)
    return min((1, *(x for x in choices if 4 * x * batch * m * n <= target.limits.buffer_range)), key=cost)


def _split(node: MatMul, parts: int) -> tuple[MatMul, Loops]:
    batch, m, n = node.axes
    extents = [axis.extent for axis in node.axes]
    tensor = Tensor(f"{node.writes[0]}_parts", (parts * product(extents),), DType.F32)
    outer, k = Var(parts * batch.extent, "b"), Var(node.k.extent // parts, "k")
    part, inner = unflatten(outer, (parts, batch.extent))
    rewrite = Rewriter({batch: inner, node.k: part * k.extent + k})
    store = Store(tensor, (flatten((outer, m, n), (outer.extent, *extents[1:])),), RESULT)
    partial = node.rewritten(rewrite).replace(axes=(outer, m, n), k=k, stores=(store,))
    terms = (tensor[(flatten((i, *node.axes), (parts, *extents)),)] for i in range(parts))
    summed = Rewriter({RESULT: functools.reduce(operator.add, terms)})
    return partial, Loops(axes=node.axes, stores=tuple(x.rewritten(summed) for x in node.stores), origins=node.origins)


def _joined(sums: Loops, reader: Node, graph: Graph) -> Loops | None:
    """The first reader of the sums, working them out itself and storing them for any others."""
    store, *others = sums.stores
    tensor, extents = store.tensor, [axis.extent for axis in sums.axes]
    plain = not others and not store.base and store.guard is ops.TRUE and store.index == (sums.position,)
    if not plain or not isinstance(reader, Loops) or tensor.role is not Role.TEMPORARY:
        return None
    if product(extents) != tensor.whole.numel:  # It was cut, and other nodes write the rest.
        return None
    own = Load(tensor, (reader.position,))
    if own not in reader.loads or product(axis.extent for axis in reader.axes) != tensor.whole.numel:
        return None
    found = [load for load in reader.loads if load.tensor is tensor]
    overwritten = {x.base for node in graph.nodes for x in node.stores}
    if len(found) > 4 or any(load.children for load in found) or not overwritten.isdisjoint((tensor, *sums.reads)):
        return None

    def value(load: Load) -> Scalar:
        return Rewriter(dict(zip(sums.axes, unflatten(load.index[0], extents), strict=True)))(store.value)

    joined = reader.rewritten(Rewriter({load: value(load) for load in found}))
    needed = len(graph.readers[tensor]) > 1
    kept = (dataclasses.replace(store, index=own.index, value=value(own)),) if needed else ()
    return joined.replace(stores=joined.stores + kept)
