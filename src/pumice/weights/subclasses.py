"""Tensor subclasses that wrap plain tensors, as torchao's quantized weights do. A graph reads the plain ones."""

from collections.abc import Iterator
from typing import Any


def is_wrapper(value: Any) -> bool:
    return hasattr(value, "__tensor_flatten__")


def unwrapped(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each part, under a name such as `weight.scale`."""
    if not is_wrapper(value):
        yield name, value
        return
    for part in value.__tensor_flatten__()[0]:
        yield from unwrapped(f"{name}.{part}", getattr(value, part))


def scheme_of(value: Any) -> object:
    """What its parts mean, which tracing has written into the graph."""
    if not is_wrapper(value):
        return None
    parts, settings = value.__tensor_flatten__()
    return type(value), settings, [scheme_of(getattr(value, part)) for part in parts]
