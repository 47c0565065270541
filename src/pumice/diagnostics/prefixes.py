"""An exported program cut off after any of its operators.

Returning every intermediate at once would undo fusion and half storage, and with them the fault that is sought. A
prefix returns only what is live at its end, so all before that compiles as it does in the whole.
"""

import copy
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.capture import functional

_SORTS = {aten.sort.default: aten.sort.stable, aten.argsort.default: aten.argsort.stable}


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def producer(node: fx.Node) -> fx.Node:
    """The operator behind a value, which may be one of several that it returns."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


class _Reference(fx.Interpreter):
    """PyTorch, held to Pumice's order where it may give any, so that a harmless tie is not taken for the fault."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in _SORTS:
            return _SORTS[target](args[0], **dict(zip(("dim", "descending"), args[1:], strict=False)), stable=True)
        if target is aten.topk.default:
            return target(*args[:4], sorted=True)
        return super().call_function(target, args, kwargs)


def _like(traced: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With the strides that the graph's views were traced for."""
    if traced.layout is torch.strided and (values.stride(), values.device) != (traced.stride(), traced.device):
        values = torch.empty_like(traced).copy_(values)
    return torch.nn.Parameter(values, requires_grad=False) if isinstance(traced, torch.nn.Parameter) else values


class Prefixes:
    def __init__(self, exported: ExportedProgram, state: Mapping[str, torch.Tensor]) -> None:
        """`state` replaces tensors, by name."""
        self.whole = functional(exported, {})  # Without mutation, a value is the same wherever it is read.
        held = {**self.whole.state_dict, **self.whole.constants}
        private.replace_tensors(self.whole, {name: _like(held[name], x) for name, x in state.items() if name in held})
        self._position = {node: at for at, node in enumerate(self.whole.graph.nodes)}
        self.steps = [node for node in self._position if node.op == "call_function" and _is_tensor(node)]
        outputs = zip(self.whole.graph_signature.output_specs, self.whole.graph.output_node().args[0], strict=True)
        self.results = [
            node for spec, node in outputs if spec.kind is OutputKind.USER_OUTPUT and isinstance(node, fx.Node)
        ]

    def values(self, leaves: Sequence[Any]) -> dict[fx.Node, Any]:
        """What PyTorch computes at each node, from the arguments' tensors and varying numbers."""
        given, held = iter(leaves), {**self.whole.state_dict, **self.whole.constants}

        def value(spec: InputSpec) -> Any:
            if isinstance(spec.arg, ConstantArgument):
                return spec.arg.value
            return next(given) if spec.kind is InputKind.USER_INPUT else held.get(spec.target or "")

        inputs = [value(spec) for spec in self.whole.graph_signature.input_specs]
        interpreter = _Reference(self.whole.graph_module, garbage_collect_values=False)
        interpreter.run(*inputs)
        return interpreter.env

    def live_after(self, step: int) -> list[fx.Node]:
        """That step's own value, and the earlier ones that are still to be read."""
        end = self._position[self.steps[step]]
        earlier = [node for node in self.steps[:step] if any(self._position[user] > end for user in node.users)]
        return [*earlier, self.steps[step]]

    def returning(self, nodes: Sequence[fx.Node]) -> ExportedProgram:
        """The program that takes the same arguments, and returns only these values."""
        whole, graph, end = self.whole, fx.Graph(), max(self._position[node] for node in nodes)
        copies: dict[fx.Node, fx.Node] = {}
        for node, at in self._position.items():
            if at <= end or node.op == "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].name = node.name
        graph.output(tuple(copies[node] for node in nodes))
        outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in nodes]
        entry = whole.module_call_graph[0]
        assert entry.signature
        signature = dataclasses.replace(entry.signature, out_spec=pytree.tree_structure(tuple(nodes)))
        return ExportedProgram(
            whole.graph_module,
            graph,
            ExportGraphSignature(copy.deepcopy(whole.graph_signature.input_specs), outputs),
            whole.state_dict,
            whole.range_constraints,
            [dataclasses.replace(entry, signature=signature)],
            whole.example_inputs,
            whole.constants,
        )
