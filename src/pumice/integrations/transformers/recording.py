"""The hooks by which a `transformers` model collects its own hidden states and attentions.

They do nothing until a model's `forward` asks for those, so they can be traced with it.
"""

import sys

IGNORED = frozenset({"_output_capturing_hooks_installed"})
"""A model sets this when it first needs them."""

_HOME = "transformers.utils.output_capturing"


def _collector() -> object:
    return getattr(sys.modules.get(_HOME), "_active_collector", None)


def is_recorder(hook: object) -> bool:
    """Never, in a release in which it cannot be told whether they are at work."""
    return getattr(hook, "__module__", None) == _HOME and hasattr(_collector(), "get")


def is_recording() -> bool:
    """Whether a `forward` that is running in Python is waiting for what they collect."""
    get = getattr(_collector(), "get", None)
    return bool(get and get())
