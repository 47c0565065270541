"""Splits a functional graph into a program, which computes tensors, and a Python function around it.

A program takes and gives plain values, so the function does all that concerns PyTorch's memory: it gives results their
strides, writes to the arguments that the model changes, and makes those results that are views.
"""

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pumice.frontend import private
from pumice.frontend.aten.effects import drop_effect_tokens
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.supplied import Number
from pumice.frontend.aten.writes import hint
from pumice.frontend.dynamo.aot import argument_number, result_number
from pumice.frontend.dynamo.numbers import HostNumbers, is_number, supply_numbers
from pumice.frontend.dynamo.source import Source


@dataclass(frozen=True)
class Parts:
    host: Any  # Takes a callable that runs `device`, and then the functional graph's inputs.
    device: fx.GraphModule
    weights: Sequence[int]  # The inputs of `device` that are compiled in until they change: tensors,
    settings: Sequence[int]  # and floats.
    mutated: frozenset[int]  # Dynamo's arguments that the model changes.
    held: Mapping[int, int]  # Which of the program's results each result that is held is.


def partition(functional: fx.GraphModule, source: Source, held: Collection[int] = ()) -> Parts:
    """`functional` itself becomes the device's part. The host passes on the results `held` as they come."""
    return _Partition(functional, source).parts(held)


class _Partition:
    def __init__(self, functional: fx.GraphModule, source: Source) -> None:
        self._module, self._device, self._source = functional, functional.graph, source
        self._host = fx.Graph()
        run = self._host.placeholder("run")
        self._inputs = {node: self._host.placeholder(node.name) for node in self._device.find_nodes(op="placeholder")}
        self._call = self._host.call_function(operator.call, (run,))
        self._fetched: list[fx.Node] = []
        self._numbers = HostNumbers(self._device, self._inputs, self._call, self._fetch)
        self._shared = dict(self._inputs)  # The host's node for each tensor that results may be views of.

    def parts(self, held: Collection[int]) -> Parts:
        output = self._device.output_node()
        writes = [node for node in self._device.nodes if is_write(node)]
        mutated = {root_of(node.args[0]) for node in writes}
        for node in writes:
            self._write(node)
        outputs: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        results: list[Any] = [
            self._fetch(node) if at in held else self._result(node) for at, node in enumerate(outputs)
        ]
        self._host.output(tuple(results))

        output.args = ((self._fetched, [], []),)
        for node in reversed(writes):
            node.replace_all_uses_with(node.args[0])
            self._device.erase_node(node)
        self._device.eliminate_dead_code()
        drop_effect_tokens(self._device)

        numbers = supply_numbers(self._device, self._numbers)
        for node in self._device.find_nodes(op="placeholder"):
            if not node.users and node not in numbers:
                self._device.erase_node(node)
        inputs = self._device.find_nodes(op="placeholder")
        self._call.args += tuple(numbers[node] if node in numbers else self._inputs[node] for node in inputs)
        if all(node.op != "call_function" for node in self._device.nodes) and not self._fetched:
            self._host.erase_node(self._call)
        return Parts(
            fx.GraphModule({}, self._host).forward,
            self._module,
            [at for at, node in enumerate(inputs) if node not in mutated and self._is_weight(node)],
            [at for at, node in enumerate(inputs) if node in numbers and self._is_setting(node.meta["val"])],
            frozenset(at for node in mutated if (at := argument_number(node)) is not None),
            {at: results[at].args[1] for at in held},
        )

    def _is_weight(self, node: fx.Node) -> bool:
        return argument_number(node) in self._source.weights and all(type(n) is int for n in node.meta["val"].shape)

    def _is_setting(self, number: Number) -> bool:
        sources = set(map(argument_number, self._numbers.sources(number.traced)))
        return number.dtype is not None and sources <= self._source.settings

    def _fetch(self, node: fx.Node) -> fx.Node:
        self._fetched.append(node)
        return self._host.call_function(operator.getitem, (self._call, len(self._fetched) - 1))

    def _write(self, node: Any) -> None:
        if node.target is aten.copy_.default:
            target, value = self._view(node.args[0]), node.args[1]
            self._shared[node] = self._host.call_method("copy_", (target, self._fetch(value)))
            self._shared[value] = target  # Later views of the new value are views of the argument.
        else:
            self._shared[node] = self._host.node_copy(node, self._view)

    def _result(self, node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if (at := result_number(node)) is None:
            return self._view(node)
        example, node = self._source.results[at], node.args[0]
        expanded = any(isinstance(stride, int) and stride == 0 for stride in example.stride())
        if self._source.shares_memory(example) or expanded or example.is_conj() or example.is_neg():
            return self._view(node)
        return self._laid_out(node, example)

    def _view(self, node: Any) -> Any:
        """A value as the host makes it from an argument, or from the whole tensor that it is a view of."""
        if is_number(node):
            return self._numbers.of_node(node)
        if node not in self._shared:
            self._shared[node] = self._replayed(node) if is_view(node) else self._laid_out(node, node.meta["val"])
        return self._shared[node]

    def _replayed(self, node: Any) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._view)
        if node.target is operator.getitem:
            return self._host.call_function(_piece, (self._view(node.args[0].args[0]), *args))
        if node.target is aten.as_strided.default and len(args) > 3:
            start = node.args[0].meta["val"].storage_offset()
            if self._numbers.is_known(start):
                return self._host.call_function(_window, (*args, self._numbers.of(start)))
        return self._host.call_function(_tracked, (node.target, *args), kwargs)

    def _laid_out(self, node: fx.Node, example: torch.Tensor) -> fx.Node:
        """The program gives the elements in the order in which eager PyTorch stores them, so the host moves none."""
        order, strides = _memory_order(example), example.stride()
        if order != sorted(order):
            with self._device.inserting_before(self._device.output_node()):
                permuted = self._device.call_function(aten.permute.default, (node, order))
            permuted.meta = {"val": node.meta["val"].permute(order), "stack_trace": node.meta.get("stack_trace")}
            node = permuted
        fetched = self._fetch(node)
        reaches = itertools.accumulate(reversed(example.shape), operator.mul, initial=1)
        if order == sorted(order) and all(map(_same, reversed(strides), reaches)):
            return fetched
        known = all(map(self._numbers.is_known, strides))  # Or else they depend on data.
        return self._host.call_function(
            _strided, (fetched, order, [*map(self._numbers.of, strides)] if known else None)
        )


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, private.OpOverload) and private.schema(node.target).is_mutable


def is_view(node: Any) -> bool:
    maker = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(maker.target, "is_view", False))


def root_of(node: Any) -> Any:
    return root_of(node.args[0]) if is_view(node) or is_write(node) else node


def _same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. Unlike `==`, this adds no guard."""
    return bool(statically_known_true(a == b))


def _memory_order(x: torch.Tensor) -> list[int]:
    """The axes from slowest to fastest. Those of one element stay where they are."""
    moving = [dim for dim, extent in enumerate(x.shape) if not _same(extent, 1)]
    ordered = iter(sorted(moving, key=lambda dim: -hint(x.stride(dim))))
    return [next(ordered) if dim in moving else dim for dim in range(x.dim())]


# What follows runs with each call. AOTAutograd turns gradients off, but a view must stay tied to its base as in eager
# mode, or a later write through it would go unnoticed.


def _tracked(view: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return view(*args, **kwargs)


def _window(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, traced_start: int) -> Any:
    """Dynamo does not guard where in its storage a tensor starts."""
    return _tracked(x.as_strided, shape, strides, x.storage_offset() + offset - traced_start)


def _piece(x: torch.Tensor, pieces: Sequence[torch.Tensor], number: int) -> Any:
    """Autograd refuses a piece of a `split` once its base has a new history, which `gradients` gives it."""
    piece = pieces[number]
    return _tracked(x.as_strided, piece.shape, piece.stride(), piece.storage_offset())


def _strided(packed: torch.Tensor, order: Sequence[int], strides: Sequence[int] | None) -> torch.Tensor:
    """Undoes the permutation `order`. A slice has gaps, but what it was cut from was neither computed nor fetched."""
    axes = sorted(zip(order, packed.shape, packed.stride(), strict=True))
    shape, dense = [extent for _, extent, _ in axes], [stride for _, _, stride in axes]
    if strides is None or all(a == b or extent == 1 for a, b, extent in zip(strides, dense, shape, strict=True)):
        return packed.as_strided_(shape, strides or dense)
    spread = packed.new_empty_strided(shape, strides)
    spread.permute(*order).copy_(packed)
    return spread
