"""A GGUF file's metadata and tensors, checked, with no tensor read."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch

from pumice.errors import FileFormatError
from pumice.weights.files import TensorFile
from pumice.weights.formats import FORMATS, decoded
from pumice.weights.recipes import Recipe, Source
from pumice.weights.references import Reference

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
"""How the files of a split model are named."""

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_LONGEST_ARRAY = 1024  # Longer ones are vocabularies.


@dataclass(frozen=True)
class Contents:
    metadata: dict[str, Any]
    references: dict[str, Reference]  # The tensors as they are stored.
    tensors: dict[str, Recipe]  # And as floats.


def read(path: Path, sibling: Callable[[str], Path | None]) -> Contents:
    """`sibling` finds the other files of a split model by name."""
    readers = [_open(path)]
    if (count := readers[0].metadata().get("split.count", 1)) > 1:
        readers = [_open(part) for part in _parts(path, count, sibling)]
    contents = Contents(readers[0].metadata(), {}, {})
    for reader in readers:
        file = TensorFile(reader.path, stamped=True)
        for x in reader.tensors:
            kind, shape = x.tensor_type.name, x.shape.tolist()[::-1]
            stored = (shape, _FLOATS[kind]) if kind in _FLOATS else (x.data.shape, torch.uint8)
            contents.references[x.name] = reference = file.tensor(x.data_offset, *stored)
            source = Source(reference.shape, reference.dtype, x.name)
            contents.tensors[x.name] = source if kind in _FLOATS else decoded(source, kind, torch.float32)
    return contents


def _parts(path: Path, count: int, sibling: Callable[[str], Path | None]) -> Iterator[Path]:
    if not (match := PART.fullmatch(path.name)):
        raise FileFormatError(
            f"{path} is one of {count} files, but its name does not say which. Name them like "
            f"model-00001-of-{count:05}.gguf."
        )
    for number in range(1, count + 1):
        if not (found := sibling(name := f"{match[1]}-{number:05}-of-{count:05}.gguf")):
            raise FileFormatError(f"{path} is one of {count} files, and {name} is missing. Put it beside that.")
        yield found


def _open(path: Path) -> "_Reader":
    try:
        reader = _Reader(path)
    except OSError as error:
        raise FileFormatError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise FileFormatError(
            f"{path} is cut short or damaged: its header cannot be read ({error}). Download it again."
        ) from error
    if reader.endianess is not gguf.GGUFEndian.LITTLE:
        raise FileFormatError(f"{path} was written for a big-endian machine. Convert it with gguf-convert-endian.")
    return reader


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own makes three arrays for each word of a vocabulary, which takes many seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        try:
            return {name: field.contents() for name, field in self.fields.items() if field.data}
        except ValueError as error:
            raise FileFormatError(f"{self.path} has damaged metadata ({error}). Download it again.") from None

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            data = memoryview(self.data)
            element, count = struct.unpack_from("<IQ", data, start)
            if count > _LONGEST_ARRAY:
                end = start + 12
                if element == gguf.GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from("<Q", data, end)[0]
                else:
                    end += count * self.gguf_scalar_to_np[element]().itemsize
                return end - start, [self.data[start:end]], [], [gguf.GGUFValueType.ARRAY]
        return super()._get_field_parts(start, kind)

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        names = {x.value: x.name for x in gguf.GGMLQuantizationType}
        for field in fields:
            *_, extents, (number,), (offset,) = field.parts
            if (kind := names.get(int(number), f"number {number}")) not in (*_FLOATS, *FORMATS):
                raise FileFormatError(
                    f"{field.name} in {self.path} has the block type {kind}, which Pumice does not read. Use a file "
                    f"that has only {', '.join((*_FLOATS, *FORMATS))}."
                )
            weights, size = gguf.GGML_QUANT_SIZES[int(number)]
            if (end := int(start) + int(offset) + int(extents.prod()) * size // weights) > len(self.data):
                raise FileFormatError(
                    f"{self.path} is cut short: it has {len(self.data):,} bytes, and {field.name} ends at {end:,}. "
                    "Download it again."
                )
        super()._build_tensors(start, fields)
