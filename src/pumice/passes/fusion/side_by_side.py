"""Makes one dispatch of small pointwise nodes that are independent and have equally many positions."""

from pumice.ir.algebra import unflatten
from pumice.ir.bindings import fits_bindings
from pumice.ir.graph import Graph, Loops, Node
from pumice.ir.index import Index, product
from pumice.ir.ranges import longest
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Fold, Reduce, walk
from pumice.passes.ordering import waves
from pumice.plan.target import Target

_MOST_STEPS = 300


def merge_side_by_side(graph: Graph, target: Target) -> Graph:
    nodes: list[Node] = []
    for wave in waves(graph):
        open_: dict[Index, int] = {}  # Where the latest node of each size is.
        for node in wave:
            size = product(axis.extent for axis in node.axes)
            # A larger node fills the device alone, and is better off with a schedule of its own.
            if _is_pointwise(node) and longest(size) <= target.busy_threads:
                if size in open_ and (both := _together(nodes[open_[size]], node, target)):
                    nodes[open_[size]] = both
                    continue
                open_[size] = len(nodes)
            nodes.append(node)
    return graph.with_nodes(nodes) if len(nodes) < len(graph.nodes) else graph


def _is_pointwise(node: Node) -> bool:
    return isinstance(node, Loops) and not any(isinstance(x, Reduce | Fold) for x in walk(*node.expressions))


def _together(first: Node, second: Node, target: Target) -> Node | None:
    axes = unflatten(first.position, [axis.extent for axis in second.axes])
    moved = second.rewritten(Rewriter(dict(zip(second.axes, axes, strict=True))))
    both = first.replace(
        stores=first.stores + moved.stores, origins=tuple(dict.fromkeys(first.origins + moved.origins))
    )
    short = sum(1 for _ in walk(*both.expressions)) <= _MOST_STEPS
    return both if short and fits_bindings(both, target) else None
