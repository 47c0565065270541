"""All that tracing a module depends on, as one name: its structure, settings, tensors, and the code that would run.

Code is read from the live functions, so one that was patched at run time counts as it is now. PyTorch and Python's own
library are known by their versions. What cannot be described raises `Unwritable`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from pumice import cache
from pumice.frontend.constants.deferred import Deferred
from pumice.weights.codec import Unwritable
from pumice.weights.references import in_memory

_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    Enum,
    torch.dtype,
    torch.device,
    re.Pattern,
    types.NoneType,
)
_CODE = (type, types.FunctionType)
_METHODS = (types.FunctionType, property, staticmethod, classmethod)
_VERSIONED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy"})


def key_of_objects(*objects: object, ignored: Collection[str] = (), versioned: Collection[str] = ()) -> str:
    """Attributes of the `ignored` names make no difference to a trace. `versioned` names more packages to stop at."""
    walk = _Walk(ignored, {*_VERSIONED, *versioned})
    walk.visit(objects)
    while walk.waiting:
        walk.follow(walk.waiting.pop())
    return cache.key(walk.digest.digest(), *map(_stamp, sorted(walk.files)))


def _stamp(path: str) -> str:
    """It covers what the walk does not follow, such as a table of functions."""
    try:
        status = os.stat(path)
    except OSError:  # The code was made from a string.
        return ""
    if status.st_mtime_ns >= cache.STARTED:
        raise Unwritable(f"the code that is running may not be that of {path}")
    return f"{path} {status.st_size} {status.st_mtime_ns}"


class _Walk:
    def __init__(self, ignored: Collection[str], versioned: set[str]) -> None:
        self.digest = hashlib.sha256()
        self.files: set[str] = set()
        self.waiting: list[Any] = []  # Classes and functions, whose chains are too long for recursion.
        self._ignored, self._versioned = ignored, versioned
        self._named = {"forward"}  # By some code that was reached.
        self._unnamed: dict[str, list[Any]] = {}  # Methods that no such code can call, so far.
        self._seen: dict[int, tuple[int, object]] = {}  # The object keeps its id.

    def _note(self, *words: object) -> None:
        self.digest.update(repr(words).encode())

    def _is_versioned(self, module: object) -> bool:
        return not self._versioned.isdisjoint(itertools.accumulate(str(module).split("."), "{}.{}".format))

    def visit(self, x: Any) -> None:
        if isinstance(x, _PLAIN):
            self._note(x)
        elif isinstance(x, tuple | list | set | frozenset | dict):
            self._container(x)
        elif id(x) in self._seen:  # Which things are one and the same matters, as for tied weights.
            self._note("again", self._seen[id(x)][0])
        else:
            self._seen[id(x)] = len(self._seen), x
            self._object(x)

    def _container(self, x: Any) -> None:
        self._note(type(x).__name__, len(x))
        items = x.items() if isinstance(x, dict) else sorted(x, key=repr) if isinstance(x, set | frozenset) else x
        for item in items:
            self.visit(item)

    def _object(self, x: Any) -> None:
        if isinstance(x, Deferred):
            self._note(x.recipe.key)
        elif isinstance(x, torch.Tensor | np.ndarray | np.generic):
            self._note(type(x).__name__, in_memory(torch.as_tensor(x)).digest)
        elif isinstance(x, _CODE):
            self._note(x.__module__, x.__qualname__)
            self.waiting.append(x)
        elif isinstance(x, types.MethodType):
            self.visit((x.__func__, x.__self__))
        elif isinstance(x, functools.partial):
            self.visit((x.func, x.args, x.keywords))
        elif isinstance(x, types.BuiltinFunctionType | types.ModuleType):
            self._note(getattr(x, "__module__", None), x.__name__)
        elif dataclasses.is_dataclass(x) and not hasattr(x, "__dict__"):
            self.visit((type(x), [getattr(x, field.name) for field in dataclasses.fields(x)]))
        elif isinstance(getattr(x, "__dict__", None), dict):
            attributes = {name: value for name, value in vars(x).items() if name not in self._ignored}
            self._note(*attributes)  # Most of a module's are empty tables of hooks.
            self.visit((type(x), {name: y for name, y in attributes.items() if not isinstance(y, dict | set) or y}))
        else:
            raise Unwritable(type(x).__name__)

    def follow(self, x: Any) -> None:
        if isinstance(x, types.FunctionType):
            self._function(x)
        elif self._is_versioned(x.__module__):
            self.visit(vars(x).get("forward"))
        else:
            self.visit(x.__bases__)
            for name, member in vars(x).items():
                if isinstance(member, _METHODS) and name not in self._named and not name.startswith("__"):
                    self._unnamed.setdefault(name, []).append(member)
                else:
                    self._members({name: member})

    def _function(self, x: types.FunctionType) -> None:
        codes = list(_nested(x.__code__))
        for code in codes:
            constants = [each for each in code.co_consts if not isinstance(each, types.CodeType | frozenset)]
            self._note(code.co_code, code.co_names, code.co_firstlineno, constants)
            self.visit([each for each in code.co_consts if isinstance(each, frozenset)])
            for name in (*code.co_names, *(each for each in constants if isinstance(each, str))):
                self._named.add(name)
                for method in self._unnamed.pop(name, ()):
                    self._members({name: method})
        closed = {}
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not bound yet.
                closed[name] = cell.cell_contents
        self._members(closed)  # A decorator's function holds the one that it wraps.
        if not self._is_versioned(x.__globals__.get("__name__")):
            self.files.add(x.__code__.co_filename)
            names = [name for code in codes for name in code.co_names]
            named = {name: x.__globals__[name] for name in names if name in x.__globals__}
            self._members(named | {str(n): value for n, value in enumerate(x.__defaults__ or ())})
            self._members(x.__kwdefaults__ or {})
            for module in (each for each in named.values() if isinstance(each, types.ModuleType)):
                if not self._is_versioned(module.__name__) or module is torch.nn.functional:
                    self._members({name: vars(module)[name] for name in names if name in vars(module)})

    def _members(self, members: Mapping[str, Any]) -> None:
        """Code, numbers and tensors. Other objects there are registries, loggers and the like."""
        for name, member in members.items():
            member = member.fget if isinstance(member, property) else member
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if name not in self._ignored and isinstance(member, (*_PLAIN, *_CODE, torch.Tensor)):
                self.visit((name, member))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
