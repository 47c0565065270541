"""Export threads a token through operators with side effects, to keep them in order. A plan keeps order anyway."""

import torch
from torch import fx


def drop_effect_tokens(graph: fx.Graph) -> None:
    """Turns each `with_effects(token, op, *args)` back into `op(*args)`."""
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
