"""Cuts the depth of a product with few results, so that its workgroups can have large tiles and still fill the device.

Such a product takes as long as a core needs to read the operands of its tile. The parts' sums are added in a fixed
order by the norm that follows, which takes no dispatch, or else by a kernel of their own.
"""

import dataclasses
import functools
import math
import operator

from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Store, Tensor
from pumice.ir.index import Var
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar
from pumice.ir.shared_bindings import fits_bindings
from pumice.passes.fusion.legality import Fuser
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LONGER_NORM = 0.16  # What adding the parts costs a norm, in dispatches.
_TILE_SIDES = 16, 96
_MOST_LOADS = 4  # Of the sums, in their reader. Each adds up the parts again.
_GRAIN = 64  # A part is a whole number of a kernel's steps.


def split_deep_products(graph: Graph, target: Target) -> Graph:
    if target.software:
        return graph
    splits: dict[Node, tuple[MatMul, Loops]] = {
        node: split for node in graph.nodes if (split := _split(node, target, _LONGER_NORM))
    }
    fuser = Fuser(graph.with_nodes(x for node in graph.nodes for x in splits.get(node, (node,))), target)

    def joins(sums: Loops) -> bool:
        readers = fuser.readers(sums.writes[0])
        # Only a node of the given graph: a norm takes one product's parts, and other sums may yet be taken back.
        if not readers or readers[0] not in graph.order or not isinstance(readers[0], Loops):
            return False
        joined = _joined(sums, readers[0], kept=len(readers) > 1)
        return joined is not None and fuser.fuse(joined, readers[0], [sums])

    replaced: dict[Node, tuple[Node, ...]] = {}
    for node, (partial, sums) in splits.items():
        if not joins(sums):
            alone = _split(node, target, 1)
            replaced |= {partial: alone if alone and fits_bindings(alone[1], target) else (node,), sums: ()}
    return graph.with_nodes(x for node in fuser.graph.nodes for x in replaced.get(node, (node,)))


def _parts(node: MatMul, target: Target, dispatches: float) -> int:
    batch, m, n, k = (axis.extent for axis in (*node.axes, node.k))
    if not (isinstance(batch, int) and isinstance(m, int) and isinstance(n, int) and isinstance(k, int)):
        return 1  # What helps a few rows would hurt many.
    if node.paired or m == 1:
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


def _split(node: Node, target: Target, dispatches: float) -> tuple[MatMul, Loops] | None:
    """The product in parts and their sums, if that pays where the sums cost so many dispatches."""
    if not isinstance(node, MatMul) or (parts := _parts(node, target, dispatches)) == 1:
        return None
    batch, m, n = node.axes
    extents = [axis.extent for axis in node.axes]
    tensor = Tensor(f"{node.writes[0]}_parts", (parts * node.size,), DType.F32)
    outer, k = Var(parts * batch.extent, "b"), Var(node.k.extent // parts, "k")
    part, inner = unflatten(outer, (parts, batch.extent))
    rewrite = Rewriter({batch: inner, node.k: part * k.extent + k})
    store = Store(tensor, (flatten((outer, m, n), (outer.extent, *extents[1:])),), RESULT)
    partial = node.rewritten(rewrite).replace(axes=(outer, m, n), k=k, stores=(store,))
    terms = (tensor[(flatten((i, *node.axes), (parts, *extents)),)] for i in range(parts))
    summed = Rewriter({RESULT: functools.reduce(operator.add, terms)})
    sums = Loops(axes=node.axes, stores=tuple(x.rewritten(summed) for x in node.stores), origins=node.origins)
    return (partial, sums) if fits_bindings(partial, target) else None


def _joined(sums: Loops, reader: Loops, *, kept: bool) -> Loops | None:
    """The first reader of the sums, working them out itself, and storing them if they are to be `kept`."""
    store, *others = sums.stores
    own = Load(store.tensor, (reader.position,))
    if others or store.index != (sums.position,) or own not in reader.loads or reader.size != store.tensor.numel:
        return None
    found = [load for load in reader.loads if load.tensor is store.tensor]
    if len(found) > _MOST_LOADS or any(load.children for load in found):
        return None

    def value(load: Load) -> Scalar:
        at = unflatten(load.index[0], [axis.extent for axis in sums.axes])
        return Rewriter(dict(zip(sums.axes, at, strict=True)))(store.value)

    joined = reader.rewritten(Rewriter({load: value(load) for load in found}))
    stored = dataclasses.replace(store, index=own.index, value=value(own))
    return joined.replace(stores=(*joined.stores, stored)) if kept else joined
