"""Shares the keys of a lone query among workgroups, since a few heads alone would leave most of a device idle.

Each part gives the mean of its values, with its highest score and the sum of its weights, and a plain loop joins them.
Parts take blocks of keys in turn, so that they have equal work however much of a cache is filled.
"""

import functools
import operator
from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import ALL_KEYS, PEAK, RESULT, WEIGHTS, Attention, Graph, Loops, Node, Store, Tensor
from pumice.ir.index import Var
from pumice.ir.index_ranges import typical
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Scalar
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_BLOCK = 128
_FEWEST_KEYS = 1024  # One workgroup gets through about 600 in the time that the joining dispatch takes.
_USUAL_FILL = 8  # Where a mask ends the keys, one in this many is planned for, since a cache starts empty.
_MOST_PARTS = 16


def split_long_keys(graph: Graph, target: Target) -> Graph:
    def split(node: Node) -> Iterator[Node]:
        parts = _parts(node, target) if isinstance(node, Attention) else 1
        yield from _split(node, parts) if isinstance(node, Attention) and parts > 1 else (node,)

    return graph.with_nodes(x for node in graph.nodes for x in split(node))


def _parts(node: Attention, target: Target) -> int:
    heads, queries, _ = (axis.extent for axis in node.axes)
    keys = typical(node.j.extent) // (1 if node.visible is ALL_KEYS else _USUAL_FILL)
    parts = min(target.cores // max(typical(heads), 1), -(-typical(node.j.extent) // _BLOCK), _MOST_PARTS)
    return parts if queries == 1 and keys >= _FEWEST_KEYS and parts > 2 else 1


def _split(node: Attention, parts: int) -> tuple[Attention, Loops]:
    head, query, column = node.axes
    both, own = Var(head.extent * parts, "b"), Var(ceil_div(node.j.extent, parts * _BLOCK) * _BLOCK, "j")
    first = both % parts * _BLOCK
    key = own // _BLOCK * parts * _BLOCK + first + own % _BLOCK
    exists = ops.less(key, node.j.extent)
    moved = node.rewritten(Rewriter({head: both // parts, node.j: key}))
    visible = moved.visible
    if visible is not ALL_KEYS:
        visible = (visible + (parts * _BLOCK - 1 - first)) / (parts * _BLOCK) * _BLOCK

    name = node.writes[0].name
    means = Tensor(f"{name}_means", (both.extent, column.extent), DType.F32)
    peaks, sums = (Tensor(f"{name}_{kind}", (both.extent,), DType.F32) for kind in ("peaks", "sums"))
    once = ops.less(column, 1)
    partial = moved.replace(
        axes=(both, query, column),
        j=own,
        value=ops.where(exists, moved.value, 0.0),
        score=ops.where(exists, moved.score, -float("inf")),
        safe=True,
        visible=visible,
        stores=(
            Store(means, (both, column), RESULT),
            Store(peaks, (both,), PEAK, once),
            Store(sums, (both,), WEIGHTS, once),
        ),
    )

    places = [head * parts + part for part in range(parts)]
    highest = functools.reduce(ops.maximum, list[Scalar](peaks[at,] for at in places))
    weights = [sums[at,] * ops.apply("fast_exp", peaks[at,] - highest) for at in places]
    total = functools.reduce(operator.add, weights)
    scale = ops.where(ops.eq(total, 0.0), 0.0, 1 / total) if node.safe else 1 / total
    mean = functools.reduce(operator.add, (x * means[at, column] for x, at in zip(weights, places, strict=True)))
    stores = tuple(store.rewritten(Rewriter({RESULT: mean * scale})) for store in node.stores)
    # Joined inside the next product, the parts would take longer than this dispatch does.
    return partial, Loops(axes=node.axes, stores=stores, origins=node.origins, pinned=True)
