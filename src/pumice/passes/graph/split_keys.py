"""Reshapes the attention of few queries, as in a step of decoding, so that it fills the device and reads a cache once.

Heads that have a lone query and share their keys become the rows of one attention. Long keys are shared among
workgroups: each part gives the mean of its values, with its highest score and the sum of its weights, and a plain loop
joins them. Parts take blocks of keys in turn, so that they have equal work however much of a cache is filled. Where the
count of keys is dynamic, the sizes of each call decide whether that is worth another dispatch.
"""

import functools
import operator
from collections.abc import Callable, Iterator

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple
from pumice.ir.graph import ALL_KEYS, NO_KEYS, PEAK, RESULT, WEIGHTS, Attention, Graph, Loops, Node, Store, Tensor
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import clamp, hint, interval, longest
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Scalar
from pumice.ir.shared_bindings import fits_bindings
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_BLOCK = 64
_ROWS = 128  # A workgroup with fewer queries than about this only waits for its keys.
_JOINING = 1 << 16  # Elements of keys and values that one workgroup gets through in the time of the joining dispatch.
_SHORTEST = 128  # A key and value of fewer elements take as long.
_USUAL_FILL = 8  # Where a mask ends a fixed count of keys, one in this many is planned for: a cache starts empty.
_MOST_PARTS = 16
_MOST_SHARERS = 32


def share_out_keys(graph: Graph, target: Target, has_template: Callable[[Node], bool]) -> Graph:
    def reshaped(node: Node) -> Iterator[Node]:
        if not isinstance(node, Attention):
            yield node
            return
        if node.axes[1].extent == 1:
            grouped = _grouped(node)
            grouped = grouped if grouped is not node and has_template(grouped) else node
            heads = grouped.axes[0].extent
            # A few heads are done sooner with a workgroup each, and then find each other's keys in the device's cache.
            whole, groups = node if isinstance(heads, int) and 4 * heads < target.cores else grouped, hint(heads)
        else:
            whole = grouped = node
            groups = longest(node.axes[0].extent) * -(-longest(node.axes[1].extent) // _ROWS)
        parts, long = min(target.cores // max(groups, 1), _MOST_PARTS), _is_long(node)
        split = _split(grouped, parts) if parts > 2 and long != 0 and not node.overwrites else ()
        if not split or not all(fits_bindings(x, target) for x in split):
            yield whole
            return
        yield from [whole.replace(when=1 - long)] if long != 1 else []
        yield from (x.replace(when=long) for x in split)

    return graph.with_nodes(x for node in graph.nodes for x in reshaped(node))


def _is_long(node: Attention) -> Index:
    """One for the sizes at which parts pay, and zero for the others."""
    keys, length = node.j.extent, interval(node.d.extent + node.axes[2].extent)[1]
    is_lone = node.axes[1].extent == 1
    most = max(_JOINING // max(length, _SHORTEST), 2 * _BLOCK) * (1 if is_lone else 2)  # More rows take longer to join.
    if isinstance(keys, int):
        return int(keys // (_USUAL_FILL if is_lone and node.visible is not ALL_KEYS else 1) >= 2 * most)
    return clamp(keys - most, 0, 1)


def _grouped(node: Attention) -> Attention:
    head, query, column = node.axes
    for count in range(_MOST_SHARERS, 1, -1):
        if known_multiple(head.extent, count):
            group, member = Var(head.extent // count, "b"), Var(count, "m")
            rewrite = Rewriter({head: group * count + member, query: 0})
            if member not in rewrite(node.key).free | rewrite(node.value).free:
                return node.rewritten(rewrite).replace(axes=(group, member, column))
    return node


def _split(node: Attention, parts: int) -> tuple[Attention, Loops]:
    head, query, column = node.axes
    stride = parts * _BLOCK
    both, own = Var(head.extent * parts, "b"), Var(ceil_div(node.j.extent, stride) * _BLOCK, "j")
    first = both % parts * _BLOCK
    key = own // _BLOCK * stride + first + own % _BLOCK
    exists = ops.less(key, node.j.extent)
    moved = node.rewritten(Rewriter({head: both // parts, node.j: key}))
    if node.visible is not ALL_KEYS:
        ends = (moved.visible + (stride - 1 - first)) / stride * _BLOCK
        moved = moved.replace(hidden=(moved.hidden + (stride - _BLOCK - first)) / stride * _BLOCK, visible=ends)

    name, rows = node.writes[0].name, both.extent * query.extent
    means = Tensor(f"{name}_means", (rows * column.extent,), DType.F32)
    peaks, sums = (Tensor(f"{name}_{kind}", (rows,), DType.F32) for kind in ("peaks", "sums"))
    row, once = both * query.extent + query, ops.less(column, 1)
    partial = moved.replace(
        axes=(both, query, column),
        j=own,
        value=ops.where(exists, moved.value, 0.0),
        score=ops.where(exists, moved.score, -float("inf")),
        clear=NO_KEYS,
        safe=True,
        stores=(
            Store(means, (row * column.extent + column,), RESULT),
            Store(peaks, (row,), PEAK, once),
            Store(sums, (row,), WEIGHTS, once),
        ),
    )

    places = [(head * parts + part) * query.extent + query for part in range(parts)]
    highest = functools.reduce(ops.maximum, list[Scalar](peaks[at,] for at in places))
    weights = [sums[at,] * ops.apply("fast_exp", peaks[at,] - highest) for at in places]
    total = functools.reduce(operator.add, weights)
    scale = ops.where(ops.eq(total, 0.0), 0.0, 1 / total) if node.safe else 1 / total
    terms = (x * means[at * column.extent + column,] for x, at in zip(weights, places, strict=True))
    joined = Rewriter({RESULT: functools.reduce(operator.add, terms) * scale, PEAK: highest, WEIGHTS: total})
    return partial, Loops(axes=node.axes, stores=tuple(x.rewritten(joined) for x in node.stores), origins=node.origins)
