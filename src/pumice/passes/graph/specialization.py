"""Decides whether a method is compiled a second time, for one value of a dynamic size.

A model that keeps state is given a long input once and then one position at a time. With that length known to be
one, its products become reductions and fuse quite differently. Both variants are in the plan, with the same
weights and state, and a guard on each dispatch picks one when a call is recorded.
"""

from collections import Counter

from pumice.ir.graph import Graph, HostNode, MatMul
from pumice.ir.index import Symbol


def step_length(graph: Graph) -> Symbol | None:
    """The size that counts the rows of most of a stateful method's products, if it can be one."""
    if not graph.updates or any(isinstance(node, HostNode) or node.counts for node in graph.nodes):
        return None
    rows = Counter(node.axes[1].extent for node in graph.nodes if isinstance(node, MatMul))
    return next((x for x, _ in rows.most_common(1) if isinstance(x, Symbol) and x.low <= 1 < x.high), None)
