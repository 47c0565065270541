"""Drops what nothing needs."""

from pumice.ir.graph import Check, Graph, HostNode, Node, Role
from pumice.ir.handwritten import Handwritten
from pumice.ir.index import CommonAxes
from pumice.ir.rewrite import substitute


def prune(graph: Graph) -> Graph:
    """Keeps the stores that reach an output, state, a check or the host, and the first of checks that are alike."""
    needed = {new for _, new in graph.updates}
    kept: list[Node] = []
    for node in reversed(_without_repeated_checks(graph)):
        if not isinstance(node, Check | HostNode):
            stores = tuple(x for x in node.stores if x.tensor in needed or x.tensor.role is not Role.TEMPORARY)
            if not stores:
                continue
            if len(stores) < len(node.stores) and not isinstance(node, Handwritten):
                node = node.replace(stores=stores)
        needed.update(node.reads)
        kept.append(node)
    return graph.with_nodes(reversed(kept))


def _without_repeated_checks(graph: Graph) -> list[Node]:
    common, seen, nodes = CommonAxes(), set(), []
    for node in graph.nodes:
        if isinstance(node, Check):
            if (question := substitute(node.failed, common.renaming(node.axes))) in seen:
                continue
            seen.add(question)
        nodes.append(node)
    return nodes
