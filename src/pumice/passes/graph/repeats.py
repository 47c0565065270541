"""Computes once what several nodes compute alike. Some repeats show only here, after views and copies have gone."""

from collections import defaultdict

from pumice.ir.graph import Graph, Loops, Node, Role, Tensor, replace_tensors


def share_definitions(graph: Graph) -> Graph:
    own_memory = {store.base for node in graph.nodes for store in node.stores} | {new for _, new in graph.updates}
    earlier: dict[object, list[Loops]] = defaultdict(list)
    same: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for original in graph.nodes:
        node = replace_tensors(original, same)
        if isinstance(node, Loops) and node.is_definition:
            tensor = node.stores[0].tensor
            if tensor.role is Role.TEMPORARY and tensor not in own_memory:
                similar = earlier[node.reads, tensor.shape, tensor.dtype, node.pinned]
                if twin := next((other for other in similar[-8:] if _alike(node, other)), None):
                    same[tensor] = twin.stores[0].tensor
                    continue
                similar.append(node)
        nodes.append(node)
    return graph.with_nodes(nodes)


def _alike(a: Loops, b: Loops) -> bool:
    return a.at(b.axes) is b.stores[0].value
