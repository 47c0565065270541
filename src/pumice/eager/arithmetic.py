"""Pointwise operators and products, with PyTorch's broadcasting and promotion."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pumice.eager.programs import judged, outline, resident, run, zeros
from pumice.lowering.core.value import torch_dtype
from pumice.plan.dtypes import DType
from pumice.runtime import DeviceTensor
from pumice.runtime.arrays import as_tensor
from pumice.runtime.tensors import OperandError

_WIDE_FACTORS = (torch.mul, torch.true_divide, torch.floor_divide)  # These do not round a number to a half first.
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def elementwise(name: str, *given: Any) -> DeviceTensor:
    """PyTorch's function of that name."""
    function, device = getattr(torch, name), next(x.device for x in given if isinstance(x, DeviceTensor))
    operands = list(map(_operand, given))
    with judged():
        shape = np.broadcast_shapes(*(tuple(getattr(x, "shape", ())) for x in operands))
        samples = list(map(_sample, operands))
        dtype = function(*_with_tensor_first(samples)).dtype
        common = torch.result_type(*samples) if len(samples) == 2 else samples[0].dtype
    if 0 in shape:
        return zeros(shape, dtype, device)
    if len(operands) == 2 and (dtype.is_floating_point or dtype.is_complex):
        common = torch.float32 if dtype.itemsize == 2 and function in _WIDE_FACTORS else dtype

    def flat(x: Any) -> Any:
        """A single value is not spread out first, and one from the host goes with the call."""
        if not isinstance(x, DeviceTensor | torch.Tensor):
            return torch.tensor(x, dtype=next(y for kind, y in _NUMBERS.items() if isinstance(x, kind))).to(common)
        if isinstance(x, torch.Tensor) and x.numel() == 1:
            return x.detach().reshape(()).to(common)
        x = resident(x, device)
        return x.reshape(()) if x.numel() == 1 < math.prod(shape) else x.expand(shape).reshape(-1)

    result: DeviceTensor = run(_applied, *map(flat, operands), apply=function, common=common, dtype=dtype)
    return result.reshape(shape)


def _applied(*operands: torch.Tensor, apply: Callable[..., Any], common: torch.dtype, dtype: torch.dtype) -> Any:
    return apply(*(x.to(common) for x in operands)).to(dtype)


def _operand(x: Any) -> Any:
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, np.ndarray):
        return torch.from_numpy(np.array(x, x.dtype.newbyteorder("="), order="C"))
    return as_tensor(x, "The operand") if isinstance(x, torch.Tensor) else x


def _sample(x: Any) -> Any:
    """What promotes as it does."""
    if isinstance(x, DeviceTensor | torch.Tensor):
        return torch.ones((1,) * min(x.ndim, 1), dtype=torch_dtype(x.dtype) if isinstance(x, DeviceTensor) else x.dtype)
    return x


def _with_tensor_first(samples: list[Any]) -> list[Any]:
    """Few of PyTorch's functions take a number first. For the result's dtype, the order makes no difference."""
    first = samples[0]
    return (
        samples
        if isinstance(first, torch.Tensor)
        else [samples[1], first if isinstance(first, bool) else type(first)(1)]
    )


def converted(x: DeviceTensor, dtype: object) -> DeviceTensor:
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype).removeprefix("torch.")
    if name not in [each.value for each in DType]:
        raise OperandError(
            f'A DeviceTensor cannot be moved or converted to {dtype!r}. Use "cpu", or one of {list(DType)}.'
        )
    wanted = torch_dtype(DType(name))
    if DType(name) is x.dtype or not x.numel():
        return DeviceTensor(x.lease, x.shape, DType(name))
    result: DeviceTensor = run(_applied, x.reshape(-1), apply=torch.clone, common=wanted, dtype=wanted)
    return result.reshape(x.shape)


def matmul(left: Any, right: Any) -> DeviceTensor:
    device = (left if isinstance(left, DeviceTensor) else right).device
    if not all(hasattr(x, "shape") for x in (left, right)):
        raise OperandError("A matrix product needs two tensors. Use * to multiply by a number.")
    a, b = resident(left, device), resident(right, device)
    if a.dtype is not b.dtype:
        raise OperandError(f"A matrix product needs one dtype, not {a.dtype} and {b.dtype}. Call .to() on one of them.")
    with judged():
        result = outline(a) @ outline(b)
    if not a.numel() or not b.numel():
        return zeros(result.shape, result.dtype, device)
    depth = a.shape[-1]
    if b.ndim <= 2:  # All of the left one's rows meet one matrix.
        a, b = a.reshape(1, -1, depth), b.reshape(1, depth, -1)
    else:
        a = a.reshape(1, depth) if a.ndim == 1 else a
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    product: DeviceTensor = run(torch.bmm, a, b)
    return product.reshape(tuple(result.shape))
