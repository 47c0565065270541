"""Computes only the part of a tensor that is read.

A classifier reads the first token of its last layer, and a language model the last. Going from the outputs back, each
node is cut down to the evenly spaced positions that its readers load, and so reads less in its turn.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from pumice.ir.graph import Attention, Check, Graph, Loops, MatMul, Node, Role, Tensor
from pumice.ir.index import Index, Var, counts, product, terms
from pumice.ir.index_ranges import at_typical_sizes, extremes, known_le
from pumice.ir.ops import TRUE
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load

_LEAST_SAVING = 2  # A smaller one is not worth a kernel of its own, or the alignment that it may lose.


@dataclass(frozen=True)
class _Span:
    """Positions along one axis."""

    first: Index
    stride: Index
    count: Index

    def position(self, number: Index) -> Index:
        return self.first + number * self.stride if self.count != 1 else self.first

    def number(self, position: Index) -> Index:
        return (position - self.first) // self.stride


def crop_to_what_is_read(graph: Graph) -> Graph:
    whole = {new for _, new in graph.updates}
    read: dict[Tensor, list[Load]] = defaultdict(list)
    crops: dict[Tensor, tuple[Tensor, dict[int, _Span]]] = {}
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if _can_crop(node) and (tensor := node.writes[0]) not in whole and (spans := _spans(node, read[tensor])):
            node = _cropped(node, spans)
            crops[tensor] = node.writes[0], spans
        whole.update(node.overwrites if isinstance(node, Loops | MatMul | Attention | Check) else node.reads)
        for load in node.loads:
            read[load.tensor].append(load)
        nodes.append(node)

    def moved(load: Load) -> Load:
        if load.tensor not in crops:
            return load
        tensor, spans = crops[load.tensor]
        return tensor[[spans[dim].number(i) if dim in spans else i for dim, i in enumerate(load.index)]]

    return graph.with_nodes(
        node if crops.keys().isdisjoint(node.reads) else node.rewritten(Rewriter(on_load=moved))
        for node in reversed(nodes)
    )


def _can_crop(node: Node) -> bool:
    if not isinstance(node, Loops | MatMul | Attention) or len(node.stores) != 1:
        return False
    (store,) = node.stores
    tensor = store.tensor
    own = type(tensor) is Tensor and tensor.role is Role.TEMPORARY and not store.base and store.guard is TRUE
    return own and store.index == node.axes and tensor.shape == tuple(x.extent for x in node.axes)


def _spans(node: Node, loads: Collection[Load]) -> dict[int, _Span]:
    """Of the axes that are worth cropping. A convolution's rows have a shape, which must stay."""
    kept = node.axes[1] if isinstance(node, MatMul) and node.window else None
    found = {
        dim: _span({load.index[dim] for load in loads}, axis.extent)
        for dim, axis in enumerate(node.axes)
        if loads and axis is not kept and axis.extent != 1
    }
    spans = {dim: span for dim, span in found.items() if span and not counts(span.first + span.stride + span.count)}
    return {} if spans and node.counts else spans


def _span(indices: Collection[Index], extent: Index) -> _Span | None:
    if any(isinstance(index, Var) and index.extent == extent for index in indices):
        return None
    lows, highs = (set(side) for side in zip(*map(extremes, indices), strict=True))
    if all(isinstance(x, int) for x in lows | highs):
        lows, highs = {min(lows, key=at_typical_sizes)}, {max(highs, key=at_typical_sizes)}
    (first, *others), (last, *more) = lows, highs
    if others or more or not (known_le(0, first) and known_le(last, extent - 1)):
        return None
    stride = _stride([index - first for index in indices])
    count = (last - first) // stride + 1
    pays = known_le(0, count) and _LEAST_SAVING * at_typical_sizes(count) <= at_typical_sizes(extent)
    return _Span(first, stride, count) if pays else None


def _stride(offsets: Collection[Index]) -> Index:
    """A positive size that divides them all."""
    summands = [term for offset in offsets for term in terms(offset)]
    sizes = {product(atom for atom in atoms if atom.is_size) for atoms, _ in summands}
    factor = sizes.pop() if len(sizes) == 1 else 1
    return max(math.gcd(*(coefficient for _, coefficient in summands)), 1) * (factor if known_le(1, factor) else 1)


def _cropped(node: Node, spans: dict[int, _Span]) -> Node:
    axes = tuple(Var(spans[dim].count, axis.name) if dim in spans else axis for dim, axis in enumerate(node.axes))
    node = node.rewritten(Rewriter({node.axes[dim]: span.position(axes[dim]) for dim, span in spans.items()}))
    (store,) = node.stores
    tensor = dataclasses.replace(store.tensor, shape=tuple(axis.extent for axis in axes))
    return node.replace(axes=axes, stores=(dataclasses.replace(store, tensor=tensor, index=axes),))
