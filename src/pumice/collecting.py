"""Keeps Python's garbage collector from going over a large graph again and again while it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 200_000  # Python's own threshold is 700 or 2,000.


@contextmanager
def seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    ours = 0 < usual[0] < _YOUNG_OBJECTS  # Otherwise the collector is off, or another compilation restores it.
    if ours:
        gc.set_threshold(_YOUNG_OBJECTS, *usual[1:])
    try:
        yield
    finally:
        if ours:
            gc.set_threshold(*usual)
