"""Files of arrays as people have them, and the file of results."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import HostValue, Method
from pumice.plan.sizes import size_text
from pumice.plan.tree import Kind, Tree
from pumice.runtime.arrays import Array, to_numpy

_SAFETENSORS_TYPES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4", "U64": "<u8",
    "I64": "<i8", "F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip


def type_text(spec: HostValue) -> str:
    return f"{spec.dtype} number" if spec.number else f"{spec.dtype}[{', '.join(map(size_text, spec.shape))}]"


def _read_safetensors(data: bytes) -> dict[str, Array]:
    arrays = {}
    for name, entry in sorted(safetensors.deserialize(data)):
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name!r} has the dtype {entry['dtype']}")
        array = np.frombuffer(entry["data"], _SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
        arrays[name] = to_numpy(array, DType.BF16) if entry["dtype"] == "BF16" else array
    return arrays


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """By its content, whatever its name. Nothing is ever unpickled."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x93NUMPY"):
            return np.lib.format.read_array(io.BytesIO(data))
        if data.startswith(b"PK"):
            arrays = dict(np.load(io.BytesIO(data)))
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
        elif data[8:9] == b"{":
            return _read_safetensors(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except Exception as error:  # NumPy, zipfile, zlib and safetensors each have their own for a damaged file.
        raise InputError(f"{path} is damaged, or holds something other than numbers: {error}") from None
    raise InputError(f"{path} is not a .npy, .npz or safetensors file. Write one with numpy.save(path, array).")


def output_names(method: Method) -> list[str]:
    """What the model calls each result, such as `logits` or `past.0.key`. Empty where it has only a position."""

    def paths(tree: Tree, path: tuple[str, ...], named: bool) -> Iterator[str]:
        if tree.kind is Kind.LEAF:
            yield ".".join(path) if named else ""
        for number, child in enumerate(tree.children):
            label = tree.keys[number].text if tree.keys else str(number)
            yield from paths(child, (*path, label), named or bool(tree.keys))

    names = list(paths(method.results, (), named=False))
    taken = Counter([*names, *(f"out{number}" for number in range(len(names)))])
    return [name if taken[name] == 1 else "" for name in names]


def npz_bytes(arrays: Mapping[str, Any]) -> memoryview:
    """As `numpy.savez` writes it, but with no date in it, so that equal results give equal files."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array))
    return data.getbuffer()
