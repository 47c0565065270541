"""Buffers. Each has an allocation of its own: a program packs its tensors into a handful of them."""

import contextlib
import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pumice.errors import DeviceError, OutOfMemoryError
from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device, Resource, memory_limit
from pumice.vulkan.ffi import chain
from pumice.vulkan.results import MEMORY_ADVICE

_LOCAL = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT
_MAPPED = _VISIBLE | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
)
_serials = itertools.count()
_frugal = ContextVar("frugal", default=False)


class Memory(Enum):
    """Where a buffer lives: the property flags to look for, best first."""

    DEVICE = (_LOCAL,)
    SHARED = (_LOCAL | _MAPPED, _MAPPED)  # On the device if the host can reach it there; slow for the host to read.
    HOST = (_MAPPED | _CACHED, _MAPPED)
    # For the host to read, which is many times as fast through its cache. Only this kind may not be coherent.
    READBACK = (_MAPPED | _CACHED, _VISIBLE | _CACHED, _MAPPED)


def device_bytes(device: Device) -> int:
    """The most that this process can hope to hold on a device, what it holds already included."""
    if not device.unified:
        return device.allocated_bytes + device.free_bytes
    properties = device.adapter.memory_properties
    size = sum(int(heap.size) for heap in properties.memoryHeaps[: properties.memoryHeapCount])
    if device.target.software and hasattr(os, "sysconf"):  # Such a driver makes a number up, and grants more.
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(size, memory_limit() or size)


def shared_bytes(device: Device) -> int:
    """How much of the device's own memory the host can write straight into."""
    properties = device.adapter.memory_properties
    heaps = (properties.memoryTypes[index].heapIndex for index in _memory_types(device, _LOCAL | _MAPPED))
    return int(max((properties.memoryHeaps[heap].size for heap in heaps), default=0))


def _memory_types(device: Device, wanted: int) -> list[int]:
    properties = device.adapter.memory_properties
    flags = [memory_type.propertyFlags for memory_type in properties.memoryTypes[: properties.memoryTypeCount]]
    ordinary = _LOCAL | _MAPPED | _CACHED
    matching = [index for index, each in enumerate(flags) if each & wanted == wanted and not each & ~ordinary]
    return sorted(matching, key=lambda index: flags[index].bit_count())


class Buffer(Resource):
    def __init__(self, device: Device, size: int, memory: Memory) -> None:
        super().__init__(device)
        device.ensure_usable()
        if size > device.target.limits.allocation:
            raise DeviceError(
                f"A buffer of {size:,} bytes is needed, and {device.name} allows {device.target.limits.allocation:,}. "
                f"{MEMORY_ADVICE}"
            )
        self.size = size
        self.serial = next(_serials)  # Unlike a handle, it is never used again.
        self.address = 0  # Where the host sees it, if it does.
        self._views: weakref.WeakSet[Foreign] = weakref.WeakSet()
        api = device.api
        usage = _USAGE | (vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT if device.addresses else 0)
        info = vk.BufferCreateInfo(size=size, usage=usage)
        self.handle = device.create(self, "buffer", api.vkCreateBuffer, api.vkDestroyBuffer, chain(info))
        needs = vk.MemoryRequirements()
        api.vkGetBufferMemoryRequirements(device.handle, self.handle, ctypes.byref(needs))
        allocation, flags = allocate(self, needs, memory)
        device.check(api.vkBindBufferMemory(device.handle, self.handle, allocation, 0), "bind memory")
        self.cached, self.coherent = bool(flags & _CACHED), flags & _MAPPED == _MAPPED
        self._allocation = allocation
        if memory is not Memory.DEVICE or (device.unified and self.coherent):
            address = ctypes.c_void_p()
            result = api.vkMapMemory(device.handle, allocation, 0, vk.WHOLE_SIZE, 0, ctypes.byref(address))
            device.check(result, "map memory")
            self.address = address.value or 0

    def view(self, offset: int, size: int, owner: object = None) -> NDArray[np.uint8]:
        """Mapped bytes, as an array that keeps this buffer (or `owner`, which must hold it) from being collected."""
        assert self.address and offset + size <= self.size
        self._views.add(foreign := Foreign(owner or self, self.address + offset, (size,), "|u1"))
        return np.asarray(foreign)

    def invalidate(self) -> None:
        """Drop what the host's cache holds of it, so as to see what the device has written."""
        if not self.coherent:
            self._synchronise(self.device.api.vkInvalidateMappedMemoryRanges)

    def flush(self) -> None:
        """Write out what the host has changed, which could otherwise land on top of the device's next writes."""
        if not self.coherent:
            self._synchronise(self.device.api.vkFlushMappedMemoryRanges)

    def _synchronise(self, function: Callable[..., int]) -> None:
        whole = vk.MappedMemoryRange(memory=self._allocation, size=vk.WHOLE_SIZE)
        self.device.check(function(self.device.handle, 1, chain(whole)), "synchronise mapped memory")

    def close(self) -> None:
        """While an array looks into it, such as one in a traceback, this leaves the buffer to be collected."""
        if not self._views:
            super().close()


class Range(NamedTuple):
    buffer: Buffer
    offset: int
    size: int

    def view(self) -> NDArray[np.uint8]:
        return self.buffer.view(self.offset, self.size)

    def part(self, offset: int, size: int) -> "Range":
        return Range(self.buffer, self.offset + offset, size)


class Foreign:
    """Shows memory that `owner` holds to NumPy."""

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], typestr: str, strides: tuple[int, ...] | None = None
    ) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "typestr": typestr,
            "strides": strides,
        }


@contextlib.contextmanager
def within_budget() -> Iterator[None]:
    """For a caller who can make room. Past its budget a driver may still allocate, but then pages, and crawls."""
    token = _frugal.set(True)
    try:
        yield
    finally:
        _frugal.reset(token)


def _is_affordable(device: Device, size: int, memory: Memory) -> bool:
    if _frugal.get() and (device.unified or memory is Memory.DEVICE):
        return size <= device.free_bytes
    return (limit := memory_limit()) is None or device.allocated_bytes + size <= limit


def allocate(owner: Resource, needs: vk.MemoryRequirements, memory: Memory) -> tuple[int, int]:
    """Memory that lasts as long as its owner, and its property flags."""
    device = owner.device
    properties = device.adapter.memory_properties
    preferences: tuple[int, ...] = memory.value
    if device.unified and memory is Memory.DEVICE:
        # An integrated GPU may set only a little memory aside as its own; the rest is as near.
        preferences = (_LOCAL | _MAPPED, _LOCAL, _MAPPED)
    if not _is_affordable(device, needs.size, memory):
        preferences = ()
    addressable = [vk.MemoryAllocateFlagsInfo(flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)] * device.addresses
    for index in dict.fromkeys(index for wanted in preferences for index in _memory_types(device, wanted)):
        memory_type = properties.memoryTypes[index]
        if not needs.memoryTypeBits >> index & 1 or needs.size > properties.memoryHeaps[memory_type.heapIndex].size:
            continue
        info = vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
        handle = ctypes.c_uint64()
        result = device.api.vkAllocateMemory(device.handle, chain(info, *addressable), None, ctypes.byref(handle))
        if result not in (vk.ERROR_OUT_OF_DEVICE_MEMORY, vk.ERROR_OUT_OF_HOST_MEMORY):
            device.check(result, "allocate memory")
            device.adopt(owner, "allocation", device.api.vkFreeMemory, handle.value, needs.size)
            return handle.value, memory_type.propertyFlags
    owner.close()
    limited = "" if memory_limit() is None else " under PUMICE_MEMORY_MEGABYTES"
    raise OutOfMemoryError(
        f"{device.name} is out of memory: {needs.size / 2**20:,.1f} MiB more are needed, beside the "
        f"{device.allocated_bytes / 2**20:,.1f} MiB that Pumice holds{limited}. {MEMORY_ADVICE}"
    )
