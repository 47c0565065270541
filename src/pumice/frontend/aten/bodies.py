"""The graphs inside branches and loops."""

import re
from collections.abc import Iterator
from typing import Any

from torch import fx

from pumice.frontend import private

_FORMS = ("cond", "while_loop", "scan", "map_impl")


def bodies_in(module: fx.GraphModule) -> Iterator[tuple[fx.GraphModule, dict[fx.Node, Any]]]:
    """Each with the inputs that are the same whenever it runs, and what they are outside. Not those further inside."""
    attributes = module.graph.find_nodes(op="get_attr")
    for attribute in attributes:
        # Operators that share a body may each give it something else.
        if len(attribute.users) == 1 and sum(x.target == attribute.target for x in attributes) == 1:
            (node,) = attribute.users
            if (shared := _shared(node)) and isinstance(body := getattr(module, attribute.target), fx.GraphModule):
                inputs = body.graph.find_nodes(op="placeholder")
                yield body, dict(zip(inputs[::-1], shared[::-1], strict=False))


def _shared(node: fx.Node) -> list[Any]:
    """The last arguments of its bodies, with None for each that they change."""
    if _is_form(node.target):
        return list(node.args[-1])  # type: ignore[arg-type]
    if not isinstance(node.target, private.HigherOrderOperator) or not node.args or not _is_form(node.args[0]):
        return []
    found = (re.fullmatch(r"_?(?:operand|additional_input)(\d+)(_base_index)?", key) for key in node.kwargs)
    places = {int(match[1]): None if match[2] else node.kwargs[match[0]] for match in found if match}
    return [places[number] for number in sorted(places)]


def _is_form(target: Any) -> bool:
    return isinstance(target, private.HigherOrderOperator) and target.name() in _FORMS
