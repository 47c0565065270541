"""Between the caller's tensors and bytes. PyTorch is used only if the caller has imported it.

Inside the runtime, a tensor on the host is a NumPy array (of uint16, for bfloat16), or a contiguous torch tensor, which
is read through its address because that is several microseconds quicker than making an array of it.
"""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.vulkan.memory import Foreign

Array: TypeAlias = NDArray[Any]

STORAGE = {dtype: np.dtype("uint16" if dtype is DType.BF16 else dtype.value) for dtype in DType}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if is_torch(value) else str(value.dtype.name)


def as_tensor(value: Any, name: str) -> Any:
    """A torch tensor on the CPU, or a NumPy array, that shares the value's memory."""
    if is_torch(value):
        _check_torch(value, name)
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array, whose mask would be lost. Call .filled() on it.")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(
            f"{name} must be a torch tensor or a NumPy array, not {type(value).__name__}. "
            "Make one with torch.tensor(...) or np.array(...)."
        )
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read through DLPack ({error}). Move it to the CPU first.") from error


def _check_torch(tensor: Any, name: str) -> None:
    if not tensor.is_cpu:
        raise InputError(f"{name} is on the device {tensor.device}. Call .cpu() on it.")
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        raise InputError(f"{name} is sparse or nested. Call .to_dense() or .to_padded_tensor() on it.")
    try:
        has_data = tensor.data_ptr() or not tensor.numel()
    except RuntimeError:
        has_data = False
    if not has_data:
        raise InputError(f"{name} is a {type(tensor).__name__} with no data of its own. Pass a plain tensor.")


def to_storage(tensor: Any, dtype: DType, name: str) -> Array:
    """The result of `as_tensor` as an array of `STORAGE[dtype]`, in any byte order and with any strides."""
    found = dtype_name(tensor)
    if is_torch(tensor):
        if found == dtype.value:
            return view_of_torch(tensor.resolve_conj().resolve_neg(), dtype)
        advice = f".to(torch.{dtype})"
    elif found == dtype.value:
        return tensor.view(STORAGE[dtype]) if dtype is DType.BF16 else tensor  # type: ignore[no-any-return]
    elif dtype is DType.BF16 and found == "float32":
        return _round_to_bfloat16(tensor)
    else:
        advice = f".astype(np.{DType.F32 if dtype is DType.BF16 else dtype})"
    raise InputError(f"{name} has dtype {found}, but the program takes {dtype}. Call {advice} on it.")


def view_of_torch(tensor: Any, dtype: DType) -> Array:
    """Unlike `.numpy()`, this takes bfloat16 and tensors that need gradients, and leaves the tensor resizable."""
    if not tensor.numel():
        return np.empty(tensor.shape, STORAGE[dtype])
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return np.asarray(Foreign(tensor, tensor.data_ptr(), tuple(tensor.shape), STORAGE[dtype].str, strides))


def to_torch(array: Array, dtype: DType) -> Any:
    """Shares the array's memory."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype is DType.BF16 else tensor


def to_numpy(array: Array, dtype: DType) -> Array:
    """NumPy has no bfloat16, so float32, which holds it exactly, stands for it."""
    if dtype is not DType.BF16:
        return array
    bits = array.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def _round_to_bfloat16(array: Array) -> Array:
    bits = np.atleast_1d(array.astype(np.float32)).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16).reshape(array.shape)
