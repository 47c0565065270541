"""Which array of the command line goes to which of a method's inputs."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pumice.cli.arrays import read_arrays, type_text
from pumice.cli.text import counted, notice
from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import HostValue, Method
from pumice.plan.steps import shape_of
from pumice.runtime.arrays import Array

_NUMBERED = re.compile(r"(?:arr_|in|input|input_)([0-9]*)")


class _Given(NamedTuple):
    array: Array
    origin: str  # Where it is from, for messages.
    input: str = ""  # Where it goes, if it says.
    labels: tuple[str, ...] = ()  # If not, what its file and the array itself are called.


def read_inputs(method: Method, words: Sequence[str]) -> list[Any]:
    """A method's inputs from `FILE` or `NAME=FILE` words. Arrays go by name where that is an input's, else in order."""
    specs = {method.values[index].name: method.values[index] for index in method.inputs}
    found = [given for word in words for given in _arrays_of(word, specs)]
    named = {given.input: given for given in found if given.input}
    unnamed = [given for given in found if not given.input]
    if not len(found) == len(named) + len(unnamed) == len(specs):
        takes = ", ".join(f"{name}: {type_text(spec)}" for name, spec in specs.items()) or "none"
        counts = Counter(given.input for given in found if given.input)
        twice = [f"{name!r} {count} times" for name, count in counts.items() if count > 1]
        gives = " and ".join(twice) or counted(len(found), "input")
        raise InputError(f"The files give {gives}, but {method.name} takes {takes}, each once.")
    in_order = dict(zip((name for name in specs if name not in named), unnamed, strict=True))
    _warn_of_a_slip(in_order, specs)
    chosen = named | in_order
    return [_converted(chosen[name].array, spec, chosen[name].origin) for name, spec in specs.items()]


def _arrays_of(word: str, inputs: Collection[str]) -> Iterator[_Given]:
    name, _, path = word.partition("=")
    if name not in inputs or not path or Path(word).exists():
        if path and not Path(word).exists() and Path(path).exists():
            raise InputError(f"{word} names no input. They are: {', '.join(inputs) or 'none'}.")
        name, path = "", word
    found = read_arrays(Path(path))
    arrays = _without_echo(found, inputs) if isinstance(found, dict) else {"": found}
    if len(arrays) == 1:
        ((key, array),) = arrays.items()
        yield _Given(array, path, name or (key if key in inputs else ""), (Path(path).stem, key))
        return
    numbers = {key: int(match[1] or -1) for key in arrays if (match := _NUMBERED.fullmatch(key))}
    # Export renames a parameter `input` to `input_1`. The second array of a numbered series is not meant for it.
    series = numbers.keys() if len(arrays) == len(inputs) and arrays.keys() == numbers.keys() else ()
    by_name = set(inputs) if not series or series == set(inputs) else set()
    for key in sorted(arrays, key=lambda key: numbers.get(key, 0)):
        origin = f"{key!r} in {path}"
        if key in by_name:
            yield _Given(arrays[key], origin, key)
        elif key in numbers:
            yield _Given(arrays[key], origin, labels=("", key))
        else:  # To guess from the order of other names could swap two inputs silently.
            notice(f"note: no input is named like {origin}; leaving it out.")


def _without_echo(arrays: dict[str, Array], inputs: Collection[str]) -> dict[str, Array]:
    """`pumice run` writes a model's only result as out0 and under its own name, which is still one array."""
    if len(arrays) == 2 and "out0" in arrays and "out0" not in inputs:
        first, second = arrays.values()
        if first.shape == second.shape and first.tobytes() == second.tobytes():
            return {key: array for key, array in arrays.items() if key != "out0"}
    return arrays


def _warn_of_a_slip(in_order: Mapping[str, _Given], inputs: Collection[str]) -> None:
    """Files go in the order given, even if their names suggest another, as a shell's x1 x10 x2 do."""
    misnamed = [name for name, given in in_order.items() if given.labels[0] in inputs and given.labels[0] != name]
    disordered = [
        name
        for pair in itertools.pairwise(in_order)
        if any(map(_follows, *(in_order[name].labels for name in pair)))
        for name in pair
    ]
    if doubtful := dict.fromkeys(misnamed + disordered):
        places = ", ".join(f"{in_order[name].origin} goes to {name!r}" for name in doubtful)
        notice(f"warning: files are taken in the order given, so {places}. Write NAME=FILE to choose by name.")


def _follows(first: str, second: str) -> bool:
    """Whether two labels differ only in a number, and the first has the greater."""
    a, b = (re.fullmatch(r"(.*?)([0-9]+)", label) for label in (first, second))
    return bool(a and b and a[1] == b[1] and a[1] != "arr_" and int(a[2]) > int(b[2]))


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
