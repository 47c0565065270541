"""What a module holds, at any depth, so that what tracing does to it can be told and undone."""

import collections
import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from pumice.frontend import private

ABSENT = object()
_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {*_TABLES, "training"}
_HOOKS = frozenset(name for name in _BOOKKEEPING if name.startswith("_forward_"))


@dataclass(frozen=True, eq=False)
class Slot:
    """A place in a dict, a list or an object."""

    path: str
    container: Any
    key: Any
    value: Any  # What was there.

    @property
    def current(self) -> Any:
        if isinstance(self.container, dict):
            return self.container.get(self.key, ABSENT)
        return self.container[self.key] if self.key < len(self.container) else ABSENT


@dataclass(frozen=True, eq=False)
class _Held:
    path: str
    container: Any
    contents: Any  # A shallow copy.
    is_attributes: bool

    def slot(self, key: Any, value: Any) -> Slot:
        path = f"{self.path}.{key}" if self.is_attributes else f"{self.path}[{key!r}]"
        return Slot(path, self.container, key, value)


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self._held: list[_Held] = []
        self._seen: set[int] = set()
        self.loose: list[tuple[str, Any]] = []  # Tensors and arrays that are held other than as parameters or buffers.
        self._visit("self", module)

    @property
    def slots(self) -> Iterator[Slot]:
        for held in self._held:
            yield from (held.slot(key, value) for key, value in _items(held.contents))

    def changes(self) -> Iterator[Slot]:
        """The slots that hold another object now. A list that has grown or shrunk is one change, of no slot's value."""
        for held in self._held:
            old, new = held.contents, held.container
            if old != new if isinstance(old, set) else isinstance(old, list) and len(old) != len(new):
                yield Slot(held.path, {None: new}, None, ABSENT)
                continue
            before, after = dict(_items(old)), dict(_items(new))
            for key in before | after:
                if before.get(key, ABSENT) is not after.get(key, ABSENT):
                    yield held.slot(key, before.get(key, ABSENT))

    def restore(self) -> None:
        for held in self._held:
            old, new = held.contents, held.container
            if isinstance(old, dict):  # Key by key, since a module's own dict must never be empty.
                for key in new.keys() - old.keys():
                    del new[key]
                for key in (key for key, value in old.items() if new.get(key, ABSENT) is not value):
                    new[key] = old[key]
            elif list(map(id, old)) != list(map(id, new)):
                new.clear()
                (new.update if isinstance(new, set) else new.extend)(old)

    def _visit(self, path: str, value: Any, *, registered: bool = False) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self.loose += [] if registered or isinstance(value, nn.Parameter) else [(path, value)]
        elif isinstance(value, tuple):
            for number, item in enumerate(value):
                self._visit(f"{path}[{number}]", item)
        elif isinstance(value, dict | list | set | collections.deque):
            self._hold(path, value, is_attributes=False)
        elif isinstance(value, nn.Module) or is_plain_object(value):
            self._hold(path, vars(value), is_attributes=True, is_module=isinstance(value, nn.Module))

    def _hold(
        self, path: str, container: Any, *, is_attributes: bool, is_module: bool = False, **options: bool
    ) -> None:
        if id(container) in self._seen:
            return
        self._seen.add(id(container))
        kind = dict if isinstance(container, dict) else set if isinstance(container, set) else list
        self._held.append(held := _Held(path, container, kind(container), is_attributes))
        for key, value in _items(held.contents):
            if is_module and key in _TABLES and isinstance(value, dict):
                self._hold(path, value, is_attributes=True, registered=True)
            elif not (is_module and key in _BOOKKEEPING) and not isinstance(value, int | float | str | None):
                self._visit(held.slot(key, value).path, value, **options)


@contextlib.contextmanager
def hooks_kept(module: nn.Module) -> Iterator[None]:
    """A model may install hooks when it first runs, and note that it has. Undoing only the note would double them."""
    tables = (table for x in module.modules() for name, table in vars(x).items() if name in _HOOKS)
    before = [(table, set(table)) for table in tables]
    try:
        yield
    finally:
        for table, keys in before:
            for key in table.keys() - keys:
                del table[key]


def _items(contents: Any) -> Iterator[tuple[Any, Any]]:
    return iter(
        contents.items() if isinstance(contents, dict) else () if isinstance(contents, set) else enumerate(contents)
    )


def is_plain_object(value: Any) -> bool:
    """An instance of a class of the model's, such as a cache. Loggers, locks and graphs are no part of its state."""
    package = str(type(value).__module__).partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "sympy")
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return isinstance(value, types.SimpleNamespace) or (has_attributes and not foreign)


def surroundings(module: nn.Module) -> dict[tuple[int, str], object]:
    """A mark of each global, closed-over variable and class attribute that the module's own functions name."""
    functions = {(type(x), inspect.getattr_static(type(x), "forward")) for x in module.modules()}
    functions |= {(type(x), y) for x in module.modules() for y in vars(x).values() if isinstance(y, types.FunctionType)}
    marks = {}
    for cls, wrapped in functions:
        if isinstance(function := inspect.unwrap(wrapped), types.FunctionType):
            code = function.__code__
            for name in code.co_names:
                marks[id(function.__globals__), name] = _mark(function.__globals__.get(name))
                marks[id(cls), f"{cls.__name__}.{name}"] = _mark(inspect.getattr_static(cls, name, None))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It is not bound yet.
                    marks[id(cell), name] = _mark(cell.cell_contents)
    return marks


def _mark(value: Any) -> object:
    if isinstance(value, dict | list | set):
        return list(map(id, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or private.version(value)
    return repr(value) if isinstance(value, int | float | str) else None


class Contents:
    """The values of a loose tensor or array. Tracing runs some operators on them for real."""

    def __init__(self, held: Any) -> None:
        self._memory = held if isinstance(held, np.ndarray) else held.detach()
        self._values = held.copy() if isinstance(held, np.ndarray) else held.detach().clone()

    @staticmethod
    def can_be_kept(held: Any) -> bool:
        if isinstance(held, np.ndarray):
            return held.flags.writeable
        return type(held) is torch.Tensor and held.layout is torch.strided and not (held.is_meta or held.is_quantized)

    def restore(self) -> bool:
        """Says whether they had changed."""
        if _bytes(self._memory) == _bytes(self._values):
            return False
        with torch.inference_mode():
            self._memory[...] = self._values
        return True


def _bytes(data: Any) -> bytes:
    if isinstance(data, torch.Tensor):
        data = data.cpu().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8).numpy()
    found: bytes = data.tobytes()
    return found
