"""Reads the graph inside a blob of the Vulkan backend."""

from collections.abc import Mapping, Sequence

import torch

from pumice.frontend.pte.flat import F64, I8, I32, I64, U8, U32, U64, Table, damaged, integer, pick, span, too_new
from pumice.frontend.pte.model import Blob, Call, Data, SymbolicInt, TensorValue, Value, ValueList

_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.float16, torch.float32, torch.float64, torch.int64)
_STORED_BY_KEY = 2**64 - 1
_SAME_DTYPE = 127


def read_blob(data: memoryview, options: Mapping[str, bytes]) -> Blob:
    header = bytes(span(data, 4, 4, "a Vulkan blob's tag"))
    if header != b"VH00":
        raise too_new(f"a Vulkan blob is tagged {header!r}, not b'VH00'")
    graph = span(data, integer(data, 10, U32, "a header"), integer(data, 14, U32, "a header"), "a Vulkan graph")
    raw = span(data, integer(data, 18, U32, "a header"), integer(data, 22, U64, "a header"), "a blob's constants")
    tag = bytes(span(graph, 4, 4, "a Vulkan graph's tag"))
    if tag != b"VK00":
        raise too_new(f"a Vulkan graph is tagged {tag!r}, not b'VK00'")
    root = Table.root(graph)
    if (version := root.string(0)) not in ("", "0"):
        raise too_new(f"a Vulkan graph has version {version!r}")
    constants = [_constant(table, raw) for table in root.tables(5)]
    return Blob(
        values=tuple(_value(table, constants) for table in root.tables(2)),
        calls=tuple(Call(call.string(1), call.numbers(2, I32)) for call in root.tables(1)),
        inputs=root.numbers(3, U32),
        outputs=root.numbers(4, U32),
        narrowed=any(options.get("downcast_64_bit", b"\1")),
    )


def _constant(table: Table, raw: memoryview) -> Data:
    offset = table.integer(0, U64)
    return table.string(2) if offset == _STORED_BY_KEY else span(raw, offset, table.integer(1, U64), "a constant")


def _value(table: Table, constants: Sequence[Data]) -> Value:
    match table.integer(0, U8):
        case 1:
            return None
        case 2:
            return table.table(1).integer(0, I64)
        case 3:
            return table.table(1).real(0)
        case 4:
            return bool(table.table(1).integer(0, U8))
        case 5:
            return _tensor(table.table(1), constants)
        case 6:
            return table.table(1).numbers(0, I64)
        case 7:
            return table.table(1).numbers(0, F64)
        case 8:
            return tuple(map(bool, table.table(1).bytes(0)))
        case 9:
            return ValueList(table.table(1).numbers(0, I32))
        case 10:
            return table.table(1).string(0)
        case 11:
            return SymbolicInt()
        case kind:
            raise too_new(f"a Vulkan graph holds a value of kind {kind}")


def _dtype(code: int) -> torch.dtype:
    if not 0 <= code < len(_DTYPES):
        raise too_new(f"a Vulkan graph holds a tensor of dtype {code}")
    return _DTYPES[code]


def _tensor(table: Table, constants: Sequence[Data]) -> TensorValue:
    dtype, sizes, constant = _dtype(table.integer(0, I8)), table.numbers(1, U32), table.integer(2, I32)
    if len(sizes) > 64:
        raise damaged(f"a tensor has {len(sizes)} axes")
    edge = table.integer(6, I8, _SAME_DTYPE)
    halved = dtype == torch.float16 and edge != _SAME_DTYPE and _dtype(edge) == torch.float32
    return TensorValue(
        dtype=torch.float32 if halved else dtype,
        sizes=sizes,
        dim_order=tuple(range(len(sizes))),
        data=pick(constants, constant, "constant") if constant >= 0 else None,
        halved=halved,
    )
