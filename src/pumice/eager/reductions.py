"""Operators along some dimensions. Those are moved last, so that one program serves any choice of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pumice.eager.arithmetic import elementwise
from pumice.eager.programs import judged, outline, run
from pumice.lowering.core.value import torch_dtype
from pumice.runtime import DeviceTensor, upload


def reduced(x: DeviceTensor, name: str, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> DeviceTensor:
    function = getattr(torch, name)
    with judged():
        if not x.numel():  # It has no values for the device to read.
            return upload(function(torch.empty(x.shape, dtype=torch_dtype(x.dtype)), dim, keepdim), x.device)
        function(torch.ones(1, dtype=torch_dtype(x.dtype)))
        shape = tuple(function(outline(x), dim, keepdim).shape)
    listed = [dim] if isinstance(dim, int) else dim
    everything = listed is None or not x.ndim or (not listed and math.prod(shape) == 1)
    dims = set(range(x.ndim)) if everything else {d % x.ndim for d in listed or ()}
    rows = x.permute(sorted(range(x.ndim), key=dims.__contains__)).reshape(math.prod(shape), -1)
    result: DeviceTensor = run(_along_last, rows.reshape(-1) if len(rows) == 1 else rows, apply=function)
    return result.reshape(shape)


def extreme(x: DeviceTensor, name: str, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min`: of all, along a dimension with its positions, or of two tensors."""
    if dim is None:
        return reduced(x, f"a{name}")
    if not isinstance(dim, int):
        return elementwise(f"{name}imum", x, dim)
    return getattr(torch.return_types, name)([reduced(x, f"{kind}{name}", dim, keepdim) for kind in ("a", "arg")])


def softmax(x: DeviceTensor, name: str, dim: int) -> DeviceTensor:
    function = getattr(torch, name)
    with judged():
        function(torch.ones((1,) * x.ndim, dtype=torch_dtype(x.dtype)), dim)
    if not x.numel():
        return x.clone()
    last: DeviceTensor = x.movedim(dim, -1)
    rows = run(_along_last, last.reshape(-1, *last.shape[-1:] or (1,)), apply=function)
    result: DeviceTensor = rows.reshape(last.shape).movedim(-1, dim)
    return result


def _along_last(x: torch.Tensor, apply: Callable[..., torch.Tensor]) -> torch.Tensor:
    return apply(x, -1)
