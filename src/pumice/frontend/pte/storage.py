"""The constants and mutable buffers of a program, from the file itself or from .ptd files beside it."""

import hashlib
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from pumice.errors import FileFormatError
from pumice.frontend.pte.flat import I8, I32, U32, U64, Table, damaged, integer, pick, span, too_new
from pumice.frontend.pte.model import Program, TensorValue
from pumice.frontend.pte.reader import dtype_of, read_segments

_DIGEST = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class _Entry:
    """One item of a .ptd file. Those that a blob owns have no dtype and sizes."""

    file: Path
    content: memoryview
    layout: tuple[torch.dtype, tuple[int, ...]] | None


class Storage:
    """Gives each tensor one name for the whole file, so that methods share it."""

    def __init__(self, path: Path, program: Program) -> None:
        self._path, self._named_data = path, program.named_data
        self._contents: dict[str, memoryview] = {}
        self._names: dict[Hashable, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.state_types: dict[str, TensorValue] = {}

    def constant(self, value: TensorValue) -> str:
        tensor = self._tensor(value)
        identity = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        name = self._names.setdefault(identity, f"constant_{len(self._names)}")
        self.tensors.setdefault(name, tensor)
        return name

    def state(self, identity: Hashable, value: TensorValue) -> str:
        """Name the mutable buffer ``identity``, which starts as zeros if the file has no content for it."""
        label = re.sub(r"\W", "_", value.name, flags=re.ASCII)
        name = self._names.setdefault(("state", identity), f"state_{len(self._names)}_{label}".rstrip("_"))
        if name not in self.tensors:
            self.state_types[name] = value
            self.tensors[name] = zeros(value) if value.data is None else self._tensor(value).contiguous().clone()
        return name

    def _tensor(self, value: TensorValue) -> torch.Tensor:
        if value.numel == 0:
            return zeros(value)
        assert value.data is not None
        content = self._by_key(value.data, value) if isinstance(value.data, str) else value.data
        flat = torch.frombuffer(span(content, 0, value.nbytes, f"a constant {value}"), dtype=value.dtype)
        if flat.data_ptr() % min(value.dtype.itemsize, 8):
            raise damaged(f"a constant {value} is not aligned")
        return from_memory_order(flat, value)

    def _by_key(self, key: str, value: TensorValue) -> memoryview:
        if key not in self._contents:
            content = self._named_data[key] if key in self._named_data else self._external(key, value)
            # The Vulkan backend names each constant by its digest, which makes a checksum of the name.
            if _DIGEST.fullmatch(key) and hashlib.sha256(content).hexdigest() != key:
                raise damaged(f"a constant {value} does not match its checksum")
            self._contents[key] = content
        return self._contents[key]

    def _external(self, key: str, value: TensorValue) -> memoryview:
        own = self._path.with_suffix(".ptd")
        entries = [self._own_file[key]] if key in self._own_file else self._in_other_files(key)
        if not entries:
            raise FileFormatError(
                f"its constant {key!r} is kept in a .ptd file, and none in {self._path.parent} has it. "
                f"Put the .ptd file that was exported with the program beside it, best as {own.name}."
            )
        if any(entry.content != entries[0].content for entry in entries[1:]):
            raise FileFormatError(
                f"{' and '.join(entry.file.name for entry in entries)} differ on its constant {key!r}. "
                f"Rename the one that was exported with the program to {own.name}."
            )
        entry = entries[0]
        if entry.layout is not None and (entry.layout[0] != value.dtype or len(entry.content) < value.nbytes):
            raise FileFormatError(
                f"its constant {key!r} is {value}, but {entry.file.name} has {entry.layout[0]} of sizes "
                f"{entry.layout[1]}. Use the .ptd file that was exported with the program."
            )
        return np.array(entry.content).data

    def _in_other_files(self, key: str) -> list[_Entry]:
        entries = [file[key] for file in self._other_files if key in file]
        # A name such as "linear.weight" in another program's file is that program's weight.
        return [entry for entry in entries if _DIGEST.fullmatch(key) or not entry.file.with_suffix(".pte").exists()]

    @cached_property
    def _own_file(self) -> dict[str, _Entry]:
        own = self._path.with_suffix(".ptd")
        return _read_ptd(own) if own.is_file() else {}

    @cached_property
    def _other_files(self) -> list[dict[str, _Entry]]:
        files = sorted(self._path.parent.glob("*.ptd"))
        return [_read_ptd(file) for file in files if file.is_file() and file.stem != self._path.stem]


def zeros(value: TensorValue) -> torch.Tensor:
    """Zeros that take no memory until they are written, whatever size the file claims."""
    try:
        if value.numel == 0:
            return torch.zeros(value.sizes, dtype=value.dtype)
        return torch.from_numpy(np.zeros(value.nbytes, np.uint8)).view(value.dtype).view(value.sizes).detach()
    except (MemoryError, ValueError, OverflowError, RuntimeError):
        raise damaged(f"a tensor {value} is larger than this machine's memory") from None


def from_memory_order(flat: torch.Tensor, value: TensorValue) -> torch.Tensor:
    """Read elements, given in the order in which they lie in memory, as the tensor ``value``."""
    tensor = flat.reshape([value.sizes[axis] for axis in value.dim_order])
    axes = list(range(len(value.sizes)))
    return tensor if list(value.dim_order) == axes else tensor.permute([value.dim_order.index(a) for a in axes])


def _read_ptd(file: Path) -> dict[str, _Entry]:
    try:
        if file.stat().st_size < 48:
            raise damaged("it is shorter than its header")
        data = np.memmap(file, np.uint8, mode="r").data
        tags = bytes(data[4:12])
        if tags != b"FT01FH01":
            raise too_new(f"it is tagged {tags!r}, not b'FT01FH01'")
        root = Table.root(data)
        if version := root.integer(0, U32):
            raise too_new(f"its schema version is {version}, not 0")
        segments = read_segments(data, integer(data, 32, U64, "the header"), root.tables(1))
        return {
            item.string(0): _Entry(file, pick(segments, item.integer(1, U32), "segment"), _layout(item.optional(2)))
            for item in root.tables(2)
        }
    except OSError as error:
        raise FileFormatError(f"{file.name} cannot be read ({error.strerror}). Check its permissions.") from error
    except FileFormatError as error:
        raise FileFormatError(f"in {file.name} beside it, {error}") from None


def _layout(table: Table | None) -> tuple[torch.dtype, tuple[int, ...]] | None:
    return None if table is None else (dtype_of(table.integer(0, I8)), table.numbers(1, I32))
