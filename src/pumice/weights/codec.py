"""A compilation as bytes, and back. They hold no weight, and reading them runs no code."""

import dataclasses
import json
import zlib
from typing import Any

import numpy as np
import torch

from pumice.plan.codec import from_json, to_json
from pumice.plan.model import Blob, Plan
from pumice.weights.binding import Compiled, State
from pumice.weights.boxes import as_bytes, from_bytes
from pumice.weights.questions import Assumption
from pumice.weights.recipes import Literal, Reads, Recipe, Source, Step, ancestry

_RECORDS = {cls.__name__: cls for cls in (Source, Literal, Step, Assumption, State)}
_LENGTH_BYTES = 8


class Unwritable(Exception):
    """Something has no faithful description."""


def to_bytes(compiled: Compiled) -> bytes:
    writer = _Writer()
    contents = {
        "plans": [to_json(plan) for plan in compiled.plans],
        "kernels": {name: writer.blob(data) for name, data in compiled.kernels.items()},
        "recipes": {key: writer.value(recipe) for key, recipe in compiled.recipes.items()},
        "assumptions": writer.value(compiled.assumptions),
        "states": writer.value(compiled.states),
        "carried": {name: writer.value(recipe) for name, recipe in compiled.carried.items()},
        "steps": writer.recipes,
    }
    text = json.dumps(contents, separators=(",", ":")).encode()
    return zlib.compress(len(text).to_bytes(_LENGTH_BYTES, "little") + text + writer.data, 1)


def from_entry(entry: bytes) -> Compiled:
    """Trees come back without their codecs."""
    data = zlib.decompress(entry)
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    contents, reader = json.loads(data[_LENGTH_BYTES:end]), _Reader(np.frombuffer(data, np.uint8, offset=end))
    for recipe in contents["steps"]:
        reader.recipes.append(reader.value(recipe))
    return Compiled(
        tuple(from_json(Plan, plan) for plan in contents["plans"]),
        {name: reader.blob(*place) for name, place in contents["kernels"].items()},
        {key: reader.value(recipe) for key, recipe in contents["recipes"].items()},
        reader.value(contents["assumptions"]),
        reader.value(contents["states"]),
        {name: reader.value(recipe) for name, recipe in contents["carried"].items()},
    )


class _Writer:
    """Anything but a plain value is a list that begins with its kind. A recipe is written once, after its operands."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.recipes: list[Any] = []
        self._numbers: dict[Recipe, int] = {}

    def blob(self, data: Blob) -> tuple[int, int]:
        self.data += data.tobytes()
        return len(self.data) - data.size, len(self.data)

    def value(self, x: Any) -> Any:
        if x is None or type(x) in (bool, int, float, str):
            return x
        if isinstance(x, Recipe):
            for each in ancestry([x], self._numbers):
                self.recipes.append(self._record(each))
                self._numbers[each] = len(self.recipes) - 1
            return ["recipe", self._numbers[x]]
        if type(x) in (tuple, list):
            return [type(x).__name__, *map(self.value, x)]
        if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
            return ["torch", str(x).removeprefix("torch.")]
        if isinstance(x, torch.device):
            return ["device", str(x)]
        if isinstance(x, complex):
            return ["complex", x.real, x.imag]
        if isinstance(x, Reads):
            return ["reads", x.value]
        if isinstance(x, torch.Tensor):
            return ["tensor", self.blob(as_bytes(x)), list(x.shape), self.value(x.dtype)]
        return self._record(x)

    def _record(self, x: Any) -> Any:
        if _RECORDS.get(type(x).__name__) is not type(x):
            raise Unwritable(type(x).__name__)
        return [type(x).__name__, {f.name: self.value(getattr(x, f.name)) for f in dataclasses.fields(x) if f.init}]


class _Reader:
    def __init__(self, data: Blob) -> None:
        self._data = data
        self.recipes: list[Recipe] = []

    def blob(self, start: int, stop: int) -> Blob:
        return self._data[start:stop].copy()

    def value(self, x: Any) -> Any:
        match x:
            case ["recipe", number]:
                return self.recipes[number]
            case ["tuple", *items]:
                return tuple(map(self.value, items))
            case ["list", *items]:
                return list(map(self.value, items))
            case ["torch", name]:
                return getattr(torch, name)
            case ["device", name]:
                return torch.device(name)
            case ["complex", real, imag]:
                return complex(real, imag)
            case ["reads", name]:
                return Reads(name)
            case ["tensor", place, shape, dtype]:
                return from_bytes(self.blob(*place), shape, self.value(dtype))
            case [kind, fields]:
                return _RECORDS[kind](**{name: self.value(item) for name, item in fields.items()})
        return x
