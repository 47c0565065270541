"""Reads the program in a .pte file. Slot numbers are those of ExecuTorch's ``program.fbs``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pumice.errors import FileFormatError, LoweringError
from pumice.frontend.pte.blob import read_blob
from pumice.frontend.pte.flat import F64, I8, I32, I64, U8, U32, U64, Table, damaged, integer, pick, span, too_new
from pumice.frontend.pte.model import (
    VULKAN,
    Blob,
    Call,
    Data,
    DelegateCall,
    Free,
    Instruction,
    Jump,
    Method,
    Move,
    Program,
    Slot,
    TensorValue,
    Value,
    ValueList,
)

_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}
_LAST_DTYPE = 29


def dtype_of(code: int) -> torch.dtype:
    if code in _DTYPES:
        return _DTYPES[code]
    if 0 <= code <= _LAST_DTYPE:
        raise LoweringError(
            f"a tensor has ExecuTorch's scalar type {code}, a quantized or 8-bit float type that Pumice does not take. "
            "Export the model with ordinary integer and float tensors."
        )
    raise too_new(f"a tensor has scalar type {code}")


def read_segments(data: memoryview, base: int, tables: Sequence[Table]) -> list[memoryview]:
    places = [(table.integer(0, U64), table.integer(1, U64)) for table in tables]
    # An empty segment may be placed past the end of the file.
    return [span(data, base + offset if length else 0, length, "a segment") for offset, length in places]


def read_program(path: Path) -> Program:
    try:
        data = np.fromfile(path, np.uint8).data
    except OSError as error:
        raise FileFormatError(f"the file cannot be read ({error.strerror}). Check its path.") from error
    _check_tag(data)
    flatbuffer, base = data, len(data)
    if bytes(data[8:10]) == b"eh":
        if bytes(data[8:12]) != b"eh00":
            raise too_new(f"its header is tagged {bytes(data[8:12])!r}, not b'eh00'")
        flatbuffer = span(data, 0, integer(data, 16, U64, "the header"), "the program")
        base = integer(data, 24, U64, "the header")
        if integer(data, 12, U32, "the header") >= 32:
            span(data, base, integer(data, 32, U64, "the header"), "the segment area")
    root = Table.root(flatbuffer)
    if version := root.integer(0, U32):
        raise too_new(f"its schema version is {version}, not 0")
    segments = read_segments(data, base, root.tables(4))
    reader = _MethodReader(root, segments)
    methods = tuple(reader.method(table) for table in root.tables(1))
    if len({method.name for method in methods}) < len(methods):
        raise damaged("two methods have the same name")
    return Program(methods, {t.string(0): pick(segments, t.integer(1, U32), "segment") for t in root.tables(7)})


def _check_tag(data: memoryview) -> None:
    tag = bytes(data[4:8])
    if tag == b"ET12":
        return
    if tag.startswith(b"ET") and tag[2:].isdigit():
        raise too_new(f"it is tagged {tag!r}, not b'ET12'")
    if len(data) < 8:
        raise damaged(f"it has only {len(data)} bytes")
    if bytes(data[:23]) == b"version https://git-lfs":
        raise FileFormatError("this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if tag == b"FT01":
        raise FileFormatError("this is a .ptd file of weights. Give the path of the .pte file that goes with it.")
    raise FileFormatError("this is not an ExecuTorch program. Give a .pte file written by `to_executorch()`.")


class _OffsetTable:
    """Where the contents of tensors start within one segment."""

    def __init__(self, table: Table, segments: Sequence[memoryview]) -> None:
        self._segments, self._segment = segments, table.integer(0, U32)
        self.offsets: tuple[int, ...] = table.numbers(1, U64)

    def content(self, number: int, length: int) -> memoryview:
        segment = pick(self._segments, self._segment, "segment")
        return span(segment, pick(self.offsets, number, "constant"), length, "a constant")


class _MethodReader:
    def __init__(self, root: Table, segments: Sequence[memoryview]) -> None:
        self._segments = segments
        self._inline_constants = [table.bytes(0) for table in root.tables(2)]
        self._inline_blobs = [table.bytes(0) for table in root.tables(3)]
        constants = root.optional(5)
        self._constants = _OffsetTable(constants, segments) if constants else None
        self._initial_values = [_OffsetTable(table, segments) for table in root.tables(6)]
        self._blobs: dict[tuple[int, int], Blob] = {}

    def method(self, table: Table) -> Method:
        arenas = table.numbers(8, I64)
        operators = [f"{t.string(0).replace('::', '.')}.{t.string(1) or 'default'}" for t in table.tables(6)]
        delegates = [self._delegate(delegate) for delegate in table.tables(7)]
        chains = table.tables(5)
        if len(chains) != 1:
            raise damaged(f"a method has {len(chains)} chains of instructions")
        trees = table.optional(1)
        return Method(
            name=table.string(0),
            values=tuple(self._value(value, arenas) for value in table.tables(2)),
            instructions=tuple(_instruction(instruction, operators, delegates) for instruction in chains[0].tables(2)),
            inputs=table.numbers(3, I32),
            outputs=table.numbers(4, I32),
            input_tree=trees.string(0) if trees else "",
            output_tree=trees.string(1) if trees else "",
        )

    def _delegate(self, table: Table) -> tuple[str, Blob | None]:
        backend = table.string(0)
        if backend != VULKAN:
            return backend, None
        place = table.table(1).integer(0, I8), table.table(1).integer(1, U32)
        if place not in self._blobs:
            data = pick(pick([self._inline_blobs, self._segments], place[0], "location"), place[1], "blob")
            self._blobs[place] = read_blob(data, {t.string(0): bytes(t.bytes(1)) for t in table.tables(2)})
        return backend, self._blobs[place]

    def _value(self, table: Table, arenas: Sequence[int]) -> Value:
        match table.integer(0, U8):
            case 1:
                return None
            case 2:
                return table.table(1).integer(0, I64)
            case 3:
                return bool(table.table(1).integer(0, U8))
            case 4:
                return table.table(1).real(0)
            case 5:
                return self._tensor(table.table(1), arenas)
            case 6:
                return table.table(1).string(0)
            case 7:
                return ValueList(table.table(1).numbers(0, I64))
            case 8:
                return table.table(1).numbers(0, F64)
            case 9:
                return tuple(map(bool, table.table(1).bytes(0)))
            case 10 | 11:
                return ValueList(table.table(1).numbers(0, I32))
            case kind:
                raise too_new(f"it holds a value of kind {kind}")

    def _tensor(self, table: Table, arenas: Sequence[int]) -> TensorValue:
        dtype, sizes, order = dtype_of(table.integer(0, I8)), table.numbers(2, I32), tuple(table.bytes(3))
        if len(sizes) > 64 or min(sizes, default=0) < 0 or sorted(order) != list(range(len(sizes))):
            raise damaged(f"a tensor has sizes {sizes[:8]} and dim order {order[:8]}")
        if table.integer(1, I32):
            raise too_new("a tensor has a storage offset")
        nbytes = TensorValue(dtype, sizes, order).nbytes
        slot = _slot(table.optional(6), nbytes, arenas)
        extras = table.optional(9)
        name = extras.string(1) if extras else ""
        number = table.integer(5, U32)
        data: Data | None = None
        if extras and extras.integer(2, I8):
            data = name
        elif number and slot:
            which = extras.integer(0, U64) if extras else 0
            data = pick(self._initial_values, which, "table of initial values").content(number, nbytes)
        elif number and self._constants and self._constants.offsets:
            data = self._constants.content(number, nbytes)
        elif number:
            data = pick(self._inline_constants, number, "constant")
        return TensorValue(dtype, sizes, order, bool(table.integer(8, I8)), data, slot, name)


def _slot(table: Table | None, nbytes: int, arenas: Sequence[int]) -> Slot | None:
    if table is None:
        return None
    slot = Slot(table.integer(0, U32), table.integer(1, U32) | table.integer(2, U32) << 32)
    if slot.offset + nbytes > pick(arenas, slot.arena, "arena"):
        raise damaged(f"a tensor of {nbytes} bytes at offset {slot.offset} leaves its arena")
    return slot


def _instruction(table: Table, operators: Sequence[str], delegates: Sequence[tuple[str, Blob | None]]) -> Instruction:
    kind, body = table.integer(0, U8), table.table(1)
    match kind:
        case 1:
            return Call(pick(operators, body.integer(0, I32), "operator"), body.numbers(1, I32))
        case 2:
            return DelegateCall(*pick(delegates, body.integer(0, I32), "delegate"), body.numbers(1, I32))
        case 3:
            return Move(body.integer(0, I32), body.integer(1, I32))
        case 4:
            return Jump(body.integer(0, I32), body.integer(1, I32))
        case 5:
            return Free()
        case _:
            raise too_new(f"it holds an instruction of kind {kind}")
