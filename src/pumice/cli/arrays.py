"""Input files as people have them, and the file of results."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from pumice.cli.text import counted, notice
from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import HostValue, Method
from pumice.plan.sizes import size_text
from pumice.plan.steps import shape_of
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


def _read(path: Path) -> Array | dict[str, Array]:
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


def _converted(array: Array, spec: HostValue, origin: str) -> Any:
    """To the input's dtype where only rounding is lost, as from NumPy's default float64."""
    wanted = np.dtype("float32" if spec.dtype is DType.BF16 else spec.dtype.value)
    problem = f"{origin} holds {array.dtype.name}, but input {spec.name!r} takes {spec.dtype}"
    if array.dtype.kind not in "biuf" + "c" * (wanted.kind == "c"):
        raise InputError(f"{problem}.")
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
    if array.dtype.name != wanted.name:
        lost = np.isfinite(array) & ~np.isfinite(result) if wanted.kind in "fc" else result != array
        if lost.any():
            raise InputError(f"{problem}, which cannot hold its value {array[lost][0]}.")
        notice(f"note: {problem}; converting it.")
    if spec.number and result.size != 1:
        raise InputError(f"Input {spec.name!r} is one number, but {origin} has shape {array.shape}.")
    return result.item() if spec.number else result


def read_inputs(method: Method, files: Sequence[str]) -> list[Any]:
    """A method's inputs from `FILE` or `NAME=FILE` words. Arrays go by name where that is an input's, else in order."""
    specs = {method.values[index].name: method.values[index] for index in method.inputs}
    takes = f"{method.name} takes " + (
        ", ".join(f"{name}: {type_text(spec)}" for name, spec in specs.items()) or "none"
    )
    named: list[tuple[str, str, Array]] = []
    unnamed: list[tuple[str, Array]] = []
    for word in files:
        name, _, path = word.partition("=")
        if name not in specs or not path or Path(word).exists():
            name, path = "", word
        found = _read(Path(path))
        if not isinstance(found, dict):
            found = {name or "arr_0": found}
        elif name and len(found) == 1:
            found = {name: next(iter(found.values()))}
        for key, array in found.items():
            origin = path if len(found) == 1 else f"{key!r} in {path}"
            if key in specs:
                named.append((key, origin, array))
            elif len(found) == 1 or key.rstrip("0123456789") in ("arr_", "in", "input", "input_"):
                unnamed.append((origin, array))
            else:  # To guess from the order of other names could swap two inputs silently.
                notice(f"note: no input is named like {origin}; leaving it out.")
    given = {name: (origin, array) for name, origin, array in named}
    if len(given) != len(named) or len(named) + len(unnamed) != len(specs):
        raise InputError(f"The files give {counted(len(named) + len(unnamed), 'input')}, but {takes}, each once.")
    given |= dict(zip((name for name in specs if name not in given), unnamed, strict=True))
    return [_converted(given[name][1], spec, given[name][0]) for name, spec in specs.items()]


def made_up_inputs(method: Method, sizes: Mapping[str, int]) -> list[Any]:
    """Random floats; and ones for integers, which make sense both as indices and as a mask."""
    random = np.random.default_rng(0)
    numbers = {symbol.value: symbol.scale * sizes[symbol.name] + symbol.shift for symbol in method.symbols}
    inputs = []
    for index in method.inputs:
        spec = method.values[index]
        shape, dtype = shape_of(spec, sizes), "float32" if spec.dtype is DType.BF16 else spec.dtype.value
        array = np.asarray(random.random(shape) if spec.dtype.is_float else np.ones(shape), dtype)
        inputs.append(numbers.get(index, array.item()) if spec.number else array)
    return inputs


def npz_bytes(arrays: Mapping[str, Any]) -> memoryview:
    """As `numpy.savez` writes it, but with no date in it, so that equal results give equal files."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array))
    return data.getbuffer()
