"""Makes one dispatch of small pointwise nodes that are independent and have equally many positions."""

from pumice.ir.algebra import unflatten
from pumice.ir.graph import Graph, Loops, joint_origins
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint
from pumice.ir.rewrite import Rewriter
from pumice.passes.fusion.legality import Fuser
from pumice.passes.graph.ordering import waves
from pumice.plan.target import Target

_MOST_STEPS = 300  # Longer ones are better run at the same time than one after the other.


def merge_side_by_side(graph: Graph, target: Target) -> Graph:
    ordered = waves(graph)
    fuser = Fuser(graph.with_nodes(node for wave in ordered for node in wave), target)
    for wave in ordered:
        latest: dict[tuple[Index, Index], Loops] = {}  # Of each size, among those that run for the same sizes.
        for node in wave:
            # A larger node fills the device alone, and is better off with a schedule of its own.
            if isinstance(node, Loops) and not node.has_loops and hint(node.size) <= target.busy_threads:
                first = latest.get(key := (node.size, node.when))
                both = first and _together(first, node)
                latest[key] = both if first and both and fuser.fuse(both, first, [node]) else node
    return fuser.graph


def _together(first: Loops, second: Loops) -> Loops | None:
    axes = unflatten(first.position, [axis.extent for axis in second.axes])
    moved = second.rewritten(Rewriter(dict(zip(second.axes, axes, strict=True))))
    both = first.replace(stores=first.stores + moved.stores, origins=joint_origins(first, second))
    return both if len(both.steps) <= _MOST_STEPS else None
