"""Checked access to FlatBuffers. The library trusts its input, so every position is tested here before it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from flatbuffers import encode, number_types
from flatbuffers.table import Table as UncheckedTable

from pumice.errors import FileFormatError

T = TypeVar("T")

I8, U8, U16 = number_types.Int8Flags, number_types.Uint8Flags, number_types.Uint16Flags
I32, U32 = number_types.Int32Flags, number_types.Uint32Flags
I64, U64, F64 = number_types.Int64Flags, number_types.Uint64Flags, number_types.Float64Flags


def damaged(what: str) -> FileFormatError:
    return FileFormatError(f"the file is truncated or corrupt: {what}. Copy or export it again.")


def too_new(what: str) -> FileFormatError:
    return FileFormatError(
        f"{what}, so the file is corrupt or of a newer ExecuTorch schema than Pumice reads. "
        "Upgrade Pumice, or export the model with ExecuTorch 1.6 or earlier."
    )


def span(data: memoryview, offset: int, length: int, what: str) -> memoryview:
    if offset < 0 or offset + length > len(data):
        raise damaged(f"{what} takes bytes {offset} to {offset + length} of {len(data)}")
    return data[offset : offset + length]


def pick(items: Sequence[T], number: int, what: str) -> T:
    if not 0 <= number < len(items):
        raise damaged(f"it refers to {what} {number} of {len(items)}")
    return items[number]


def integer(data: memoryview, offset: int, kind: Any, what: str) -> int:
    return int(encode.Get(kind.packer_type, span(data, offset, kind.bytewidth, what), 0))


class _Buffer:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Vectors of a sound buffer do not overlap. Ones that do could make a small file decode to a huge program.
        self.unread = 2 * len(data)


class Table:
    """A table whose fields are named by slot number."""

    def __init__(self, buffer: _Buffer, position: int) -> None:
        self._buffer, self._position = buffer, position
        vtable = position - integer(buffer.data, position, I32, "a table")
        length = integer(buffer.data, vtable, U16, "a table's layout")
        span(buffer.data, vtable, length + length % 2, "a table's layout")
        self._table = UncheckedTable(buffer.data, position)

    @staticmethod
    def root(data: memoryview) -> Table:
        return Table(_Buffer(data), integer(data, 0, U32, "the root table's position"))

    def _field(self, slot: int) -> int | None:
        offset = self._table.Offset(4 + 2 * slot)
        return self._position + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + integer(self._buffer.data, position, U32, "an offset")

    def _vector(self, slot: int, width: int) -> tuple[int, memoryview]:
        field = self._field(slot)
        if field is None:
            return 0, self._buffer.data[:0]
        start = self._follow(field)
        length = width * integer(self._buffer.data, start, U32, "a vector's length")
        content = span(self._buffer.data, start + 4, length, "a vector")
        self._buffer.unread -= length
        if self._buffer.unread < 0:
            raise damaged("its vectors overlap")
        return start + 4, content

    def integer(self, slot: int, kind: Any, default: int = 0) -> int:
        field = self._field(slot)
        return default if field is None else integer(self._buffer.data, field, kind, "a number")

    def real(self, slot: int) -> float:
        field = self._field(slot)
        if field is None:
            return 0.0
        return float(encode.Get(F64.packer_type, span(self._buffer.data, field, 8, "a number"), 0))

    def bytes(self, slot: int) -> memoryview:
        return self._vector(slot, 1)[1]

    def string(self, slot: int) -> str:
        try:
            return str(self.bytes(slot), "utf-8")
        except UnicodeDecodeError:
            raise damaged("a name is not UTF-8") from None

    def numbers(self, slot: int, kind: Any) -> tuple[Any, ...]:
        content = self._vector(slot, kind.bytewidth)[1]
        return tuple(np.frombuffer(content, number_types.to_numpy_type(kind)).tolist())

    def optional(self, slot: int) -> Table | None:
        field = self._field(slot)
        return None if field is None else Table(self._buffer, self._follow(field))

    def table(self, slot: int) -> Table:
        table = self.optional(slot)
        if table is None:
            raise damaged("a required table is missing")
        return table

    def tables(self, slot: int) -> list[Table]:
        start, content = self._vector(slot, 4)
        return [Table(self._buffer, self._follow(at)) for at in range(start, start + len(content), 4)]
