"""Tensors that stay on the device between calls."""

import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pumice.errors import InputError, LoweringError
from pumice.plan.dtypes import DType
from pumice.plan.steps import padded
from pumice.runtime.arrays import (
    STORAGE,
    Array,
    as_tensor,
    dtype_name,
    is_torch,
    to_numpy,
    to_storage,
    to_torch,
    view_of_torch,
)
from pumice.runtime.courier import courier_of
from pumice.runtime.pool import Lease
from pumice.vulkan import Device, open_device
from pumice.vulkan.memory import Range


class OperandError(InputError, RuntimeError):
    """What PyTorch would refuse too, and so also an error of the kind that it raises."""


class PositionError(InputError, IndexError):
    """The same, for an index or a dimension."""


def _eager() -> Any:
    """It is a user of the compiler, far above this layer, and is imported when it is first wanted."""
    try:
        return importlib.import_module("pumice.eager")
    except ModuleNotFoundError as error:
        raise LoweringError(
            f"Computing with a DeviceTensor needs the compiler, and so the package {error.name}. Install it with pip, "
            "or call .numpy() and go on from there."
        ) from error


def _method(kind: str, name: str) -> Callable[..., Any]:
    """PyTorch's method of that name, as one of the functions in `pumice.eager` does it."""
    return lambda self, *args, **kwargs: getattr(_eager(), kind)(self, name, *args, **kwargs)


def _function(name: str) -> Callable[..., Any]:
    return lambda self: _eager().elementwise(name, self)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def operate(self: "DeviceTensor", other: object) -> Any:
        if not isinstance(
            other, DeviceTensor | int | float | complex | np.ndarray | np.number | np.bool
        ) and not is_torch(other):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return _eager().matmul(*operands) if name == "matmul" else _eager().elementwise(name, *operands)

    return operate


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


def _conversion(dtype: DType) -> Callable[..., Any]:
    return lambda self: self.to(dtype)


class DeviceTensor:
    """A tensor in a device's memory. Any program on that device takes it, and then leaves its results there too.

    Its operators are PyTorch's, and run on the device. None changes it, so each result is a tensor of its own.
    """

    __array_priority__ = 100  # So that an array on the left leaves an operator to this class.

    def __init__(self, lease: Lease, shape: tuple[int, ...], dtype: DType) -> None:
        self.lease = lease
        self.shape = shape
        self.dtype = dtype

    @property
    def device(self) -> Device:
        return self.lease.buffer.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """A copy on the host."""
        return to_numpy(on_host(self, self.dtype), self.dtype)

    def torch(self) -> Any:
        """A copy on the host."""
        return to_torch(on_host(self, self.dtype), self.dtype)

    def cpu(self) -> Any:
        """A copy on the host, as a torch tensor."""
        return self.torch()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise OperandError(f"A tensor of shape {list(self.shape)} is not one number. Index or reduce it first.")
        return self.numpy().item()

    def to(self, dtype: object) -> Any:
        """Converts it, or copies it to "cpu"."""
        return self.cpu() if str(dtype) == "cpu" else _eager().converted(self, dtype)

    def reshape(self, *shape: Any) -> "DeviceTensor":
        try:
            outline = np.broadcast_to(False, self.shape).reshape(*shape)
        except (ValueError, TypeError) as error:
            raise OperandError(f"A tensor of shape {list(self.shape)} cannot take that shape: {error}.") from None
        return DeviceTensor(self.lease, outline.shape, self.dtype)

    def clone(self) -> "DeviceTensor":
        return DeviceTensor(self.lease, self.shape, self.dtype)

    view, contiguous, detach = reshape, clone, clone

    def __getitem__(self, key: Any) -> Any:
        return _eager().indexed(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("A DeviceTensor cannot be changed in place. Compile a function that makes the change.")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A DeviceTensor with no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.numel() != 1:
            raise TypeError("Only a DeviceTensor of one integer can stand for an index.")
        return int(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A DeviceTensor cannot be seen from the host without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}{list(self.shape)} on {self.device.name})"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("true_divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operators("matmul")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, ("eq", "ne", "lt", "le", "gt", "ge"))
    __hash__ = object.__hash__
    __neg__, __pos__, __abs__, __invert__ = map(_function, ("neg", "positive", "abs", "bitwise_not"))
    matmul, pow, neg, abs = __matmul__, __pow__, __neg__, __abs__
    maximum, minimum = map(_operator, ("maximum", "minimum"))
    exp, log, sqrt, rsqrt, sin, cos = map(_function, ("exp", "log", "sqrt", "rsqrt", "sin", "cos"))
    tanh, sigmoid, relu, floor, ceil, round = map(_function, ("tanh", "sigmoid", "relu", "floor", "ceil", "round"))
    isnan, isfinite = map(_function, ("isnan", "isfinite"))

    flatten, unflatten, squeeze, unsqueeze = (
        _method("viewed", x) for x in ("flatten", "unflatten", "squeeze", "unsqueeze")
    )
    t, transpose, permute, movedim = (_method("viewed", x) for x in ("t", "transpose", "permute", "movedim"))
    expand, narrow, select = (_method("viewed", x) for x in ("expand", "narrow", "select"))
    chunk, split, unbind = (_method("viewed", x) for x in ("chunk", "split", "unbind"))
    T, mT = (property(_method("viewed", x)) for x in ("T", "mT"))

    sum, mean, any, all = (_method("reduced", x) for x in ("sum", "mean", "any", "all"))
    amax, amin, argmax, argmin = (_method("reduced", x) for x in ("amax", "amin", "argmax", "argmin"))
    max, min = (_method("extreme", x) for x in ("max", "min"))
    softmax, log_softmax = (_method("softmax", x) for x in ("softmax", "log_softmax"))

    def clamp(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else _eager().elementwise("clamp_min", self, min)
        return raised if max is None else _eager().elementwise("clamp_max", raised, max)

    # Last, since some of these names are also those of types.
    half, bfloat16, float, double = map(_conversion, (DType.F16, DType.BF16, DType.F32, DType.F64))
    bool, int, long = map(_conversion, (DType.BOOL, DType.I32, DType.I64))


def upload(tensor: Any, device: int | str | Device | None = None) -> DeviceTensor:
    """Copy a torch tensor, a NumPy array or a DLPack object to a device."""
    name = "The tensor to upload"
    tensor = tensor.torch() if isinstance(tensor, DeviceTensor) and tensor.dtype is DType.BF16 else tensor
    tensor = tensor.numpy() if isinstance(tensor, DeviceTensor) else as_tensor(tensor, name)
    try:
        dtype = DType(dtype_name(tensor))
    except ValueError:
        raise InputError(f"{name} has dtype {dtype_name(tensor)}. Use one of {list(DType)}.") from None
    return on_device(to_storage(tensor, dtype, name), dtype, open_device(device))


def on_device(value: Any, dtype: DType, device: Device) -> DeviceTensor:
    """Any of the runtime's tensors as a new DeviceTensor. They can share a lease, as nothing writes to one twice."""
    if isinstance(value, DeviceTensor):
        return DeviceTensor(value.lease, value.shape, dtype)
    device.ensure_usable()
    array = np.asarray(on_host(value, dtype), STORAGE[dtype], order="C")
    courier = courier_of(device)
    lease = courier.pool.lease(padded(array.nbytes))
    courier.write(Range(lease.buffer, 0, padded(array.nbytes)), [(0, array.reshape(-1).view(np.uint8))])
    return DeviceTensor(lease, array.shape, dtype)


def on_host(value: Any, dtype: DType) -> Array:
    """Any of the runtime's tensors as an array of its storage type, copied only if it is on the device."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, DeviceTensor):
        data = courier_of(value.device).read(Range(value.lease.buffer, 0, value.nbytes))
        return data.view(STORAGE[dtype]).reshape(value.shape)
    return view_of_torch(value, dtype)
