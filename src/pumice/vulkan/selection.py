"""Choosing a device and opening it."""

import atexit
import contextlib
import ctypes
import os
import threading
import warnings

from pumice.errors import DeviceError, PumiceWarning
from pumice.plan.target import Feature, Target
from pumice.vulkan.adapter import Adapter
from pumice.vulkan.description import KINDS
from pumice.vulkan.device import Device
from pumice.vulkan.features import disabled_features
from pumice.vulkan.instance import NEWEST_VERSION, Instance, install_advice
from pumice.vulkan.results import listed
from pumice.vulkan.validation import validation_requested

_FORKED = (
    "Vulkan was started before this process was forked, and does not survive a fork. Use multiprocessing's "
    '"spawn" start method, or first use Pumice in the child.'
)


class _Registry:
    """What is open. Starting a device takes half a second, and programs can share tensors only on the same one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._adapters: dict[tuple[tuple[int, int], bool], list[Adapter]] = {}
        self._devices: dict[tuple[Adapter, frozenset[Feature]], Device] = {}
        self._forked = False
        self.warned = False  # Python shows a warning once too, but torch.export makes it forget.

    def adapters(self, version: tuple[int, int]) -> list[Adapter]:
        if self._forked:
            raise DeviceError(_FORKED)
        key = (version, validation_requested())
        with self._lock:
            if key not in self._adapters:
                self._adapters[key] = _enumerate(Instance(*key))
            return self._adapters[key]

    def device(self, adapter: Adapter, allowed: frozenset[Feature]) -> Device:
        with self._lock:
            device = self._devices.get((adapter, allowed))
            if device is None or device.failure:
                device = self._devices[adapter, allowed] = Device(adapter, allowed)
            return device

    def after_fork(self) -> None:
        self._forked = bool(self._adapters) or self._lock.locked()
        for device in self._devices.values():
            device.disown(_FORKED)

    def at_exit(self) -> None:
        """Let a daemon thread's work finish and keep it from starting more, before the driver is unloaded."""
        for device in self._devices.values():
            if not device.failure:
                device.failure = "The interpreter is shutting down."
                with contextlib.suppress(DeviceError):
                    device.wait_idle()


_registry = _Registry()
atexit.register(_registry.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_registry.after_fork)


def list_devices() -> list[Adapter]:
    """Every device that Pumice can run on. There is at least one, or this raises a DeviceError."""
    return list(_registry.adapters(NEWEST_VERSION))


def open_device(selector: int | str | Device | None = None, *, only: Target | None = None) -> Device:
    """Open the device with this index or part of a name; by default PUMICE_DEVICE, or else the best GPU.

    With `only`, the device has no feature and no Vulkan version beyond that target's, so that the validation layer
    objects to a kernel that needs more.
    """
    if isinstance(selector, Device):
        if only is None:
            return selector
        selector = selector.adapter.index
    adapters = _registry.adapters(min(only.vulkan, NEWEST_VERSION) if only else NEWEST_VERSION)
    allowed = (only.features if only else frozenset(Feature)) - disabled_features()
    return _registry.device(_choose(adapters, selector), allowed)


def _enumerate(instance: Instance) -> list[Adapter]:
    try:
        handles = listed(instance.api.vkEnumeratePhysicalDevices, ctypes.c_void_p, instance.handle)
    except DeviceError:  # The loader's answer when drivers are installed but none finds its hardware.
        handles = []
    adapters: list[Adapter] = []
    for handle in handles:
        adapter = Adapter(instance, len(adapters), handle)
        if adapter.version >= (1, 1) and adapter.queue_family is not None:
            adapters.append(adapter)
    if not adapters:
        raise DeviceError(f"There is no device with Vulkan 1.1 or newer. {install_advice()}")
    return adapters


def _choose(adapters: list[Adapter], selector: int | str | None) -> Adapter:
    origin = "device="
    if selector is None:
        origin, selector = "PUMICE_DEVICE=", os.environ.get("PUMICE_DEVICE") or None
    matches = adapters if selector is None else _matching(adapters, selector)
    if not matches:
        choices = "; ".join(map(str, adapters))
        raise DeviceError(f"No device matches {origin}{selector!r}. Give an index or part of a name from: {choices}.")
    best = min(matches, key=lambda adapter: (list(KINDS.values()).index(adapter.kind), -adapter.memory))
    if selector is None and best.kind == "software" and not _registry.warned:
        warnings.warn(
            f"No GPU was found, so Pumice runs on the software driver {best.name}, which is slow. Install the GPU's "
            f"Vulkan driver, or set PUMICE_DEVICE={best.index} to choose this one without a warning.",
            PumiceWarning,
            stacklevel=3,
        )
        _registry.warned = True
    return best


def _matching(adapters: list[Adapter], selector: int | str) -> list[Adapter]:
    text = str(selector).strip().lower()
    by_index = [adapter for adapter in adapters if str(adapter.index) == text]
    # "4090" is part of a name; "1" is an index, even when there is no such device.
    if by_index or not isinstance(selector, str) or (text.isdigit() and len(text) < 3):
        return by_index
    return [adapter for adapter in adapters if text in adapter.name.lower()]
