"""Telling the caller that a value was too large for half precision."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from pumice.errors import PumiceWarning
from pumice.plan.model import Overflow

_LIBRARIES = ("pumice", "torch")  # Under torch.compile, PyTorch stands between the caller and us.
_noted: ContextVar[list[Overflow] | None] = ContextVar("overflows", default=None)


@contextlib.contextmanager
def overflows_noted() -> Iterator[list[Overflow]]:
    """For a caller who will cure them: this thread's overflows are added to the list, and give no warning."""
    found: list[Overflow] = []
    token = _noted.set(found)
    try:
        yield found
    finally:
        _noted.reset(token)


def warn_of_overflow(overflow: Overflow) -> None:
    """The warning belongs to the line that called the program."""
    if (found := _noted.get()) is not None:
        found.append(overflow)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "pumice").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    origin = overflow.origin
    where = " at ".join(filter(None, (origin.op, origin.source))) + (f" (in {origin.module})" if origin.module else "")
    warnings.warn(
        f"{where} has a value that is too large for float16, so the results may be wrong. Compile with "
        f"keep_fp32={list(overflow.keep_fp32)}, or with precision='fp32'.",
        PumiceWarning,
        stacklevel=level,
    )
