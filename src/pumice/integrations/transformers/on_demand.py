"""A module whose inputs are known only when it is called, as an encoder's are: samples, features, pixels or tokens."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.export import Dim

from pumice.compiler import decompositions
from pumice.errors import InputError, LoweringError, first_line
from pumice.frontend.capture import Captured
from pumice.frontend.tracing.tracer import Tracer
from pumice.frontend.variants import capture_with_variants
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.lowering.core.value import torch_dtype
from pumice.runtime import Program
from pumice.runtime.tensors import DeviceTensor

Tensors: TypeAlias = Mapping[str, Any]


class OnDemand:
    """Programs for modules that take a dict of tensors. Every size varies that can, so one usually serves all calls."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        self._programs: dict[Hashable, list[Program]] = {}

    @property
    def programs(self) -> list[Program]:
        return [program for each in self._programs.values() for program in each]

    def serving(self, description: Hashable, make: Callable[[], torch.nn.Module], inputs: Tensors) -> Program:
        """What `make` gives must follow from the model and the `description`."""
        kind = description, tuple((name, str(_dtype(x)), len(x.shape)) for name, x in inputs.items())
        programs = self._programs.setdefault(kind, [])
        if not programs:  # Its sizes are no part of the key, so that a later start finds it whatever it is given first.
            programs.append(self._compiled(kind, make, inputs, is_first=True))
        if not (found := next((x for x in programs if _takes(x, inputs)), None)):
            shapes = tuple(tuple(x.shape) for x in inputs.values())
            programs.append(found := self._compiled((kind, shapes), make, inputs, is_first=False))
        return found

    def _compiled(self, key: Hashable, make: Callable[[], Any], inputs: Tensors, *, is_first: bool) -> Program:
        def build() -> dict[str, Captured]:
            example = {name: _example(x) for name, x in inputs.items()}
            varying = {name: {axis: Dim.AUTO(min=1) for axis in range(x.dim())} for name, x in example.items()}
            trace = Tracer(make()).first((example,), (varying,))
            table = decompositions(self._pretrained.options)
            return {"forward": capture_with_variants("forward", replace(trace, decisions=()), table)}

        try:
            return self._pretrained.program(key, build)
        except LoweringError as error:
            if error.__cause__ is None or (is_first and not isinstance(error.__cause__, ValueError)):
                raise
            given = " and ".join(f"{name} of the shape {tuple(x.shape)}" for name, x in inputs.items())
            cause = first_line(error.__cause__)
            raise InputError(f"{type(self._pretrained.model).__name__} does not take {given}. {cause}.") from error


def _dtype(x: Any) -> Any:
    return torch_dtype(x.dtype) if isinstance(x, DeviceTensor) else x.dtype


def _example(x: Any) -> torch.Tensor:
    """With several rows, since export fixes a size of one."""
    return torch.zeros([max(n, 2) for n in x.shape[:1]] + [*x.shape[1:]], dtype=_dtype(x))


def _takes(program: Program, inputs: Tensors) -> bool:
    with contextlib.suppress(InputError):
        return bool(program.method().runner.chosen(list(inputs.values())))
    return False
