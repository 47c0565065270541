"""Operators that do more than give results: those that draw random numbers, and those that export keeps in order."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from pumice.frontend import private


def drop_effect_tokens(graph: fx.Graph) -> None:
    """Turns each `with_effects(token, op, *args)` back into `op(*args)`. A plan keeps order anyway."""
    wrapped = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    for node in reversed(wrapped):
        _, node.target, *arguments = node.args
        node.args = tuple(arguments)
        _, *results = node.meta["val"]
        node.meta["val"] = results[0] if len(results) == 1 else tuple(results)
        for user in list(node.users):
            if user.args[1] == 0 or len(results) == 1:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
            else:
                user.args = (node, user.args[1] - 1)


def draws(node: fx.Node) -> bool:
    """Dropout, attention and recurrent layers are tagged as random, whether or not they drop anything."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = private.schema(node.target).arguments
    given: Mapping[str, Any] = {
        **{x.name: x.default_value for x in parameters},
        **dict(zip((x.name for x in parameters), node.args, strict=False)),
        **node.kwargs,
    }
    switches = ("train", "training", "dropout", "dropout_p", *(("p",) if "dropout" in str(node.target) else ()))
    return not any(given.get(name) == 0 for name in switches)
