"""A graph's forward and backward passes, as two programs that AOTAutograd ties into PyTorch's autograd.

Frozen weights are compiled into both. Those that are trained belong to the optimizer, and are sent with each call.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from pumice.frontend import private
from pumice.frontend.aten.effects import draws
from pumice.frontend.aten.operators import aten
from pumice.frontend.capture import Captured
from pumice.frontend.dynamo import saved
from pumice.frontend.dynamo.aot import argument_number, joint_tracer
from pumice.frontend.dynamo.gradients import refuse_second_derivative
from pumice.frontend.dynamo.partition import is_view, is_write, partition, root_of
from pumice.frontend.dynamo.programs import Programs
from pumice.frontend.dynamo.source import Source, copy_of, whole_of
from pumice.runtime import DeviceTensor, Program

Compile = Callable[[Captured], Program]


class Training:
    """Called with the arguments of its source. Its results have the history that leads to the backward program."""

    def __init__(
        self, source: Source, decompositions: Mapping[Any, Callable[..., Any]], forward: Compile, backward: Compile
    ) -> None:
        self._trace = joint_tracer(source, decompositions)
        self._source = copy.copy(source)
        self._source.examples = ()  # They are the caller's.
        self._source.weights = {at for at in source.weights if not source.examples[at].requires_grad}
        self._compile_forward, self._compile_backward = forward, backward
        self._weights = source.weights
        self._saved_count = 0  # The forward graph's last results.
        self._orders: dict[str, list[int]] = {}  # Of the saved tensors, by name.
        self._frozen: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

    @functools.cached_property
    def traced(self) -> Any:
        """Raises a `LoweringError` if PyTorch has no backward pass for the graph."""
        return self._trace(self._split, self._forward, self._backward)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        results: Sequence[Any] = self.traced(*arguments)
        given = {whole_of(x).grad_fn for x in arguments if isinstance(x, torch.Tensor)}
        for step in {whole_of(x).grad_fn for x in results if isinstance(x, torch.Tensor)} - given:
            if step:
                step.register_prehook(lambda _: refuse_second_derivative())
        return results

    def _split(self, joint: fx.GraphModule, *arguments: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        """PyTorch chooses what to save. What comes of frozen weights alone is a constant of the backward program."""
        written = {root_of(node.args[0]) for node in joint.graph.nodes if is_write(node)}
        inputs = [node for node in joint.graph.find_nodes(op="placeholder") if node not in written]
        weights = {node for node in inputs if argument_number(node) in self._weights}
        constant = {node for node in inputs if argument_number(node) in self._source.weights}
        for node in joint.graph.nodes:
            sources = node.all_input_nodes
            if _is_seeded(node.args[0] if node.target is operator.getitem else node):
                node.meta.pop("recompute", None)  # A checkpoint would draw again from PyTorch's generator.
            if sources and constant.issuperset(sources) and _is_repeatable(node):
                constant.add(node)
            if sources and (node in constant or (is_view(node) and root_of(node) in weights)):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            elif node.target is aten.clone.default and sources[0].op == "placeholder":  # It may be about to change.
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        forward, backward = private.min_cut_partition(joint, *arguments, **settings)
        self._saved_count = len(forward.graph.output_node().args[0]) - settings["num_fwd_outputs"]
        self._source.weights -= {argument_number(node) for node in written}
        return forward, backward

    def _forward(self, functional: fx.GraphModule) -> Callable[..., Any]:
        outputs: list[Any] = list(functional.graph.output_node().args[0])  # type: ignore[arg-type]
        held = {
            at: node for at, node in enumerate(outputs) if at >= len(outputs) - self._saved_count and _is_made(node)
        }
        self._orders = saved.orders_of(held.values(), functional.graph)
        parts = partition(copy_of(functional), self._source, held)
        orders = {parts.held[at]: self._orders[node.name] for at, node in held.items()}
        saved.give_in_order(parts.device.graph, orders)
        programs = Programs(parts, self._compile_forward, resident=bool(orders))

        def run(*given: Any) -> list[Any]:
            self._frozen.update({_place(given[at]): given[at] for at in parts.weights})
            return [
                saved.Saved(x, orders[at]) if at in orders else _on_host(x) for at, x in enumerate(programs(*given))
            ]

        return lambda *given: parts.host(run, *map(_without_history, given))

    def _backward(self, functional: fx.GraphModule) -> Callable[..., Any]:
        functional = copy_of(functional)
        for node in functional.graph.nodes:  # A quantized weight is then the one that the forward pass used.
            if node.meta.get("partitioner_tag") == "is_backward":
                node.meta["custom"] = {**node.meta.get("custom", {}), "backward": True}
                node.meta.setdefault("nn_module_stack", node.meta.get("fwd_nn_module_stack"))
        parts = partition(functional, self._source)
        inputs = parts.device.graph.find_nodes(op="placeholder")
        orders = {at: self._orders[node.name] for at, node in enumerate(inputs) if node.name in self._orders}
        saved.take_in_order(parts.device.graph, {inputs[at]: order for at, order in orders.items()})
        programs = Programs(parts, self._compile_backward)

        def run(*arguments: Any) -> list[Any]:
            given = [saved.as_given(x, orders[at]) if at in orders else x for at, x in enumerate(arguments)]
            for at in parts.weights:  # A program knows a weight by its object, and checkpointing gives an alias.
                given[at] = self._frozen.get(_place(given[at]), given[at])
            return [*map(_on_host, programs(*given))]

        def backward(*given: Any) -> Any:
            refuse_second_derivative()
            return parts.host(run, *map(_without_history, given))

        return torch.compiler.disable(backward)  # type: ignore[no-any-return]


def _is_seeded(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_repeatable(node: fx.Node) -> bool:
    return node.op == "call_function" and not (draws(node) or isinstance(node.target, private.HigherOrderOperator))


def _is_made(node: object) -> bool:
    """Whether it is a tensor that the host does not have anyway."""
    is_tensor = isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and root_of(node).op != "placeholder"


def _place(weight: torch.Tensor) -> object:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def _without_history(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x


def _on_host(x: Any) -> Any:
    return x.torch().detach() if isinstance(x, DeviceTensor) else x
