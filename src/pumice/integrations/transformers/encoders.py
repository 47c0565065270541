"""The encoder of a model that has one: all that its `forward` does before it calls the decoder."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from pumice.errors import InputError, LoweringError
from pumice.generation.attending import Encoded, Form
from pumice.generation.decoder import Integers
from pumice.generation.methods import EXAMPLE
from pumice.integrations.transformers.on_demand import OnDemand
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.runtime import Program

_STATES, _MASK = "encoder_outputs", "encoder_outputs' mask"


class EncoderOutput(BaseModelOutput):  # type: ignore[misc]
    """An encoder that shortens its input also says which of its results are no padding."""

    attention_mask: torch.Tensor | None = None


def encoder_output(states: torch.Tensor, mask: torch.Tensor | None = None) -> EncoderOutput:
    output = EncoderOutput(last_hidden_state=states)
    output.attention_mask = mask
    return output


@dataclass(frozen=True, eq=False)
class Source:
    """What `generate` passes on for the encoder's result: only the arguments. The result is found by those."""

    tensors: Mapping[str, torch.Tensor]
    constants: tuple[tuple[str, Any], ...]
    origins: Integers  # The row of the tensors that each sequence attends to.

    @staticmethod
    def of(model: Any, given: Mapping[str, Any]) -> "Source":
        """`given` are the encoder's arguments, or its result as `encoder_outputs` with the mask of its input."""
        given = {name: x for name, x in given.items() if x is not None}
        if (outputs := given.get(_STATES)) is not None:
            states = outputs if torch.is_tensor(outputs) else outputs[0]
            masks = {"attention_mask": given.get("attention_mask"), _MASK: getattr(outputs, "attention_mask", None)}
            given = {_STATES: states, **{name: x for name, x in masks.items() if x is not None}}
        names = _STATES, model.main_input_name, *(x for x in given if not x.endswith("mask"))
        name = next((x for x in names if x in given), model.main_input_name)
        main = _checked(name, given.get(name))
        if name == "input_ids":
            mask = given.setdefault("attention_mask", torch.ones_like(main))
            if not torch.is_tensor(mask) or mask.shape != main.shape:
                found = tuple(mask.shape) if torch.is_tensor(mask) else type(mask).__name__
                raise InputError(f"attention_mask must have the shape of input_ids, {tuple(main.shape)}, not {found}.")
        tensors = {key: _copy(key, x, model.dtype) for key, x in sorted(given.items()) if torch.is_tensor(x)}
        constants = tuple((key, x) for key, x in sorted(given.items()) if key not in tensors)
        for key, x in constants:
            if not isinstance(x, bool | int | float | str):
                raise InputError(f'{key} must be a tensor, not a {type(x).__name__}. Use return_tensors="pt".')
        return Source(tensors, constants, np.arange(len(main), dtype=np.int32))

    def repeated(self, times: int) -> "Source":
        return replace(self, origins=self.origins.repeat(times))

    def encodes_as(self, other: "Source") -> bool:
        if self.tensors is other.tensors:
            return True
        alike = self.constants == other.constants and self.tensors.keys() == other.tensors.keys()
        return alike and all(torch.equal(x, other.tensors[name]) for name, x in self.tensors.items())


def _checked(name: str, x: Any) -> Any:
    are_tokens = name == "input_ids"
    has_rank = isinstance(x, torch.Tensor) and (x.dim() == 2 if are_tokens else x.dim() >= 2)
    if has_rank and x.numel() and x.is_floating_point() != are_tokens:
        return x
    wanted = "integers of the shape (sequences, tokens)" if are_tokens else "floats with a row for each sequence"
    found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
    raise InputError(f"{name} must be a tensor of {wanted}, and not empty. It is {found}.")


def _copy(name: str, x: torch.Tensor, floats: torch.dtype) -> torch.Tensor:
    dtype = floats if x.is_floating_point() and name != "attention_mask" else torch.int64
    return x.detach().to("cpu", dtype, copy=True)


class Encoder:
    """It remembers its last result, which is asked for at every step, and by each attempt at a piece of audio."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._model, self.compiled = pretrained.model, OnDemand(pretrained)
        self._last: tuple[Source, Encoded, Form] | None = None

    def forget(self) -> None:
        self._last = None

    def form_of(self, source: Source) -> Form:
        """Compiles, and runs nothing."""
        (method,) = self._program(source).plan.methods
        _, length, width = method.values[method.outputs[0]].shape
        width = width if isinstance(width, int) else source.tensors[_STATES].shape[-1]
        return Form(length if isinstance(length, int) else None, width)

    def __call__(self, source: Source) -> tuple[Encoded, Form]:
        if self._last and source.encodes_as(self._last[0]):
            _, encoded, form = self._last
        else:
            self._last, program, form = None, self._program(source), self.form_of(source)
            encoded = Encoded(*program({name: program.upload(x) for name, x in source.tensors.items()}))
        self._last = source, encoded, form
        return encoded, form

    def _program(self, source: Source) -> Program:
        make = functools.partial(_UpToDecoder, self._model, dict(source.constants))
        return self.compiled.serving(("encoder", source.constants), make, source.tensors)


def typical_text(model: Any) -> Source:
    """Kernels are tiled for the first source."""
    limit = getattr(getattr(model.get_encoder(), "config", None), "max_position_embeddings", None) or 1 << 20
    ids = torch.zeros(1, max(min(EXAMPLE.source, limit - 4), 3), dtype=torch.int64)
    return Source.of(model, {"input_ids": ids})


class _UpToDecoder(torch.nn.Module):
    def __init__(self, model: Any, constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.constants, self.training = model, constants, False

    def forward(self, tensors: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        given, outputs = {**tensors, **self.constants}, []
        if _STATES in given:
            outputs.append(encoder_output(given[_STATES], given.pop(_MASK, None)))
            given[_STATES] = outputs[0]
        start = torch.zeros(next(iter(tensors.values())).shape[0], 1, dtype=torch.int64)
        passed: dict[str, Any] = {}
        with (
            self.model.get_encoder().register_forward_hook(lambda *call: outputs.append(call[2])),
            self.model.get_decoder().register_forward_pre_hook(lambda *call: passed.update(call[2]), with_kwargs=True),
        ):
            self.model(decoder_input_ids=start, use_cache=False, **given)  # The compiler drops the decoder's work.
        mask = passed.get("encoder_attention_mask")
        if not outputs or (states := outputs[-1][0]).dim() != 3 or (mask is not None and mask.dim() != 2):
            raise LoweringError("its encoder does not give one sequence of states, with a mask of those")
        return states.float(), torch.ones(states.shape[:2], dtype=torch.bool) if mask is None else mask != 0


class _Reached(Exception):
    pass


def decoder_arguments(model: Any, **given: Any) -> dict[str, Any]:
    """Runs a model's `forward` only until that calls its decoder."""
    found: dict[str, Any] = {}

    def stop(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        found.update(kwargs)
        raise _Reached

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
        try:
            type(model).forward(model, **given)
        except _Reached:
            return found
    raise LoweringError("it does not call its decoder")
