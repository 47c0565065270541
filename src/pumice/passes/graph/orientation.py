"""Transposes each product whose results lie column by column, since a kernel stores runs of a row."""

from pumice.ir.graph import UNSCALED, Graph, MatMul, Node
from pumice.ir.index import free
from pumice.ir.index_ranges import hint, step

_FEW_CHANNELS = 16


def orient_products(graph: Graph) -> Graph:
    return graph.with_nodes(map(_oriented, graph.nodes))


def _oriented(node: Node) -> Node:
    # Pairs and scales belong to columns, and a lone row has a kernel of its own.
    if not isinstance(node, MatMul) or node.paired or node.scale is not UNSCALED or node.axes[1].extent == 1:
        return node
    batch, m, n = node.axes
    if node.window and hint(n.extent) <= _FEW_CHANNELS:  # It has little to store, and much to gain from its window.
        return node
    (offset,) = node.stores[0].index
    by_columns = m in free(offset) and step(offset, m) == 1 and step(offset, n) != 1
    return node.replace(axes=(batch, n, m), a=node.b, b=node.a, window=None) if by_columns else node
