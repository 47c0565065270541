"""What a forward pass saves for its backward pass. It stays on the device, and PyTorch holds only a stand-in."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.runtime import DeviceTensor


class Saved(torch.Tensor):
    """Autograd keeps it, and frees it, as it would the tensor. A hook that computes with it gets a copy on the host."""

    __torch_function__ = private.disabled_torch_function

    held: DeviceTensor
    order: list[int]  # Of its axes on the device.

    def __new__(cls, held: DeviceTensor, order: list[int]) -> Self:
        shape = [held.shape[dim] for dim in _inverse(order)]
        saved: Self = private.wrapper_subclass(cls, shape, dtype=getattr(torch, held.dtype.value), device="cpu")
        saved.held, saved.order = held, order
        return saved

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Saved({self.held})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in (aten.detach.default, aten.alias.default):
            return cls(args[0].held, args[0].order)
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.held.torch().permute(_inverse(x.order)), (args, kwargs))
        return op(*args, **(kwargs or {}))


def as_given(saved: torch.Tensor, order: list[int]) -> Any:
    """For the backward pass's program. A hook may have put a tensor of the host's in its place."""
    return saved.held if isinstance(saved, Saved) else saved.permute(order)


def orders_of(saved: Collection[fx.Node], forward: fx.Graph) -> dict[str, list[int]]:
    """By name. Convolutions make and take their images channels last, so tensors of those shapes are kept so."""
    convolutions = forward.find_nodes(op="call_function", target=aten.convolution.default)
    images = {_shape(x) for node in convolutions for x in (node, *node.all_input_nodes[:1])}

    def order(node: fx.Node) -> list[int]:
        dims = [*range(node.meta["val"].dim())]
        return [0, *dims[2:], 1] if _shape(node) in images else dims

    return {node.name: order(node) for node in saved}


def give_in_order(graph: fx.Graph, orders: Mapping[int, list[int]]) -> None:
    """Of a program's results, by number."""
    output = graph.output_node()
    results: list[Any] = list(output.args[0][0])  # type: ignore[arg-type,index]
    with graph.inserting_before(output):
        for at, order in orders.items():
            if order != sorted(order):
                example = results[at].meta["val"].permute(order)
                results[at] = graph.call_function(aten.permute.default, (results[at], order))
                results[at].meta["val"] = example
    output.args = ((results, [], []),)


def take_in_order(graph: fx.Graph, orders: Mapping[fx.Node, list[int]]) -> None:
    """Of a program's inputs."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, order in orders.items():
            if order != sorted(order):
                users, example = list(node.users), node.meta["val"]
                permuted = graph.call_function(aten.permute.default, (node, _inverse(order)))
                restored = graph.call_function(aten.clone.default, (permuted,))  # No view, as far as strides go.
                permuted.meta["val"] = restored.meta["val"] = example
                node.meta = {**node.meta, "val": example.permute(order)}
                for user in users:
                    user.replace_input_with(node, restored)


def _shape(node: fx.Node) -> str:
    return str(node.meta["val"].shape)  # Comparing sizes would add guards.


def _inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]
