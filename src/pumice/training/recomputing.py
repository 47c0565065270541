"""Trades time for memory: the backward pass keeps a few activations, and works out the rest again from those.

The forward pass is cut into stretches where little is live. Each but the last is repeated just before it is needed.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.writes import hint
from pumice.frontend.capture import Captured
from pumice.frontend.constants.folding import DRAW
from pumice.lowering.core.builder import current, write
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Value, stored


@torch.library.custom_op("pumice::again", mutates_args=())
def _again(x: Tensor, stretch: int) -> Tensor:
    """A copy, so that what is computed from it is not taken for a repeat, and shared with the forward pass."""
    return x.clone()


@lowers("pumice.again.default", linear=True)
def _lowered(x: Value, _stretch: int) -> Value:
    """Fusion takes the copy out again, once repeats have been looked for."""
    write(copy := current().temporary(x.shape, x.dtype), x)
    return stored(copy)


def recomputing(method: Captured) -> Captured:
    graph, same = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(method.module.graph, same))
    for old in method.inputs:
        private.rename(same[old], old.name)
    _repeat(graph, {same[x] for x in method.inputs})
    return replace(
        method,
        module=fx.GraphModule(method.module, graph),
        inputs=tuple(same[x] for x in method.inputs),
        stored={same[x]: held for x, held in method.stored.items()},
        mutated_inputs=tuple(same[x] for x in method.mutated_inputs),
        mutated_buffers=tuple(same[x] for x in method.mutated_buffers),
    )


def _is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get("backward"))


def _repeat(graph: fx.Graph, inputs: set[fx.Node]) -> None:
    activations = dict.fromkeys(_activations(graph, inputs))
    stretches = _stretches(list(activations))
    last = max(stretches.values(), default=0)
    repeated = {x: number for x, number in stretches.items() if number < last and _can_repeat(x)}
    twins: dict[tuple[fx.Node, int], fx.Node] = {}

    def sources(node: fx.Node, stretch: int) -> list[fx.Node]:
        """What has no twin yet, in the order of running."""
        found, waiting = {node}, [node]
        while waiting:
            for x in waiting.pop().all_input_nodes:
                if repeated.get(x) == stretch and (x, stretch) not in twins and x not in found:
                    found.add(x)
                    waiting.append(x)
        return sorted(found)

    def twin(node: fx.Node, stretch: int) -> fx.Node:
        if (node, stretch) not in twins:
            if (node not in activations and node not in inputs) or not isinstance(node.meta.get("val"), Tensor):
                return node
            twins[node, stretch] = copy = graph.call_function(torch.ops.pumice.again.default, (node, stretch))
            copy.meta["val"] = node.meta["val"]
        return twins[node, stretch]

    for user in [x for x in graph.nodes if _is_backward(x)]:
        for node in (x for x in user.all_input_nodes if x in repeated):
            stretch = repeated[node]
            with graph.inserting_before(user):
                for old in sources(node, stretch) if (node, stretch) not in twins else ():
                    arguments = {x: twin(x, stretch) for x in old.all_input_nodes}
                    twins[old, stretch] = graph.node_copy(old, arguments.__getitem__)
            user.replace_input_with(node, twins[node, stretch])
    graph.eliminate_dead_code()


def _activations(graph: fx.Graph, inputs: set[fx.Node]) -> Iterator[fx.Node]:
    """What the forward pass makes from the batch."""
    known = set(inputs)
    for node in graph.nodes:
        if _is_backward(node):
            return
        if node.op == "call_function" and _bytes(node) and not known.isdisjoint(node.all_input_nodes):
            known.add(node)
            yield node


def _can_repeat(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _can_repeat(node.all_input_nodes[0])
    return (
        isinstance(node.target, private.OpOverload) and DRAW not in node.meta and "unbacked_bindings" not in node.meta
    )


def _bytes(node: fx.Node) -> int:
    tensors = (x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor))
    return sum(math.prod(map(hint, x.shape)) * x.dtype.itemsize for x in tensors)


def _stretches(nodes: Sequence[fx.Node]) -> Mapping[fx.Node, int]:
    """Of all even divisions, the one that holds least: what crosses the cuts, and two stretches at a time."""
    places = {node: place for place, node in enumerate(nodes)}
    owners: dict[fx.Node, fx.Node] = {}  # A view, or one of several results, is not memory of its own.
    saved, ends = np.zeros(len(nodes)), dict[fx.Node, int]()
    for place, node in enumerate(nodes):
        is_part = node.target is operator.getitem or getattr(node.target, "is_view", False)
        owner = owners[node] = owners.get(node.all_input_nodes[0], node) if is_part else node
        ends[owner] = max(ends.get(owner, place), place, *(places.get(x, place) for x in node.users))
        if any(map(_is_backward, node.users)):
            saved[places[owner]] = _bytes(owner)
    live = np.zeros(len(nodes))  # After each node.
    for owner, end in ends.items():
        live[places[owner] : end] += _bytes(owner)
    totals = saved.cumsum()

    def held(cuts: NDArray[np.int64]) -> float:
        return float(live[cuts].sum() + 2 * np.diff(totals[cuts], prepend=0, append=totals[-1:]).max())

    counts = range(1, 2 * math.isqrt(np.count_nonzero(saved)) + 2)
    best = min((_cuts(totals, live, count) for count in counts), key=held) if nodes else np.zeros(0)
    return {node: int(np.searchsorted(best, places[owners[node]])) for node in nodes}


def _cuts(totals: NDArray[np.float64], live: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """Each is where least is live, within a third of a stretch of its even place."""
    length, found = totals[-1] / count, set()
    for middle in np.arange(1, count) * length:
        low, high = np.searchsorted(totals, (middle - length / 3, middle + length / 3))
        found.add(low + int(live[low : high + 1].argmin()))
    return np.array(sorted(found), np.int64)
