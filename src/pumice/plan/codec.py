"""Plans and targets as JSON. The dataclasses are the schema: the reader takes exactly what their annotations say."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pumice.errors import FileFormatError
from pumice.plan.sizes import Size, SizeOp, SizeOperator

T = TypeVar("T")
Reader: TypeAlias = Callable[[Any], Any]

MAX_DEPTH = 96
"""How deeply the JSON may nest. That bounds size expressions and argument trees."""

_OPERATORS = typing.get_args(SizeOperator)
_size_op = functools.lru_cache(4096)(SizeOp)  # Most of a dynamic plan is the same few expressions.
_SIZE_MEMBERS = frozenset(typing.get_args(Size))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class _Mismatch(Exception):
    def __init__(self, wanted: str, found: object) -> None:
        super().__init__(f"should be {wanted}, but is {found!r:.60}")
        self.path = ""


def to_json(value: object) -> str:
    return json.dumps(_encode(value), separators=(",", ":"))


def from_json(cls: type[T], text: str | bytes) -> T:
    """Raises FileFormatError, with the path to what is wrong."""
    try:
        hint: Any = cls
        return typing.cast(T, _reader(hint)(parse_json(text)))
    except _Mismatch as mismatch:
        raise FileFormatError(f"{cls.__name__.lower()}{mismatch.path} {mismatch}") from None


def parse_json(text: str | bytes) -> Any:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if nesting_depth(data) > MAX_DEPTH:
        raise FileFormatError(f"its JSON nests more than {MAX_DEPTH} deep")
    try:
        return json.loads(data.decode())
    except ValueError as error:
        raise FileFormatError(f"its JSON is invalid ({error})") from None


def nesting_depth(data: bytes) -> int:
    """Found without recursion, which a deep enough document would overflow."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = np.frombuffer(b"".join(marks.replace(b'""', b"").split(b'"')[::2]), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(np.where(opens, 1, -1)).max(initial=0))


def _saved_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.compare]


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, SizeOp):
        return [value.op, *map(_encode, value.operands)]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, frozenset | set):
        return sorted(map(_encode, value))
    return {field.name: _encode(getattr(value, field.name)) for field in _saved_fields(value)}


@functools.cache
def _reader(hint: Any) -> Reader:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _union_reader(frozenset(members))
    if origin is frozenset:
        read_all = _sequence_reader(members[0])
        return lambda data: frozenset(read_all(data))
    if origin is tuple:
        if members[-1] is Ellipsis:
            return _sequence_reader(members[0])
        assert len(set(members)) == 1
        return _sequence_reader(members[0], len(members))
    if issubclass(hint, Enum):
        return functools.partial(_read_enum, {member.value: member for member in hint})
    if dataclasses.is_dataclass(hint):
        return _RecordReader(hint)
    return {int: _read_integer, str: _read_string, bool: _read_boolean}[hint]


def _read_integer(data: Any) -> int:
    if type(data) is not int or not -(1 << 63) <= data < 1 << 63:
        raise _Mismatch("a 64-bit integer", data)
    return data


def _read_string(data: Any) -> str:
    if type(data) is not str:
        raise _Mismatch("a string", data)
    return data


def _read_boolean(data: Any) -> bool:
    if type(data) is not bool:
        raise _Mismatch("true or false", data)
    return data


def _read_enum(members: dict[str, Enum], data: Any) -> Enum:
    if type(data) is not str or data not in members:
        raise _Mismatch(f"one of {', '.join(members)}", data)
    return members[data]


def _read_size(data: Any) -> Size:
    if type(data) is str:
        return data
    if type(data) is not list:
        return _read_integer(data)
    if len(data) < 3 or data[0] not in _OPERATORS:
        raise _Mismatch(f"one of {', '.join(_OPERATORS)} with two or more operands", data)
    return _size_op(data[0], tuple(map(_read_size, data[1:])))


def _sequence_reader(hint: Any, length: int | None = None) -> Reader:
    read_item = _reader(hint)

    def read(data: Any) -> tuple[Any, ...]:
        if type(data) is not list or length not in (None, len(data)):
            raise _Mismatch("a list" if length is None else f"a list of {length}", data)
        items: list[Any] = []
        try:
            for item in data:
                items.append(read_item(item))
        except _Mismatch as mismatch:
            mismatch.path = f"[{len(items)}]{mismatch.path}"
            raise
        return tuple(items)

    return read


def _union_reader(members: frozenset[Any]) -> Reader:
    if types.NoneType in members:
        read_present = _union_reader(members - {types.NoneType})
        return lambda data: None if data is None else read_present(data)
    if members == _SIZE_MEMBERS:
        return _read_size
    if len(members) == 1:
        return _reader(*members)
    choices = [_RecordReader(member) for member in sorted(members, key=lambda member: member.__name__)]

    def read(data: Any) -> Any:  # Records are told apart by their fields.
        return max(choices, key=lambda choice: len(choice.names & set(data)) if type(data) is dict else 0)(data)

    return read


class _RecordReader:
    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self.names = {field.name for field in _saved_fields(cls)}
        missing = dataclasses.MISSING
        self._required = {f.name for f in _saved_fields(cls) if f.default is missing and f.default_factory is missing}

    @functools.cached_property
    def _readers(self) -> dict[str, Reader]:
        """Made on first use, because a tree's fields refer to trees."""
        hints = typing.get_type_hints(self._cls)
        return {name: _reader(hints[name]) for name in self.names}

    def __call__(self, data: Any) -> Any:
        if type(data) is not dict:
            raise _Mismatch("an object", data)
        if not self._required <= data.keys() <= self.names:
            unknown, absent = sorted(data.keys() - self.names), sorted(self._required - data.keys())
            raise _Mismatch(f"an object without {unknown}" if unknown else f"an object with {absent}", list(data))
        readers, fields, name = self._readers, {}, ""
        try:
            for name, item in data.items():
                fields[name] = readers[name](item)
        except _Mismatch as mismatch:
            mismatch.path = f".{name}{mismatch.path}"
            raise
        return self._cls(**fields)
