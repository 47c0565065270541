"""Operators that run in PyTorch, between segments."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pumice.errors import FileFormatError, InputError, PumiceError
from pumice.plan.model import HostCall, HostValue
from pumice.plan.operators import PYTHON_OPERATORS
from pumice.runtime.arrays import STORAGE, dtype_name, is_torch, to_torch, view_of_torch
from pumice.runtime.nesting import builder
from pumice.runtime.tensors import on_host


class HostStage:
    def __init__(self, call: HostCall, specs: Sequence[HostValue]) -> None:
        self._call = call
        self._specs = specs
        self._function = call.function or _resolve(call.origin.op)
        self._mutates = getattr(getattr(self._function, "_schema", None), "is_mutable", False)
        self._build = builder(call.arguments)
        self._where = " at ".join(filter(None, (call.origin.op, call.origin.source)))

    def run(self, values: list[Any]) -> None:
        args, kwargs = self._build(self._argument(values[index], self._specs[index]) for index in self._call.inputs)
        try:
            results = list(_flatten(self._function(*args, **kwargs)))
        except PumiceError:
            raise
        except Exception as error:
            raise InputError(f"{self._where}, which runs on the host, refused its inputs: {error}") from error
        if len(results) != len(self._call.outputs):
            raise self._misbehaved(f"gave {len(results)} results where {len(self._call.outputs)} were traced")
        for index, result in zip(self._call.outputs, results, strict=True):
            values[index] = self._result(result, self._specs[index])

    def _argument(self, value: Any, spec: HostValue) -> Any:
        if spec.number:
            return value
        # Row-major, because that is what the graph assumes when an operator reads strides.
        array = np.require(on_host(value, spec.dtype), STORAGE[spec.dtype], ["C", "A", "W"])
        can_share = min(array.strides, default=0) >= 0 and not self._mutates
        return to_torch(array if can_share else array.copy(), spec.dtype)

    def _result(self, result: Any, spec: HostValue) -> Any:
        if spec.number and isinstance(result, bool | int | float):
            return result
        if spec.number or not is_torch(result) or dtype_name(result) != spec.dtype.value:
            found = dtype_name(result) if is_torch(result) else type(result).__name__
            raise self._misbehaved(f"gave {found} where {spec.dtype} was traced")
        # A copy: the result may be a view of an argument or of a constant, or memory that the operator reuses.
        return view_of_torch(result.cpu().resolve_conj().resolve_neg(), spec.dtype).copy()

    def _misbehaved(self, problem: str) -> PumiceError:
        return PumiceError(f"{self._where} {problem}. If it is a custom operator, correct its fake implementation.")


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from _flatten(item)
    elif result is not None:
        yield result


_WITHOUT_TORCH: dict[str, Callable[..., Any]] = {
    "torch.sym_float": float,
    "torch.sym_int": math.trunc,
    "torch.sym_not": lambda value: not value,
    "torch.sym_ite": lambda condition, a, b: a if condition else b,
    "torch.sym_sqrt": math.sqrt,
}


def _resolve(op: str) -> Callable[..., Any]:
    if op in _WITHOUT_TORCH:
        return _WITHOUT_TORCH[op]
    module, *path = op.split(".")
    try:
        if op in PYTHON_OPERATORS or (len(path) == 1 and module in ("operator", "math", "torch")):
            return getattr(importlib.import_module(module), path[0])  # type: ignore[no-any-return]
        import torch

        return functools.reduce(getattr, [module, *path], torch.ops)  # type: ignore[return-value]
    except ImportError:
        raise PumiceError(
            f"This program runs {op} on the host, which needs PyTorch. Install torch, or compile the model with "
            'fallback="error" to see what keeps it off the GPU.'
        ) from None
    except AttributeError:
        raise FileFormatError(
            f"This program runs {op} on the host, and the installed PyTorch has no such operator. Use the version of "
            "PyTorch that compiled it."
        ) from None
