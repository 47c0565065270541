"""Whether an operator lowers. There is no list: each kind of call is lowered, alone, for every target."""

import contextlib
import functools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from pumice.compiler import decompositions, targets_of
from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.likeness import Unusual, kind_of, layout
from pumice.frontend.aten.shapes import extents
from pumice.frontend.capture import capture, functional
from pumice.integrations.executorch.dialect import program_of, quantizes
from pumice.lowering.core.builder import Builder
from pumice.lowering.method import lower
from pumice.options import Options

_ADVICE = (", so it cannot run on the GPU", ". Nor can the host")  # That is for a program of Pumice's own.


class Support:
    def __init__(self, options: Options) -> None:
        self._options, self._targets = options, targets_of(options)
        self._reasons: dict[Hashable, str | None] = {}

    @functools.cached_property
    def table(self) -> dict[Any, Any]:
        return decompositions(self._options)

    def refusal(self, node: fx.Node) -> str | None:
        """Why a call of an ATen graph does not lower, if it does not. Its arguments count as unknown until it runs."""
        try:
            kind: Hashable = node.target, _kinds((node.args, tuple(node.kwargs.items()))), tuple(_used(node))
        except Unusual:
            kind = node
        if kind not in self._reasons:
            self._reasons[kind] = self._try(node)
        return self._reasons[kind]

    def _try(self, node: fx.Node) -> str | None:
        sizes = extents([x.meta.get("val") for x in node.all_input_nodes])
        known = next((x.node.shape_env for x in sizes if isinstance(x, torch.SymInt)), None)
        try:
            with known.suppress_guards() if known else contextlib.nullcontext():  # They would narrow the real graph.
                program = program_of(node.graph.owning_module or torch.nn.Module(), _alone(node), {})
                is_composed = node.target in self.table or isinstance(node.target, private.HigherOrderOperator)
                method = capture(node.name, program, functional(program, self.table) if is_composed else program)
                for target in self._targets:
                    lower(method, {}, {}, Builder(target, self._options, {}))
        except LoweringError as error:
            return functools.reduce(lambda text, advice: text.partition(advice)[0], _ADVICE, str(error))
        return None


def _kinds(arguments: Any) -> Any:
    def kind(x: Any) -> Any:
        if isinstance(x, fx.Node) and x.op == "get_attr":
            raise Unusual("it has a body")
        x = x.meta.get("val") if isinstance(x, fx.Node) else x
        return layout(x) if isinstance(x, torch.Tensor) else kind_of(x)

    return map_aggregate(arguments, kind)


def _used(node: fx.Node) -> list[Any]:
    """Which of its several results are read."""
    return sorted({user.args[1] for user in node.users if user.target is operator.getitem})


def _alone(node: fx.Node) -> fx.Graph:
    graph, copies = fx.Graph(), {}
    for source in sorted(node.all_input_nodes, key=lambda x: x.op == "get_attr"):
        copies[source] = graph.node_copy(source) if source.op == "get_attr" else graph.placeholder(source.name)
        given: Any = source.meta.get("val")
        is_scale = quantizes(node) and getattr(given, "dtype", None) is torch.float64  # Pumice holds those in float32.
        copies[source].meta = {"val": given.float() if is_scale else given}
    call, example = graph.node_copy(node, copies.__getitem__), node.meta.get("val")
    results = [] if example is None else [call]
    if isinstance(example, tuple | list):
        results = [graph.call_function(operator.getitem, (call, number)) for number in _used(node)]
        for result, number in zip(results, _used(node), strict=True):
            result.meta["val"] = example[number]
    graph.output(tuple(results))
    return graph
