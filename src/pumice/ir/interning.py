"""Hash-consing: equal expressions are one object, so comparing them and sharing their work costs nothing."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any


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
