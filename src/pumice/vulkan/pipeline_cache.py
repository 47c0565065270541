"""A driver's compiled kernels, kept on disk. A missing, damaged or unwritable cache only costs time."""

import ctypes
from collections.abc import Sequence

from pumice import cache
from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device, Resource
from pumice.vulkan.ffi import chain

_EMPTY = 32  # Bytes in the header, which is all that a driver without a cache writes.


class PipelineCache(Resource):
    """One entry for each driver and set of modules, so that loading a program reads no other program's kernels."""

    def __init__(self, device: Device, modules: Sequence[str] | None) -> None:
        super().__init__(device)
        self._key = None if modules is None else _key(device, modules)
        stored = (cache.read("pipelines", self._key) if self._key else None) or b""
        self._is_stored = bool(stored)
        data = ctypes.create_string_buffer(stored)
        info = vk.PipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=ctypes.addressof(data))
        api = device.api
        self.handle = device.create(
            self, "pipeline cache", api.vkCreatePipelineCache, api.vkDestroyPipelineCache, chain(info)
        )

    def save(self) -> None:
        if self._key is None or self._is_stored:
            return
        fetch, size = self.device.api.vkGetPipelineCacheData, ctypes.c_size_t()
        if fetch(self.device.handle, self.handle, ctypes.byref(size), None) != vk.SUCCESS or size.value <= _EMPTY:
            return
        data = ctypes.create_string_buffer(size.value)
        if fetch(self.device.handle, self.handle, ctypes.byref(size), data) == vk.SUCCESS:
            cache.write("pipelines", self._key, data.raw[: size.value])


def _key(device: Device, modules: Sequence[str]) -> str:
    properties = device.adapter.properties
    driver = f"{properties.vendorID} {properties.deviceID} {properties.driverVersion}"
    features = sorted(feature.name for feature in device.target.features)
    return cache.key(driver, bytes(properties.pipelineCacheUUID), *features, *sorted(modules))
