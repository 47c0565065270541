"""Compiles and keeps the operators' programs, and lets PyTorch judge their arguments."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from pumice.compiler import build
from pumice.errors import InputError, PumiceError
from pumice.lowering.core.value import torch_dtype
from pumice.options import Options
from pumice.runtime import DeviceTensor, Program, upload
from pumice.runtime.tensors import OperandError, PositionError
from pumice.vulkan import Device

_KEPT = 64  # Each holds room for the largest operands that it has had.
_TYPICAL = {0: (), 1: (1 << 18,), 2: (96, 1024), 3: (3, 256, 256)}  # The shapes that kernels are planned for, by rank.


def run(function: Callable[..., Any], *operands: Any, **constants: Hashable) -> Any:
    """`function(*operands, **constants)` on the device of the first operand that is a DeviceTensor.

    The sizes of DeviceTensors vary, and so do integers. Host tensors have fixed shapes. None may be empty.
    """
    device = next(x.device for x in operands if isinstance(x, DeviceTensor))
    return _program(device, function, tuple(map(_form, operands)), tuple(constants.items()))(*operands)


def _form(operand: Any) -> tuple[torch.dtype | None, tuple[int, ...], bool]:
    if isinstance(operand, DeviceTensor):
        return torch_dtype(operand.dtype), _TYPICAL[operand.ndim], True
    return (None, (), True) if isinstance(operand, int) else (operand.dtype, tuple(operand.shape), False)


@functools.lru_cache(_KEPT)
def _program(device: Device, function: Callable[..., Any], forms: tuple[Any, ...], constants: Any) -> Program:
    examples = [torch.empty(shape, dtype=dtype) if dtype else _TYPICAL[1][0] for dtype, shape, _ in forms]
    dims = [
        (dict.fromkeys(range(len(shape) * varies), Dim.AUTO) or None) if dtype else Dim.AUTO
        for dtype, shape, varies in forms
    ]

    def operator(*operands: Any) -> Any:
        return function(*operands, **dict(constants))

    with torch.autocast("cpu", enabled=False):
        options = Options(dynamic_shapes=(tuple(dims),), fallback="error", device=device)
        return Program(build(operator, tuple(examples), options), device)


@contextlib.contextmanager
def judged() -> Iterator[None]:
    """Around a trial in PyTorch, on tensors without data. What it objects to is the caller's mistake."""
    try:
        yield
    except PumiceError:
        raise
    except IndexError as error:
        raise PositionError(str(error)) from None
    except (RuntimeError, ValueError, OverflowError) as error:
        raise OperandError(str(error)) from None


def outline(x: DeviceTensor) -> torch.Tensor:
    """Its shape and dtype, with no data."""
    return torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="meta")


def zeros(shape: Any, dtype: torch.dtype, device: Device) -> DeviceTensor:
    return upload(torch.zeros(tuple(shape), dtype=dtype), device)


def resident(x: DeviceTensor | torch.Tensor | np.ndarray[Any, Any], device: Device) -> DeviceTensor:
    if not isinstance(x, DeviceTensor):
        return upload(x, device)
    if x.device is not device:
        raise InputError(
            f"The tensors are on different devices, {device.name} and {x.device.name}. Move one with pumice.upload."
        )
    return x
