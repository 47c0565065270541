"""Programs that do not fit a device together take turns on it."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from pumice.errors import OutOfMemoryError
from pumice.vulkan import Device
from pumice.vulkan.memory import within_budget

T = TypeVar("T")

lock = threading.RLock()
"""Held to trace, load or run a program. Tracing swaps a module's weights, and one call fills a GPU anyway."""


class Tenant(Protocol):
    device: Device

    def leave(self) -> bool:
        """Frees its memory on the device until it is next called. Says whether it had any."""


_clock = itertools.count()
_last_used: weakref.WeakKeyDictionary[Tenant, int] = weakref.WeakKeyDictionary()


def in_turn(tenant: Tenant, action: Callable[[], T]) -> T:
    """Does something that may allocate. If there is no room, those that were used longest ago leave."""
    _last_used[tenant] = next(_clock)
    collected = False
    while True:
        try:
            with within_budget():
                return action()
        except OutOfMemoryError as error:
            message = str(error)  # The traceback holds what the attempt had taken.
        if not collected:  # A model that the user has dropped is in a cycle with its entry points.
            gc.collect()
            collected = True
        elif not _make_room(tenant):
            break
    if tenant.device.unified:  # Its heap's size is only nominal.
        return action()
    raise OutOfMemoryError(message)


def _make_room(tenant: Tenant) -> bool:
    others = [x for x in _last_used if x is not tenant and x.device is tenant.device]
    return any(other.leave() for other in sorted(others, key=_last_used.__getitem__))
