"""Which of the terms of an attention's scores are better worked out in its kernel than stored.

A bias is often as large as the scores, and made by broadcasting: a term for each row and one for each column of an
image, a slope times a distance, or a table and a mask. Its sources then stay in the cache, where it never could.
The same holds for such a tensor that loops read, as they do the messages along a graph's edges.
"""

from dataclasses import dataclass

from pumice.ir.graph import Graph, Loops, Tensor
from pumice.ir.index_ranges import at_typical_sizes, interval
from pumice.ir.length import length
from pumice.plan.target import Target

_LONGEST = 64  # Instructions: about as many as attention spends on a score anyway.
_MOST_LOADS = 4


@dataclass(frozen=True)
class Bias:
    """A tensor that can outgrow the cache, and is cheap to work out, with any broadcasts that it is made of."""

    length: int
    loads: int
    sources: frozenset[Tensor]
    broadcast: bool  # It is at least twice as large as its sources.
    large: bool  # It outgrows the cache at the typical sizes too.

    def belongs_in(self, scores: list[int], elements: int, *, has_dispatch: bool) -> bool:
        """`scores` has a count for each place that reads it, which is zero outside attention."""
        repeated = max(scores) > elements  # As a mask is, by every head.
        if self.broadcast:
            return any(scores) and (self.large or not repeated or not self.loads)
        return any(scores) and len(scores) == 1 and has_dispatch and not repeated


def possible_biases(graph: Graph, target: Target) -> dict[Tensor, Bias]:
    found: dict[Tensor, Bias] = {}
    cached = target.core.dispatch_work * target.cores
    for node in graph.nodes:
        if not isinstance(node, Loops) or not node.is_definition or node.pinned or node.has_loops:
            continue
        tensor = node.stores[0].tensor
        if interval(tensor.numel)[1] * tensor.dtype.itemsize <= cached:
            continue
        parts = [_as_read(load.tensor, found) for load in node.loads]
        steps, loads = length(node.stores[0].value) + sum(x.length for x in parts), sum(x.loads for x in parts)
        sources = frozenset[Tensor]().union(*(x.sources for x in parts))
        if steps <= _LONGEST and loads <= _MOST_LOADS:
            size = _bytes(tensor)
            found[tensor] = Bias(steps, loads, sources, 2 * sum(map(_bytes, sources)) <= size, size > cached)
    return found


def _as_read(tensor: Tensor, biases: dict[Tensor, Bias]) -> Bias:
    bias = biases.get(tensor)
    return bias if bias and bias.broadcast else Bias(0, 1, frozenset({tensor}), broadcast=False, large=False)


def _bytes(tensor: Tensor) -> int:
    return at_typical_sizes(tensor.numel) * tensor.dtype.itemsize
