"""The graphs inside branches and loops."""

import operator
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import fx

from pumice.frontend import private

_FORMS = ("cond", "while_loop", "scan", "map_impl")
_LOSES_WRITES = torch.__version__.startswith("2.13.")


def bodies_of(node: fx.Node) -> Iterator[tuple[fx.GraphModule, dict[fx.Node, Any]]]:
    """Each with the inputs that are the same whenever it runs, and what they are outside."""
    for attribute in (x for x in node.all_input_nodes if x.op == "get_attr"):
        body = operator.attrgetter(str(attribute.target))(node.graph.owning_module)
        if isinstance(body, fx.GraphModule):
            yield body, dict(zip(body.graph.find_nodes(op="placeholder")[::-1], _shared(node)[::-1], strict=False))


def bodies_in(module: fx.GraphModule) -> list[tuple[fx.GraphModule, dict[fx.Node, Any]]]:
    """Of its own operators, and not those that several share, each of which may give them something else."""
    nodes = (x for x in module.graph.nodes if isinstance(x.target, private.HigherOrderOperator))
    found = [each for node in nodes for each in bodies_of(node)]
    uses = Counter(body for body, _ in found)
    return [(body, shared) for body, shared in found if uses[body] == 1]


@contextmanager
def bodies_may_write() -> Iterator[None]:
    """While a graph is made functional. A body that changes an input then ends by copying to it.

    Export traces that, but refuses its own result. And PyTorch 2.13 cannot follow a write in a body within a body.
    """
    is_functional, call = private.verifier.is_functional, private.FunctionalBody.__call__

    def allowed(op: Any) -> bool:
        return op is torch.ops.aten.copy_.default or bool(is_functional(op))

    def functional(body: Any, *inputs: Any, **named: Any) -> Any:
        if named or any(isinstance(x, list) for x in inputs):
            return call(body, *inputs, **named)
        trace = private.dispatch_functionalize(
            lambda *xs: (body.orig_callable(*xs), xs), private.FunctionalTensorMode()
        )
        results, finals = trace(*inputs)
        for given, final in zip(inputs, finals, strict=True):
            if isinstance(given, torch.Tensor) and final is not given:
                given.copy_(final)
        return tuple(results) if isinstance(results, list) else results

    with (
        mock.patch.object(private.verifier, "is_functional", allowed),
        mock.patch.object(private.FunctionalBody, "__call__", functional) if _LOSES_WRITES else nullcontext(),
    ):
        yield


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
