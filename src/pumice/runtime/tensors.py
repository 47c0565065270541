"""Tensors that stay on the device between calls."""

import math
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.steps import padded
from pumice.runtime.arrays import STORAGE, Array, as_tensor, dtype_name, to_numpy, to_storage, to_torch, view_of_torch
from pumice.runtime.courier import courier_of
from pumice.runtime.pool import Lease
from pumice.vulkan import Device, open_device
from pumice.vulkan.memory import Range


class DeviceTensor:
    """A tensor in a device's memory. Any program on that device takes it, and then leaves its results there too."""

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

    def numpy(self) -> Array:
        """A copy on the host."""
        return to_numpy(on_host(self, self.dtype), self.dtype)

    def torch(self) -> Any:
        """A copy on the host."""
        return to_torch(on_host(self, self.dtype), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A DeviceTensor cannot be seen from the host without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}{list(self.shape)} on {self.device.name})"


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
