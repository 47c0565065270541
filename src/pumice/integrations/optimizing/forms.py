"""Takes a call's arguments and results apart into tensors and numbers, and puts them together again.

Unlike PyTorch's trees, this needs no class to be registered, and it keeps identities: a cache that the model was given
is the one that it returns, and what the model did to it is done to the caller's.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import operator
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn

from pumice.frontend import private
from pumice.frontend.aten.shapes import SYMBOLIC

Form: TypeAlias = tuple[Any, ...]
"""A tag, and what is needed beside the leaves to make the value again. It can be hashed."""

CONSTANTS = (bool, complex, str, bytes, range, types.NoneType, types.EllipsisType, enum.Enum, np.generic, type)
CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]

_TENSOR, _NUMBER = ("tensor",), ("number",)
_CONTAINERS = (list, dict, collections.OrderedDict, types.SimpleNamespace)


class Opaque(Exception):
    """A value cannot be made again from its parts. The message says what it is."""


class Outcome(NamedTuple):
    """What a call returns, and the new contents of those objects among its arguments that it changes."""

    result: Form
    changes: tuple[tuple[int, Form], ...]


def _is_foreign(kind: type) -> bool:
    """Loggers, locks, generators and graphs are no part of a model's settings or state."""
    package = str(kind.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "sympy", "numpy")


def is_plain_object(x: object) -> bool:
    """Whether it is worth looking into, as a configuration or a pipeline is."""
    has_attributes = hasattr(x, "__dict__") or dataclasses.is_dataclass(x)
    return isinstance(x, types.SimpleNamespace | argparse.Namespace) or (not _is_foreign(type(x)) and has_attributes)


@functools.lru_cache(1024)
def _is_transparent(kind: type) -> bool:
    """Whether an instance is nothing but its items and attributes."""
    if issubclass(kind, nn.Module):
        return False
    for base in kind.__mro__[:-1]:
        is_interface = base.__module__ in ("abc", "collections.abc", "typing") or base is collections.UserDict
        has_hidden_state = vars(base).keys() & {"__new__", "__del__"} or vars(base).get("__slots__")
        if base not in _CONTAINERS and not is_interface and (_is_foreign(base) or has_hidden_state):
            return False
    return kind in _CONTAINERS or bool(kind.__dictoffset__)


def _entries(x: Any) -> tuple[Iterable[tuple[Any, Any]], Iterable[tuple[str, Any]]]:
    items = x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list) else ()
    return items, getattr(x, "__dict__", {}).items()


def _held(x: Any) -> list[Any]:
    return [each for pairs in _entries(x) for pair in pairs for each in pair]


class Splitter:
    """`objects` are the tensors and mutable things that it has met, which forms refer to by number."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.objects = list(objects)
        self._numbers = {id(x): number for number, x in enumerate(objects)}
        self._before = {n: _held(x) for n, x in enumerate(objects) if not isinstance(x, torch.Tensor)}

    def form(self, x: Any) -> Form:
        kind: Any = type(x)
        if kind is int or kind is float or kind in SYMBOLIC:
            self.leaves.append(x)
            return _NUMBER
        if isinstance(x, CONSTANTS):
            return ("constant", kind, x)
        if isinstance(x, tuple) and (kind.__module__.partition(".")[0] in ("builtins", "torch") or _is_named(kind)):
            return ("tuple", kind, tuple(map(self.form, x)))
        if id(x) in self._numbers:
            return ("again", self._numbers[id(x)])
        self._numbers[id(x)] = len(self.objects)
        self.objects.append(x)
        if isinstance(x, torch.Tensor):
            if not (kind in (torch.Tensor, nn.Parameter) or private.is_fake(x)) or x.is_nested:
                raise Opaque("a nested tensor" if x.is_nested else f"a {kind.__name__}")
            self.leaves.append(x)
            return _TENSOR
        if not _is_transparent(kind):
            raise Opaque(f"a {kind.__name__}")
        return ("object", kind, self._contents(x))

    def _contents(self, x: Any) -> Form:
        if isinstance(x, dict) and not all(isinstance(key, (int, *CONSTANTS)) for key in x):
            raise Opaque("a dict whose keys are neither names nor integers")
        return tuple(tuple((key, self.form(value)) for key, value in pairs) for pairs in _entries(x))

    def outcome(self, result: Any) -> Outcome:
        """Of a call that was given the objects with which this was made."""

        def has_changed(number: int) -> bool:
            before, now = self._before[number], _held(self.objects[number])
            return len(before) != len(now) or not all(map(operator.is_, before, now))

        form = self.form(result)
        return Outcome(form, tuple((n, self._contents(self.objects[n])) for n in self._before if has_changed(n)))


def _is_named(kind: type) -> bool:
    return hasattr(kind, "_make")


class Joiner:
    """The reverse of a `Splitter`. It numbers the objects alike."""

    def __init__(self, leaves: Iterable[Any], objects: Sequence[Any] = ()) -> None:
        self._leaves = iter(leaves)
        self.objects = list(objects)

    def value(self, form: Form) -> Any:
        match form:
            case ("number",):
                return next(self._leaves)
            case ("tensor",):
                self.objects.append(next(self._leaves))
                return self.objects[-1]
            case ("constant", _, constant):
                return constant
            case ("again", number):
                return self.objects[number]
            case ("tuple", kind, children):
                items = list(map(self.value, children))
                return kind._make(items) if _is_named(kind) else kind(items)
        _, kind, contents = form
        self.objects.append(made := kind.__new__(kind))
        self._fill(made, contents)
        return made

    def result(self, outcome: Outcome) -> Any:
        result = self.value(outcome.result)
        for number, contents in outcome.changes:
            self._fill(self.objects[number], contents)
        return result

    def _fill(self, x: Any, contents: Form) -> None:
        """Past the class's own methods, which have had their say in the trace."""
        items, attributes = ([(key, self.value(form)) for key, form in pairs] for pairs in contents)
        if isinstance(x, list):
            list.__setitem__(x, slice(None), [value for _, value in items])
        elif isinstance(x, dict):
            plain: Any = collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict
            plain.clear(x)
            for key, value in items:
                plain.__setitem__(x, key, value)
        if hasattr(x, "__dict__"):
            vars(x).clear()
            vars(x).update(attributes)
