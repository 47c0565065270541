"""Checking a call's arguments, and writing back those that the model mutates."""

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import HostValue
from pumice.plan.sizes import evaluate
from pumice.runtime.arrays import STORAGE, Array, as_tensor, dtype_name, is_torch, to_numpy, to_storage
from pumice.runtime.tensors import DeviceTensor, on_device, on_host
from pumice.vulkan.device import Device


class Argument:
    """One leaf of a method's arguments."""

    def __init__(self, spec: HostValue, device: Device) -> None:
        self.spec = spec
        self.name = f"Input {spec.name!r}"
        self._device = device
        # What lets a value skip the full check. The torch ones are learnt from the first tensor that passes it.
        self._numpy_dtype = None if spec.number or spec.dtype is DType.BF16 else STORAGE[spec.dtype]
        self._torch_type: type | None = None
        self._torch_dtype = self._torch_layout = None

    def accept(self, value: Any) -> Any:
        """The value as the runtime holds it, sharing its memory where it can."""
        kind = type(value)
        if kind is np.ndarray and value.dtype is self._numpy_dtype:
            return value
        if (
            kind is self._torch_type
            and value.dtype is self._torch_dtype
            and value.layout is self._torch_layout
            and value.is_cpu
            and not value.is_nested
            and value.is_contiguous()
            and not value.is_neg()
            and value.data_ptr()
        ):
            return value
        if self.spec.number:
            return self._number(value)
        if kind is DeviceTensor:
            return self._resident(value)
        array = to_storage(as_tensor(value, self.name), self.spec.dtype, self.name)
        if is_torch(value) and kind is sys.modules["torch"].Tensor and not self.spec.dtype.is_complex:
            self._torch_dtype, self._torch_layout, self._torch_type = value.dtype, value.layout, kind
        return array

    def _number(self, value: Any) -> bool | int | float:
        dtype = self.spec.dtype
        value = value.item() if isinstance(value, np.generic) else value
        if dtype is DType.BOOL and isinstance(value, bool):
            return value
        if dtype.is_float and isinstance(value, int | float):
            return float(value)
        if dtype.is_integer and isinstance(value, int):
            limits = np.iinfo(STORAGE[dtype])
            if not limits.min <= value <= limits.max:
                raise InputError(f"{self.name} is {value}, which does not fit {dtype}.")
            return operator.index(value)
        wanted = "bool" if dtype is DType.BOOL else "float" if dtype.is_float else "int"
        raise InputError(f"{self.name} must be a Python {wanted}, not {type(value).__name__}.")

    def _resident(self, tensor: DeviceTensor) -> DeviceTensor:
        if tensor.device is not self._device:
            raise InputError(
                f"{self.name} is on another device ({tensor.device.name}) than the program ({self._device.name}). "
                "Move it with program.upload(...)."
            )
        if tensor.dtype is not self.spec.dtype:
            raise InputError(
                f"{self.name} has dtype {tensor.dtype}, but the program takes {self.spec.dtype}. "
                "Convert it before uploading it."
            )
        return tensor

    def check_strides(self, given: Any, sizes: Mapping[str, int]) -> None:
        wanted = tuple(evaluate(stride, sizes) for stride in self.spec.strides or ())
        if isinstance(given, DeviceTensor):
            shape, found = given.shape, tuple(math.prod(given.shape[dim + 1 :]) for dim in range(len(given.shape)))
        else:
            tensor = as_tensor(given, self.name)
            shape = tensor.shape
            found = tensor.stride() if is_torch(tensor) else tuple(x // tensor.itemsize for x in tensor.strides)
        if all(shape) and any(n > 1 and a != b for n, a, b in zip(shape, found, wanted, strict=True)):
            raise InputError(
                f"{self.name} has strides {found}, but the program was compiled for {wanted}, and what the model does "
                "depends on them: it uses as_strided, or writes where reshape() or contiguous() may or may not have "
                "copied. Lay the tensor out as the example was, or have the model clone() it first."
            )

    def check_writable(self, given: Any, others: Sequence[tuple["Argument", Any]]) -> None:
        """The model was traced as if this argument shared memory with no other."""
        if isinstance(given, DeviceTensor):
            shared = [argument for argument, other in others if other is given]
        else:
            memory = self._memory(given)
            lazy = is_torch(given) and (given.is_conj() or given.is_neg())
            expanded = memory.size and any(
                n > 1 and not step for n, step in zip(memory.shape, memory.strides, strict=True)
            )
            if lazy or expanded or isinstance(given, np.generic) or not memory.flags.writeable:
                raise InputError(f"{self.name} is changed by the model, but cannot be written to. Pass a copy of it.")
            shared = [
                argument
                for argument, other in others
                if not (argument.spec.number or isinstance(other, DeviceTensor))
                and np.shares_memory(memory, argument._memory(other))
            ]
        if shared:
            raise InputError(
                f"{self.name} is changed by the model, and shares memory with {shared[0].spec.name!r}. "
                "Pass a copy of one of them."
            )

    def write_back(self, given: Any, value: Any) -> None:
        dtype = self.spec.dtype
        if isinstance(given, DeviceTensor):
            given.lease = on_device(value, dtype, self._device).lease
            return
        memory, array = self._memory(given), on_host(value, dtype)
        memory[...] = to_numpy(array, dtype) if memory.itemsize != dtype.itemsize else array
        if is_torch(given):
            sys.modules["torch"].autograd.graph.increment_version(given)

    def _memory(self, given: Any) -> Array:
        """The caller's own memory, even where float32 stands for bfloat16."""
        tensor = as_tensor(given, self.name)
        stands_in = dtype_name(tensor) != self.spec.dtype.value
        return tensor if stands_in else to_storage(tensor, self.spec.dtype, self.name)
