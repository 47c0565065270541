"""Cuts the depth of a product with few results, so that its workgroups can have large tiles and still fill the device.

Such a product takes as long as a core needs to read the operands of its tile. The parts' sums are added in a fixed
order by the norm that follows, which takes no dispatch, or else by a kernel of their own. With dynamic sizes, the
whole product stays too, for the calls that have many results.
"""

import dataclasses
import functools
import itertools
import math
import operator

from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Store, Tensor
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import at_most, hint, interval, minimum
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar
from pumice.ir.shared_bindings import fits_bindings
from pumice.ir.vector_products import few_rows
from pumice.passes.fusion.legality import Fuser
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LONGER_NORM = 0.16  # What adding the parts costs a norm, in dispatches.
_TILE_SIDES = 16, 96
_MOST_LOADS = 4  # Of the sums, in their reader. Each adds up the parts again.
_GRAIN = 64  # A part is a whole number of a kernel's steps.
_NEAR = 4  # Sums that need kernels of their own are not compiled for sizes this far below the example's.
_ROWS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)  # At which a dynamic product is judged.


def split_deep_products(graph: Graph, target: Target) -> Graph:
    if target.software:
        return graph
    splits: dict[Node, tuple[MatMul, Loops]] = {
        node: split for node in graph.nodes if (split := _split(node, target, _LONGER_NORM))
    }
    fuser = Fuser(graph.with_nodes(x for node in graph.nodes for x in splits.get(node, (node,))), target)
    replaced: dict[Node, tuple[Node, ...]] = {}

    def joins(sums: Loops) -> bool:
        reader = next(iter(readers := fuser.readers(sums.writes[0])), None)
        # Only a node of the given graph: a norm takes one product's parts, and other sums may yet be taken back.
        if reader not in graph.order or not isinstance(reader, Loops) or not _may_stand_in(reader, sums.when):
            return False
        joined = _joined(sums, reader, kept=len(readers) > 1)
        if joined is None or not fuser.fuse(joined := joined.replace(when=sums.when), reader, [sums]):
            return False
        replaced[joined] = (joined, *_otherwise(reader, sums.when))
        return True

    for node, (partial, sums) in splits.items():
        if joins(sums):
            replaced[partial] = (partial, *_otherwise(node, partial.when))
        elif (alone := _split(node, target, 1)) and fits_bindings(alone[1], target):
            replaced |= {partial: (alone[0], *_otherwise(node, alone[0].when), alone[1]), sums: ()}
        else:
            replaced |= {partial: (node,), sums: ()}
    return graph.with_nodes(x for node in fuser.graph.nodes for x in replaced.get(node, (node,)))


def _may_stand_in(node: Node, when: Index) -> bool:
    """Whether others may do its work for some sizes."""
    return node.when == 1 and (when == 1 or not node.overwrites)


def _otherwise(node: Node, when: Index) -> tuple[Node, ...]:
    return () if when == 1 else (node.replace(when=1 - when),)


def _parts(node: MatMul, target: Target, dispatches: float) -> tuple[int, int]:
    """How many to cut it into, and up to how many results that pays. What helps a few rows would hurt many."""
    batch, m, n, k = (axis.extent for axis in (*node.axes, node.k))
    if not isinstance(k, int) or node.paired or m == 1:
        return 1, 0

    def cost(parts: int, batch: int, m: int, n: int) -> float:
        """The bytes that one core could read in the same time."""
        if 4 * parts * batch * m * n > target.limits.buffer_range and parts > 1:
            return math.inf
        area = parts * batch * m * n / target.cores
        low, high = _TILE_SIDES
        short = max(min(math.sqrt(area), m, n, high), low)
        long = max(area / short, low)
        read = (short + min(long, high)) * max(long / high, 1) * k / parts * node.precision.itemsize
        return read if parts == 1 else read + 2 * area * DType.F32.itemsize + dispatches * target.core.dispatch_work

    def rows(extent: Index) -> list[int]:
        low, high = interval(extent)
        return sorted({min(max(x, low), high) for x in (*_ROWS, hint(extent))})

    # Of several dynamic sizes, the last is taken to be the one that varies.
    extents = [batch, m, n]
    varying = max((i for i, extent in enumerate(extents) if not isinstance(extent, int)), default=0)
    example = list(map(hint, extents))
    shapes = [[*example[:varying], x, *example[varying + 1 :]] for x in rows(extents[varying])]

    def gains(parts: int) -> list[float]:
        return list(itertools.takewhile(lambda gain: gain > 0, (cost(1, *x) - cost(parts, *x) for x in shapes)))

    def worth(parts: int) -> float:
        """The example counts most."""
        return sum(x * (4 if at == example else 1) for x, at in zip(gains(parts), shapes, strict=False))

    choices = (parts for parts in (2, 3, 4, 6, 8, 12) if k % (parts * _GRAIN) == 0)
    parts = max((1, *choices), key=worth)
    return parts, math.prod(shapes[len(gains(parts)) - 1])


def _split(node: Node, target: Target, dispatches: float) -> tuple[MatMul, Loops] | None:
    """The product in parts and their sums, for the sizes at which that pays if the sums cost so many dispatches."""
    if not isinstance(node, MatMul):
        return None
    (batch, m, n), (parts, most) = node.axes, _parts(node, target, dispatches)
    when = at_most(node.size, most)
    if few := few_rows(node):
        when *= at_most(few + 1, m.extent)
    remote = dispatches >= 1 and hint(node.size) > _NEAR * most
    if parts == 1 or when == 0 or remote or not _may_stand_in(node, when):
        return None
    extents = [axis.extent for axis in node.axes]
    tensor = Tensor(f"{node.writes[0]}_parts", (parts * minimum(node.size, most),), DType.F32)
    outer, k = Var(parts * batch.extent, "b"), Var(node.k.extent // parts, "k")
    part, inner = unflatten(outer, (parts, batch.extent))
    rewrite = Rewriter({batch: inner, node.k: part * k.extent + k})
    store = Store(tensor, (flatten((outer, m, n), (outer.extent, *extents[1:])),), RESULT)
    partial = node.rewritten(rewrite).replace(axes=(outer, m, n), k=k, stores=(store,), when=when)
    terms = (tensor[(flatten((i, *node.axes), (parts, *extents)),)] for i in range(parts))
    summed = Rewriter({RESULT: functools.reduce(operator.add, terms)})
    stores = tuple(x.rewritten(summed) for x in node.stores)
    sums = Loops(axes=node.axes, stores=stores, origins=node.origins, when=when)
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
