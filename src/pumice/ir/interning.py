"""Hash-consing: equal expressions are one object, so comparing them and sharing their work costs nothing."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any


class Interned(type):
    """A metaclass whose classes return the existing instance when called again with equal arguments."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls._instances: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        cls._lock = threading.RLock()

    def __call__(cls, *args: Hashable) -> Any:
        found = cls._instances.get(args)
        if found is None:
            with cls._lock:
                found = cls._instances.setdefault(args, super().__call__(*args))
        return found


class _CachedProperty:
    """Python 3.11's takes a lock, which costs more than most properties of an expression do."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self._name = function, function.__name__

    def __get__(self, instance: Any, _owner: object = None) -> Any:
        return self if instance is None else instance.__dict__.setdefault(self._name, self._function(instance))


if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:
    cached_property = _CachedProperty
