"""Computes once what several nodes compute alike. Some repeats show only here, after views and copies have gone."""

from collections import defaultdict

from pumice.ir.forms import form_of
from pumice.ir.graph import Graph, Loops, Node, Role, Tensor, replace_tensors
from pumice.ir.handwritten import Handwritten


def share_definitions(graph: Graph) -> Graph:
    own_memory = {store.base for node in graph.nodes for store in node.stores} | {new for _, new in graph.updates}
    earlier: dict[object, list[Loops]] = defaultdict(list)
    steps: dict[object, Node] = {}
    same: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for original in graph.nodes:
        node = replace_tensors(original, same)
        if _is_a_whole_step(node) and own_memory.isdisjoint(node.writes):
            form = form_of(node)
            first = steps.setdefault((form.key, *(x for x in form.tensors if x not in node.writes)), node)
            if first is not node:
                same.update(zip(node.writes, first.writes, strict=True))
                continue
        elif isinstance(node, Loops) and node.is_definition:
            tensor = node.stores[0].tensor
            if tensor.role is Role.TEMPORARY and tensor not in own_memory:
                similar = earlier[node.reads, tensor.shape, tensor.dtype, node.pinned]
                if twin := next((other for other in similar[-8:] if _alike(node, other)), None):
                    same[tensor] = twin.stores[0].tensor
                    continue
                similar.append(node)
        nodes.append(node)
    return graph.with_nodes(nodes)


def _is_a_whole_step(node: Node) -> bool:
    """As of a sort, which each layer of a graph network would do again for the same edges."""
    temporary = all(type(x) is Tensor and x.role is Role.TEMPORARY for x in node.writes) and not node.overwrites
    if isinstance(node, Handwritten):
        return temporary and not node.code.author
    return isinstance(node, Loops) and node.pinned and node.has_loops and temporary


def _alike(a: Loops, b: Loops) -> bool:
    return a.at(b.axes) is b.stores[0].value
