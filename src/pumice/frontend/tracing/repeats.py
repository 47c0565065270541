"""Exports like layers at the cost of one. Each call is still recorded, but its result is predicted only once.

A prediction depends only on the operator, its arguments' layouts and its plain arguments. With dynamic sizes it is most
of the cost of an export. A repeated result shares the first one's storage, which holds nothing: what is a view of what
is read from the operators' schemas.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from pumice.frontend import private
from pumice.frontend.aten.likeness import Unusual, kind_of, layout
from pumice.frontend.aten.shapes import SYMBOLIC

_PREDICTED = ("val", "tensor_meta")


@dataclass(frozen=True)
class _Prediction:
    node: fx.Node
    given: int | None  # Which of the tensors the call gave back, as `contiguous` may.


@contextmanager
def predicting_once() -> Iterator[None]:
    with mock.patch.object(proxy_tensor, "proxy_call", _Calls(proxy_tensor.proxy_call)):
        yield


class _Calls:
    def __init__(self, usual: Callable[..., Any]) -> None:
        self._usual = usual
        self._known: dict[Hashable, _Prediction] = {}

    def __call__(self, mode: Any, op: Any, is_export: bool, args: Any, kwargs: Any) -> Any:
        tensors: list[torch.Tensor] = []
        try:
            key = _key(mode.tracer, op, (args, tuple(kwargs.items())), tensors) if is_export else None
        except Unusual:
            key = None
        if key in self._known:
            return _repeated(self._known[key], mode.tracer, op, args, kwargs, tensors)
        result = self._usual(mode, op, is_export, args, kwargs)
        if key and _is_plain(result, mode.tracer) and _is_worth_keeping(result):
            node = proxy_tensor.get_proxy_slot(result, mode.tracer).proxy.node
            if node.target is op:
                self._known[key] = _Prediction(node, next((n for n, x in enumerate(tensors) if x is result), None))
        return result


def _is_plain(x: Any, tracer: Any) -> bool:
    """The tracer follows it, and does not know its values."""
    slot = proxy_tensor.get_proxy_slot(x, tracer, None) if type(x) is private.FakeTensor else None
    return slot is not None and slot.constant is None and x.constant is None and x.device.type == "cpu"


def _is_worth_keeping(result: torch.Tensor) -> bool:
    """Of static tensors that share a storage, PyTorch would say that they overlap."""
    is_dynamic = any(isinstance(n, torch.SymInt) for n in result.shape)
    return is_dynamic and not result.requires_grad and not free_unbacked_symbols(result)


def _key(tracer: Any, op: Any, arguments: Any, tensors: list[torch.Tensor]) -> Hashable:
    """Adds the arguments' tensors to the list."""

    def kind(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return kind_of(x)
        if not _is_plain(x, tracer):
            raise Unusual("a tensor is a constant")
        tensors.append(x)
        return layout(x), x.requires_grad

    if not isinstance(op, private.OpOverload) or private.schema(op).is_mutable or torch.is_autocast_enabled("cpu"):
        raise Unusual("it does more than predict")
    kinds = map_aggregate(arguments, kind)
    settings = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return (tracer, op, kinds, settings) if tensors else None


def _repeated(known: _Prediction, tracer: Any, op: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    def traced(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return proxy_tensor.get_proxy_slot(x, tracer).proxy
        return proxy_tensor.fetch_sym_proxy(tracer)(x) if isinstance(x, SYMBOLIC) else x

    name = op.overloadpacket.__name__.removeprefix("__").removesuffix("__")
    proxy = tracer.create_proxy("call_function", op, map_aggregate(args, traced), map_aggregate(kwargs, traced), name)
    proxy.node.meta.update({what: known.node.meta[what] for what in _PREDICTED})
    result: Any = proxy_tensor.snapshot_fake(known.node.meta["val"]) if known.given is None else tensors[known.given]
    proxy_tensor.track_tensor(result, proxy, constant=None, tracer=tracer)
    return result
