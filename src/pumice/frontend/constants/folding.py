"""Simplifies the ATen graph: what depends only on constants becomes a recipe, and repeated work is done once."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.origins import origin_of
from pumice.frontend.constants.translation import reads_storage, recipe_for

DRAW = "draw"
"""In a random node's `meta`: a number that it has in common only with nodes that must draw the same values."""

_ALWAYS_AFFORDABLE = 1 << 22  # A folded result may take this many bytes, however small its sources.
_MOST_GROWTH = 16  # Or this many times its sources.
_CHEAP = {"arange", "full", "full_like", "scalar_tensor", "_to_copy", "clone", "iota", "linspace", "empty"}


def is_pure(node: fx.Node) -> bool:
    target: Any = node.target
    if isinstance(target, private.OpOverload):
        # Attention is tagged as random for the sake of its dropout, which an inference graph does not have.
        seeded = torch.Tag.nondeterministic_seeded in target.tags and "attention" not in target.name()
        return not seeded and bool(private.schema(target).returns) and target.namespace in ("aten", "prims", "pumice")
    return node.op == "call_function" and not isinstance(target, private.HigherOrderOperator)


def share_repeats(graph: fx.Graph) -> None:
    """Makes one node of each set of pure nodes that have the same operator and arguments."""
    seen: dict[tuple[object, str, object], fx.Node] = {}
    for node in list(graph.nodes):
        if is_pure(node) or DRAW in node.meta:
            first = seen.setdefault((node.target, repr((node.args, node.kwargs)), node.meta.get(DRAW)), node)
            if first is not node and "unbacked_bindings" not in node.meta:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def fold_constants(
    graph: fx.Graph, given: Mapping[fx.Node, Any], keep: Callable[[fx.Node], bool]
) -> dict[fx.Node, Any]:
    """The recipe of every node that is better stored than computed.

    Arithmetic on positions, such as a causal mask, stays in the graph: it costs no memory there, and ranges can
    decide it.
    """
    known: dict[fx.Node, Any] = dict(given)
    arithmetic: set[fx.Node] = set()
    positional: set[fx.Node] = set()  # That, and whatever is folded from it alone.
    folded = set(given)

    def value(node: fx.Node) -> Any:
        if node not in known:
            arguments: Any = fx.map_arg((node.args, node.kwargs), value)
            args, kwargs = arguments
            kwargs = {k: "cpu" if k == "device" else v for k, v in kwargs.items()}
            if node.target is operator.getitem:
                known[node] = args[0][args[1]]
            else:
                known[node] = recipe_for(node.target, args, kwargs, node.meta["val"], origin_of(node).source)
        return known[node]

    for node in graph.nodes:
        sources = node.all_input_nodes
        if not _can_fold(node) or keep(node) or not all(x in folded or x in arithmetic for x in sources):
            continue
        results = pytree.tree_leaves(node.meta.get("val"))
        if not all(map(_is_plain, results)) or any(isinstance(known.get(x), torch.Tensor) for x in sources):
            continue
        if all(x in positional for x in sources):
            positional.add(node)
        if all(x in arithmetic for x in sources) and _is_cheap(node):
            arithmetic.add(node)
        elif _bytes(results) <= max(_ALWAYS_AFFORDABLE, sum(_affords(x, x in positional) for x in sources)):
            value(node)
            folded.add(node)
    return {node: recipe for node, recipe in known.items() if node in folded}


def _affords(source: fx.Node, positional: bool) -> int:
    """Bytes of a result. A large grid of distances is no weight, and is not to become a bias for every head."""
    size = _bytes(source.meta.get("val"))
    return max(_MOST_GROWTH * min(size, _ALWAYS_AFFORDABLE), 2 * size) if positional else _MOST_GROWTH * size


def _can_fold(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, private.OpOverload)
    return is_pure(node) and (not reads_storage(node.target) if is_operator else node.target is operator.getitem)


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and all(type(n) is int for n in x.shape)


def _is_cheap(node: fx.Node) -> bool:
    target: Any = node.target
    if not isinstance(target, private.OpOverload):
        return False
    if target.is_view or target.overloadpacket.__name__ in _CHEAP:
        return True
    # Floating-point functions of positions, such as a table of sines, are better looked up.
    exact = not node.meta["val"].is_floating_point() if torch.Tag.pointwise in target.tags else False
    return exact or target.overloadpacket.__name__ == "where"


def _bytes(tensors: Any) -> int:
    found = (x for x in pytree.tree_leaves(tensors) if isinstance(x, torch.Tensor))
    return sum(int(x.untyped_storage().nbytes()) for x in found)
