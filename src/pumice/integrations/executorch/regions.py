"""Groups the operators that are claimed into as few blobs as the others allow."""

import operator
from collections.abc import Collection, Iterable, Set

import torch
from torch import fx

from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.integrations.executorch.dialect import quantizes


def regions(graph: fx.Graph, claimed: Set[fx.Node], arguments: Collection[fx.Node]) -> list[list[fx.Node]]:
    """Each may run once those before it have, with the unclaimed operators that it needs. A few nodes are in none."""
    varying = set(arguments)
    for node in graph.nodes:
        if not _is_number(node) and not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    while True:
        places = _places(graph, with_parts(graph.nodes, claimed), varying)
        if not (stranded := {node for node in places if _is_stranded(node, places)}):
            break
        claimed = claimed - {_whole(node) for node in stranded}
    found: dict[int, list[fx.Node]] = {}
    for node, place in places.items():
        found.setdefault(place, []).append(node)
    return [found[place] for place in sorted(found) if any(map(gives_tensors, found[place]))]


def with_parts(nodes: Iterable[fx.Node], calls: Set[fx.Node]) -> set[fx.Node]:
    """With the nodes that pick their results, and those that name their bodies."""
    return {node for node in nodes if _whole(node) in calls}


def _whole(node: fx.Node) -> fx.Node:
    if node.target is operator.getitem:
        return _whole(node.all_input_nodes[0])
    return next(iter(node.users), node) if node.op == "get_attr" else node


def _places(graph: fx.Graph, claimed: Set[fx.Node], varying: Set[fx.Node]) -> dict[fx.Node, int]:
    """Work on the arguments comes as early as it can. The rest, as on weights and sizes, joins its first reader."""
    earliest: dict[fx.Node, int] = {}  # For a node that is not claimed: the first region that comes after it.
    for node in graph.nodes:
        leaves = node not in claimed
        earliest[node] = max((earliest[x] + (leaves and x in claimed) for x in node.all_input_nodes), default=0)
    places = {node: earliest[node] for node in graph.nodes if node in claimed}

    def latest(users: Iterable[fx.Node]) -> Iterable[int]:
        return (places[x] if x in claimed else earliest[x] - 1 for x in users if x.op != "output")

    for node in reversed(places):
        if node not in varying:
            places[node] = min(latest(node.users), default=places[node])
    return {node: places[_whole(node)] for node in places}


def _is_stranded(node: fx.Node, places: dict[fx.Node, int]) -> bool:
    """A blob takes tensors and integers, and gives only tensors. ExecuTorch can work out any size itself."""
    is_scale = node.target is operator.getitem and quantizes(_whole(node))  # In a blob it has another dtype.
    if (is_scale or _is_number(node)) and any(places.get(user) != places[node] for user in node.users):
        return True
    outside = (x.meta.get("val") for x in node.all_input_nodes if places.get(x) != places[node])
    return any(isinstance(x, float | bool | torch.SymFloat | torch.SymBool) for x in outside)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (int, float, *SYMBOLIC))


def gives_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
