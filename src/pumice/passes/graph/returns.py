"""Has a branch write the results that are only handed on to the host, which then need no segment after it."""

from collections.abc import Mapping

from pumice.ir.control import Branch, segments_in
from pumice.ir.graph import Graph, Loops, Node, Role, Tensor, replace_tensors


def return_from_branches(graph: Graph) -> Graph:
    nodes: dict[Node, Node] = {node: node for node in graph.nodes}
    for branch in (node for node in graph.nodes if isinstance(node, Branch)):
        written = [x for body in segments_in([branch]) for x in body.writer if x.held and x.role is Role.OUTPUT]
        instead: dict[Tensor, Tensor] = {}
        for result in branch.outputs:
            own = [x for x in written if x.held is result.held]
            if (copy := _only_copy(result, graph)) and own and all(x.shape == result.shape for x in own):
                instead |= dict.fromkeys([result, *own], copy.writes[0])
                del nodes[copy]
        nodes[branch] = _writing(branch, instead)
    return graph.with_nodes(nodes.values())


def _only_copy(result: Tensor, graph: Graph) -> Node | None:
    match graph.readers.get(result):
        case [Loops(stores=[store]) as copy] if copy.is_definition and store.tensor.shape == result.shape:
            form = store.tensor.host
            return copy if form and not form.number and store.value is result[copy.axes] else None
    return None


def _writing(branch: Branch, instead: Mapping[Tensor, Tensor]) -> Node:
    changed = branch.with_segments(lambda body: [body.with_nodes(replace_tensors(x, instead) for x in body.nodes)])
    return changed.replace(outputs=tuple(instead.get(x, x) for x in branch.outputs))
