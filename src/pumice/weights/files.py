"""Tensors that stay in their files, and are mapped as they are read."""

import functools
import hashlib
import json
import math
import os
import pickle
import weakref
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from pumice.errors import FileFormatError, InputError
from pumice.plan.spool import mapped
from pumice.weights.boxes import from_bytes
from pumice.weights.references import Reference

_SAMPLES, _SAMPLE_BYTES = 64, 1024
_SAFETENSORS_TYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64, "F16": torch.float16,
    "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip


class TensorFile:
    """It stays open, so its bytes are still there if another file takes its name.

    Hashing gigabytes takes longer than loading them. So a `stamped` file's tensors are named by where they lie in it,
    and by what the file system says of it. Other tensors are named by their values, like those in memory.
    """

    def __init__(self, path: Path, *, stamped: bool) -> None:
        self.path, self._stamped = path, stamped
        try:
            self.file = path.open("rb")
        except OSError as error:
            raise FileFormatError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
        weakref.finalize(self, self.file.close).atexit = False
        self._status = os.fstat(self.file.fileno())
        self.size = self._status.st_size

    @functools.cached_property
    def stamp(self) -> str:
        """No write leaves the time of the last change as it was. The samples are for clocks that tick slowly."""
        x = self._status
        digest = hashlib.sha256(repr((x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)).encode())
        for start in range(0, self.size, max(self.size // _SAMPLES, _SAMPLE_BYTES)):
            self.file.seek(start)
            digest.update(self.file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def is_unchanged(self) -> bool:
        now = os.fstat(self.file.fileno())
        return (now.st_size, now.st_mtime_ns) == (self._status.st_size, self._status.st_mtime_ns)

    def tensor(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Reference:
        size = math.prod(shape) * dtype.itemsize
        return self.reference(offset, shape, dtype, lambda: from_bytes(mapped(self.file, offset, size), shape, dtype))

    def reference(
        self, where: object, shape: Sequence[int], dtype: torch.dtype, open_tensor: Callable[[], torch.Tensor]
    ) -> Reference:
        if not self._stamped:
            return Reference(tuple(shape), dtype, open_tensor)

        def checked() -> torch.Tensor:
            if not self.is_unchanged():  # Reading past the end of a shortened file would kill the process.
                raise FileFormatError(f"{self.path} has changed since it was loaded, and is needed. Load it again.")
            return open_tensor()

        return _Stamped(tuple(shape), dtype, checked, f"{self.stamp} {where} {list(shape)} {dtype}", self)


@dataclass(frozen=True, eq=False)
class _Stamped(Reference):
    stamp: str
    file: TensorFile

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.stamp.encode()).hexdigest()

    def is_unchanged(self) -> bool:
        return self.file.is_unchanged()


def read_safetensors(path: Path, *, stamped: bool = False) -> dict[str, Reference]:
    """No tensor is read. The library checks the file, but would keep every page that was ever touched."""
    opened = TensorFile(path, stamped=stamped)
    try:
        with safetensors.safe_open(path, "numpy"):
            length = int.from_bytes(opened.file.read(8), "little")
            table = json.loads(opened.file.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        advice = (
            "Download it again." if stamped else "Give the dict that torch.load reads from a checkpoint of PyTorch's."
        )
        raise FileFormatError(f"{path} is not a safetensors file, or is damaged ({error}). {advice}") from None
    table.pop("__metadata__", None)
    found = {}
    for name, entry in table.items():
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise InputError(f"{name} in {path} has the dtype {entry['dtype']}, which Pumice does not read.")
        start = 8 + length + entry["data_offsets"][0]
        found[name] = opened.tensor(start, entry["shape"], _SAFETENSORS_TYPES[entry["dtype"]])
    return found


def read_pickled(path: Path) -> dict[str, Reference]:
    """A state dict from `torch.save`. No code in it is run. Only a file from before PyTorch 1.6 is read whole."""
    opened = TensorFile(path, stamped=True)
    try:
        state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
        tensors = {name: x.detach() for name, x in state.items() if isinstance(x, torch.Tensor)}
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, AttributeError, LookupError) as error:
        raise FileFormatError(
            f"{path} is not a state dict of plain tensors, or is damaged ({type(error).__name__}). Download it again."
        ) from error
    return {name: opened.reference(name, x.shape, x.dtype, x.detach) for name, x in tensors.items()}
