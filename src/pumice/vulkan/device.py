"""An open device, and the lifetime of what is made on it."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from pumice.errors import DeviceError, PumiceError
from pumice.plan.target import Feature
from pumice.vulkan import bindings as vk
from pumice.vulkan import quirks
from pumice.vulkan.adapter import Adapter
from pumice.vulkan.features import ALWAYS, CORE, FLAGS, Provider
from pumice.vulkan.ffi import Struct, array, chain, names
from pumice.vulkan.results import LOST_ADVICE, check, create

_PORTABILITY = "VK_KHR_portability_subset"  # A driver that offers it requires it.


def memory_limit() -> int | None:
    """The most bytes that the user lets Pumice hold on a device."""
    if not (text := os.environ.get("PUMICE_MEMORY_MEGABYTES")):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return int(float(text) * 1e6)
    raise PumiceError(f"PUMICE_MEMORY_MEGABYTES is {text!r}. Set it to a number of megabytes, or unset it.")


class Device:
    """A logical device with one queue. `open_device` makes them, and they last as long as the process."""

    def __init__(self, adapter: Adapter, allowed: frozenset[Feature]) -> None:
        self.adapter = adapter
        self.target = adapter.describe(allowed)
        self.subgroup_sizes = adapter.subgroup_sizes(self.target.features)
        self.group_limits: tuple[int, ...] = tuple(adapter.properties.limits.maxComputeWorkGroupCount)
        self.unified = adapter.kind in ("integrated", "software")  # The host's memory is the device's.
        self.addresses = bool(adapter.read("bufferDeviceAddress"))
        self.prefers_events = quirks.fences_interrupt(self.target.vendor_id)
        self.failure: str | None = None  # Why the device can no longer be used.
        self.queue_lock = threading.RLock()
        self._inherited = False
        self._objects: dict[object, tuple[str, int]] = {}

        self.handle = self._create()
        self.api = vk.Api(functools.partial(adapter.instance.api.vkGetDeviceProcAddr, self.handle))
        self.queue = ctypes.c_void_p()
        self.api.vkGetDeviceQueue(self.handle, adapter.queue_family, 0, ctypes.byref(self.queue))

    def __repr__(self) -> str:
        return f"Device({self.adapter})"

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def allocated_bytes(self) -> int:
        return sum(size for _, size in self._objects.copy().values())

    @property
    def free_bytes(self) -> int:
        """How much more may be allocated within the driver's budget, and within PUMICE_MEMORY_MEGABYTES."""
        held, unused, limit = self.allocated_bytes, self.adapter.unused_memory(), memory_limit()
        free = self.adapter.memory - held if unused is None else unused
        return max(free if limit is None else min(free, limit - held), 0)

    def live_objects(self) -> Counter[str]:
        """How many Vulkan objects of each kind exist, for finding leaks."""
        return Counter(kind for kind, _ in self._objects.copy().values())

    def ensure_usable(self) -> None:
        if self.failure:
            raise DeviceError(self.failure)

    def check(self, result: int, action: str) -> None:
        if result == vk.ERROR_DEVICE_LOST:
            self.failure = f"The device {self.name} was lost. {LOST_ADVICE}"
        check(result, action)

    def create(self, owner: "Resource", kind: str, make: Any, destroy: Any, info: Any) -> int:
        """Call a vkCreate... function, and see that the object goes when its owner does."""
        self.ensure_usable()
        handle = create(make, self.handle, info, f"create a {kind}")
        self.adopt(owner, kind, destroy, handle)
        return handle

    def adopt(self, owner: "Resource", kind: str, destroy: Any, handle: int, size: int = 0) -> None:
        token = object()
        self._objects[token] = (kind, size)
        owner.on_close(functools.partial(self._destroy, token, destroy, handle))

    def _destroy(self, token: object, destroy: Any, handle: int) -> None:
        del self._objects[token]
        if not self._inherited:
            destroy(self.handle, handle, None)

    def wait_idle(self) -> None:
        if not self._inherited:
            with self.queue_lock:
                self.check(self.api.vkQueueWaitIdle(self.queue), "wait for the device")

    def disown(self, reason: str) -> None:
        """In a forked child: the driver's threads did not come along, so it must never be called."""
        self.failure = reason
        self._inherited = True

    def _create(self) -> int | None:
        adapter = self.adapter
        structs: dict[Provider, Struct] = {CORE: CORE.struct()}
        extensions = adapter.extensions & {_PORTABILITY}
        for flags in (*ALWAYS, *(FLAGS[feature] for feature in self.target.features)):
            provider = flags.provider
            if not provider.is_offered(adapter.version, adapter.extensions):
                continue
            if provider.extension and not provider.is_core(adapter.version):
                extensions |= {provider.extension}
            for member in flags.needed + flags.welcome:
                setattr(structs.setdefault(provider, provider.struct()), member, adapter.read(member))
        queue = vk.DeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, queueCount=1, pQueuePriorities=array(ctypes.c_float, [1.0])
        )
        info = vk.DeviceCreateInfo(
            queueCreateInfoCount=1,
            pQueueCreateInfos=ctypes.pointer(queue),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=names(sorted(extensions)),
            pEnabledFeatures=ctypes.pointer(structs.pop(CORE)),
        )
        handle = ctypes.c_void_p()
        linked = chain(info, *structs.values())
        check(
            adapter.instance.api.vkCreateDevice(adapter.handle, linked, None, ctypes.byref(handle)), f"open {self.name}"
        )
        return handle.value


class Resource:
    """Owns Vulkan objects, which are destroyed, newest first, by `close` or on collection.

    No work but its own signal is in flight once a `Stream` has returned or raised, so that is always safe.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._cleanups: list[Callable[[], None]] = []
        self._finalizer = weakref.finalize(self, _run_backwards, self._cleanups)
        # At exit another thread may be in a call, and results may still look into mapped memory.
        self._finalizer.atexit = False

    def on_close(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.append(cleanup)

    def close(self) -> None:
        self._finalizer()


def _run_backwards(cleanups: list[Callable[[], None]]) -> None:
    while cleanups:
        cleanups.pop()()
