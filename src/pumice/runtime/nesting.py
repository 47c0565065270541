"""Taking a call's arguments apart, and putting its results together, as a `Tree` says."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pumice.errors import InputError, PumiceWarning
from pumice.plan.tree import Kind, Literal, LiteralKind, Tree


class Record(dict[Any, Any]):
    """Stands in for a result's class that this process has not imported. Fields go by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(map(repr, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return self.to_tuple()[key]
        raise KeyError(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class TupleRecord(tuple[Any, ...]):
    """The same for a named tuple, which must unpack into its values."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(self._fields)}")
        return self[self._fields.index(name)]


class Parameters:
    """Matches a call's arguments, given by position or by name, to the leaves of a CALL tree."""

    def __init__(self, tree: Tree, method: str) -> None:
        positional, keywords = tree.children
        names = [key.text for key in tree.keys]
        count = len(positional.children)
        compiled = [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
        self._method = method
        self._by_position = compiled + names[count:]
        self._trees = dict(zip(compiled, positional.children, strict=True)) | _by_key(keywords)
        # What the example left at its default is a constant of the program like any other.
        defaults = _by_key(tree.defaults) if tree.defaults else {}
        self._unused = {name: default for name, default in defaults.items() if name not in self._trees}
        self._overridden = {name for name, default in defaults.items() if self._trees.get(name, default) != default}
        # The usual call needs no matching: only tensors, and all by position.
        flat = all(child.kind is Kind.LEAF for child in self._trees.values())
        self._flat = len(self._trees) if flat and list(self._trees) == self._by_position[: len(self._trees)] else -1

    def leaves(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if len(args) == self._flat and not kwargs:
            return args
        given = self._named(args, kwargs)
        leaves: list[Any] = []
        for name, value in given.items():
            if name in self._unused:
                _flatten(self._unused[name], value, name, leaves)
            elif name not in self._trees:
                raise self._mismatch(f"was given {name!r}, which it was not compiled with")
        for name, tree in self._trees.items():
            if name in given:
                _flatten(tree, given[name], name, leaves)
            elif tree.leaves:  # Constants are part of the program, so they need not be repeated.
                raise self._mismatch(f"was not given {name!r}")
            elif name in self._overridden:
                self._overridden.discard(name)
                message = f"{name!r} was left out, so it is as in the example inputs, and not at the model's default."
                warnings.warn(f"{message} Pass it, or compile without it.", PumiceWarning, stacklevel=3)
        return leaves

    def _named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._by_position, args, strict=False))
        if len(args) > len(given):
            by_name = ", ".join(name for name in self._trees if name not in self._by_position)
            detail = f", though it takes {by_name} only by name" if by_name else ""
            raise self._mismatch(f"was given {len(args)} positional arguments{detail}")
        for name, value in kwargs.items():
            if name in given:
                raise self._mismatch(f"was given {name!r} twice")
            given[name] = value
        return given

    def _mismatch(self, problem: str) -> InputError:
        count = len(self._trees)
        takes = f"{count} argument{'' if count == 1 else 's'} ({', '.join(self._trees)})"
        return InputError(f"{self._method} takes {takes}, but {problem}.")


def _by_key(tree: Tree) -> dict[str, Tree]:
    return {key.text: child for key, child in zip(tree.keys, tree.children, strict=True)}


def _flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind is Kind.LEAF:
        leaves.append(value)
    elif tree.literal:
        if not _is_same(tree.literal, value):
            constant = Literal.of(value)
            raise InputError(
                f"Input {path!r} was fixed at {tree.literal} when the program was compiled, but is "
                f"{constant or f'a {type(value).__name__}'}. Compile it again with that among the example inputs"
                f"{', or have the model take a tensor there' if constant else ''}."
            )
    else:
        labels = [str(key) for key in tree.keys] or range(len(tree.children))
        for child, label, item in zip(tree.children, labels, _items(tree, value, path), strict=True):
            _flatten(child, item, f"{path}[{label}]", leaves)


def _is_same(literal: Literal, value: Any) -> bool:
    given = Literal.of(value.item() if isinstance(value, np.generic) else value)
    if given and (literal.kind, given.kind) == (LiteralKind.FLOAT, LiteralKind.INT):
        return bool(literal.value() == given.value())
    return given == literal


def _items(tree: Tree, value: Any, path: str) -> Sequence[Any]:
    if tree.codec and (items := tree.codec.split(value)) is not None:
        return items
    keys = [key.value() for key in tree.keys]
    count = len(tree.children)
    if tree.kind in (Kind.TUPLE, Kind.LIST, Kind.NAMED_TUPLE):
        if isinstance(value, tuple | list) and len(value) == count:
            return value
        wanted = f"a tuple or list of {count}"
    elif tree.kind is Kind.OBJECT:
        wanted = f"a {tree.class_name} like the one it was compiled with"
    else:
        fields = _fields(value, keys)
        if fields is not None and fields.keys() == set(keys):
            return [fields[key] for key in keys]
        wanted = f"a {tree.class_name or 'dict'} with exactly {keys}"
    found = type(value).__name__
    if isinstance(value, Mapping | tuple | list):
        found += f" with {list(value)}" if isinstance(value, Mapping) else f" of {len(value)}"
    raise InputError(f"Input {path!r} must be {wanted}, not a {found}.")


def _fields(value: Any, keys: Sequence[Any]) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {name: item for name, item in fields.items() if name in keys or item is not None}
    return None


def builder(tree: Tree) -> Callable[[Iterator[Any]], Any]:
    """A function that makes the tree's value from its leaves."""
    if tree.kind is Kind.LEAF:
        return next
    if literal := tree.literal:
        return lambda leaves: literal.value()
    children = [builder(child) for child in tree.children]
    join = _joiner(tree)
    return lambda leaves: join([child(leaves) for child in children])


def _joiner(tree: Tree) -> Callable[[list[Any]], Any]:
    if tree.codec:
        return tree.codec.join
    if tree.kind in (Kind.TUPLE, Kind.CALL):
        return tuple
    if tree.kind is Kind.LIST:
        return list
    if tree.kind is Kind.OBJECT:
        return lambda items: Record(enumerate(items))
    keys = tuple(key.value() for key in tree.keys)
    if tree.kind is Kind.DICT:
        return lambda items: dict(zip(keys, items, strict=True))
    make = _named_tuple if tree.kind is Kind.NAMED_TUPLE else _record
    return lambda items: make(_imported_class(tree.class_name), keys, items)


def _imported_class(name: str) -> type | None:
    """A file never causes an import, not even through a module that loads its attributes lazily."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _named_tuple(cls: Any, keys: tuple[str, ...], items: list[Any]) -> Any:
    if cls and issubclass(cls, tuple) and getattr(cls, "__match_args__", None) == keys:
        if hasattr(cls, "_fields"):
            return tuple.__new__(cls, items)
        if cls.__module__ == "torch.return_types":
            return cls(items)
    record = TupleRecord(items)
    record._fields = keys
    return record


def _record(cls: Any, keys: tuple[Any, ...], items: list[Any]) -> Any:
    """A class's constructor runs only if this process has registered it with PyTorch as a plain holder of tensors."""
    fields = dict(zip(keys, items, strict=True))
    registry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", ())
    if cls in registry and dataclasses.is_dataclass(cls):
        absent = {field.name: None for field in dataclasses.fields(cls) if field.init}
        if fields.keys() <= absent.keys():
            return cls(**(absent | fields))  # type: ignore[operator]
    return Record(fields)
