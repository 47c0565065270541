"""Sorts a segment's nodes into waves. Those of one wave are independent, and share a single barrier."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from pumice.ir.graph import Graph, Node, Role, Tensor
from pumice.ir.index import counts
from pumice.ir.index_ranges import typical

_SLACK = 2  # Waves. Short branches still line up with their neighbours.


def waves(graph: Graph) -> list[list[Node]]:
    """There are as few waves as the longest chain allows. Within that, results are made just before they are used.

    But a node that is smaller than what it reads, as a weight's gradient is, stays near its place in the graph. Put
    off, it would keep all that alive.
    """
    needs = _dependencies(graph)
    wave: dict[Node, int] = {}
    for node in graph.nodes:
        wave[node] = max((wave[need] + 1 for need in needs[node]), default=0)
    reached = dict(zip(graph.nodes, itertools.accumulate(wave.values(), max), strict=True))
    deadline: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        wave[node] = deadline.get(node, wave[node])
        if wave[node] > reached[node] + _SLACK and _bytes(node.writes) < _bytes(node.reads):
            wave[node] = reached[node] + _SLACK
        for need in needs[node]:
            deadline[need] = min(deadline.get(need, wave[node]), wave[node] - 1)
    grouped: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        grouped[wave[node]].append(node)
    return [grouped[number] for number in sorted(grouped)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(typical(x.numel) * x.dtype.itemsize for x in tensors if x.role is Role.TEMPORARY)


def _dependencies(graph: Graph) -> dict[Node, list[Node]]:
    needs: dict[Node, list[Node]] = {}
    writers: dict[Tensor, list[Node]] = defaultdict(list)
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        earlier = (writer for x in node.reads + node.writes + node.overwrites for writer in writers[x])
        # Of two alternatives, the host records only one, if it knows which.
        needs[node] = [x for x in earlier if x.when + node.when != 1 or counts(node.when)]
        needs[node] += [reader for x in node.overwrites for reader in readers.pop(x, ())]
        for tensor in node.reads:
            readers[tensor].append(node)
        for tensor in node.writes + node.overwrites:
            writers[tensor] = [node] if node.when == 1 else [*writers[tensor], node]
    return needs
