"""A program's tensors under the model's own names, and how a state dict replaces them."""

import difflib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pumice.errors import InputError, PumiceWarning
from pumice.plan.spool import Spool
from pumice.runtime.handover import Keys
from pumice.runtime.tensors import DeviceTensor
from pumice.weights.files import read_safetensors
from pumice.weights.references import Reference, in_memory, preserved
from pumice.weights.subclasses import scheme_of, unwrapped

_OPTIONAL = "num_batches_tracked"  # Many checkpoints lack it, and PyTorch lets them.
_IGNORED = "_extra_state"  # It is not a tensor of the model.


@dataclass(frozen=True)
class Checkpoint:
    references: Mapping[str, Reference]  # By the name of the source.
    names: Mapping[str, str]  # The source for each key of the model's state dict, in its order. Tied keys have one.
    uses: Mapping[str, Mapping[str, str]]  # For each method, the source for each of its own names.
    mutable: frozenset[str]  # The sources that running the model in PyTorch changes.
    schemes: Mapping[str, object]  # For each key whose tensor wraps others.

    def match(self, state: Any, *, strict: bool) -> tuple[dict[str, Reference], Keys]:
        """What a state dict has for each source that it names."""
        entries = dict(self._unwrapped(_entries(state)))
        given = {name: _reference(name, entries[name], self.references[x]) for name, x in self._known(entries)}
        sources = {self.names[name]: name for name in given}  # As in PyTorch, the last of several tied keys wins.
        keys = Keys(
            [name for name, source in self.names.items() if source not in sources and not name.endswith(_OPTIONAL)],
            [name for name in entries if name not in self.names and not str(name).endswith(_IGNORED)],
        )
        if strict and any(keys):
            raise InputError(_mismatch(keys, self.names))
        for name, reference in given.items():
            last = sources[self.names[name]]
            if name != last and reference.digest != given[last].digest:
                message = f"{name} and {last} are one tensor in the model, but differ here. Both become {last}."
                warnings.warn(message, PumiceWarning, stacklevel=4)
        return {source: given[name] for source, name in sources.items()}, keys

    def holding(self, references: Mapping[str, Reference]) -> "Checkpoint":
        """With these tensors as they are now: a later change to one can be told."""
        spool = Spool()
        held = {name: preserved(x, spool) if name in self.mutable else x for name, x in references.items()}
        for reference in held.values():
            _ = reference.digest
        return replace(self, references={**self.references, **held})

    def _unwrapped(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in state.items():
            if name not in self.schemes:
                yield name, value
            elif scheme_of(value) == self.schemes[name]:
                yield from unwrapped(name, value)
            else:
                raise InputError(f"{name} is not quantized as the model's was. Quantize it alike, or compile it.")

    def _known(self, entries: Mapping[str, Any]) -> list[tuple[str, str]]:
        return [(name, source) for name, source in self.names.items() if name in entries]


def _entries(state: Any) -> Mapping[str, Any]:
    if isinstance(state, str | os.PathLike):
        return read_safetensors(Path(state))
    if not isinstance(state, Mapping):
        advice = " Call .state_dict() on it." if isinstance(state, torch.nn.Module) else ""
        raise InputError(
            f"load_state_dict takes a dict of tensors or the path of a safetensors file, not a {type(state).__name__}."
            + advice
        )
    return state


def _reference(name: str, value: Any, old: Reference) -> Reference:
    new = value if isinstance(value, Reference) else in_memory(_tensor(name, value, old.dtype))
    if new.shape != old.shape:
        raise InputError(
            f"{name} has the shape {list(new.shape)}, but the program was compiled for {list(old.shape)}. Compile a "
            "model of the new shape."
        )
    if new.dtype is not old.dtype:
        raise InputError(f"{name} has the dtype {new.dtype}, but the program was compiled for {old.dtype}. Convert it.")
    if new.open().layout is not old.open().layout:
        raise InputError(f"{name} is {new.open().layout}, but the program was compiled for {old.open().layout}.")
    return new


def _tensor(name: str, value: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(value, DeviceTensor):
        value = value.torch()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.asarray(value)
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It may be read-only, and is only read.
            value = torch.from_numpy(array)
        if (value.dtype, dtype) == (torch.float32, torch.bfloat16):  # NumPy's float32 stands for bfloat16.
            value = value.to(dtype)
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a torch tensor or a NumPy array of numbers, not a {type(value).__name__}.")
    if value.is_meta:
        raise InputError(f"{name} is on the meta device and has no values.")
    if value.is_nested or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InputError(f"{name} is a {type(value).__name__} with no data of its own. Give a plain tensor.")
    return value


def _mismatch(keys: Keys, names: Iterable[str]) -> str:
    def listed(found: list[str]) -> str:
        return ", ".join(map(str, found[:6])) + (f" and {len(found) - 6} more" if len(found) > 6 else "")

    missing, unexpected = keys
    lacks = f"The state dict lacks {listed(missing)}. " if missing else ""
    extra = f"The model has no {listed(unexpected)}. " if unexpected else ""
    near = difflib.get_close_matches(str(unexpected[0]), missing or list(names), 1) if unexpected else []
    guess = f"Is {unexpected[0]} meant to be {near[0]}? " if near else ""
    return f"{lacks}{extra}{guess}Pass strict=False to load only the names that match."
