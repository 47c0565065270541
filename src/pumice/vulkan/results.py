"""Vulkan's result codes as errors, and its two calling idioms."""

import ctypes
from collections.abc import Callable
from typing import Any

from pumice.errors import DeviceError, OutOfMemoryError
from pumice.vulkan import bindings as vk
from pumice.vulkan.ffi import array

MEMORY_ADVICE = (
    "Close programs that are no longer needed, or use smaller inputs. If the weights are not yet in 16 bits or fewer, "
    'precision="fp16" or quantize= shrinks them.'
)
LOST_ADVICE = (
    "Most often the driver's watchdog has reset a GPU that was busy for too long. Load or compile the program again, "
    "with PUMICE_SPLIT=8 (or more) in the environment to make each submission that many times shorter. Or raise the "
    "watchdog's limit: TdrDelay in the Windows registry, amdgpu.lockup_timeout on Linux's command line, or "
    "preempt_timeout_ms (i915) or job_timeout_ms (xe) under /sys/class/drm. If it still happens, run `pumice selftest`."
)
_ADVICE = {
    vk.ERROR_OUT_OF_DEVICE_MEMORY: f"The device is out of memory. {MEMORY_ADVICE}",
    vk.ERROR_OUT_OF_HOST_MEMORY: f"The host is out of memory. {MEMORY_ADVICE}",
    vk.ERROR_DEVICE_LOST: LOST_ADVICE,
}


def check(result: int, action: str) -> None:
    if result < 0:
        advice = _ADVICE.get(result, "Update the GPU's driver, or choose another device (see `pumice devices`).")
        kind = OutOfMemoryError if result == vk.ERROR_OUT_OF_DEVICE_MEMORY else DeviceError
        raise kind(f"Vulkan could not {action} ({vk.RESULTS.get(result, result)}). {advice}")


def create(function: Callable[..., int], parent: Any, info: Any, action: str) -> int:
    """Call a vkCreate... function, and return the handle."""
    handle = ctypes.c_uint64()
    check(function(parent, info, None, ctypes.byref(handle)), action)
    return handle.value


def listed(function: Callable[..., int | None], element: Any, *arguments: Any) -> list[Any]:
    """Call a function that first counts things and then lists them."""
    count = ctypes.c_uint32()
    check(function(*arguments, ctypes.byref(count), None) or 0, "describe its devices")
    items = array(element, [element() for _ in range(count.value)])
    check(function(*arguments, ctypes.byref(count), items) or 0, "describe its devices")
    return list(items[: count.value])
