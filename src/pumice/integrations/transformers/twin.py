"""What `from_pretrained` would give for a model in memory, kept in step with its weights and adapters."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from pumice.errors import InputError, LoweringError, OutOfMemoryError
from pumice.integrations.optimizing import precision, turns
from pumice.integrations.optimizing.survey import Survey
from pumice.integrations.optimizing.versions import undisturbed
from pumice.integrations.transformers.model import generative
from pumice.integrations.transformers.pretrained import Method, Pretrained
from pumice.options import Options
from pumice.runtime import Program
from pumice.runtime.report import Compilation
from pumice.vulkan import open_device


@dataclass(frozen=True, eq=False)
class _Followed(Pretrained):
    """All the programs of a twin are made here, also those that it comes to need in the middle of a call."""

    compile: Any = None

    def program(self, description: object, build: Callable[[], Mapping[str, Method]], **overrides: Any) -> Program:
        program: Program = self.compile(lambda: Pretrained.program(self, description, build, **overrides))
        return program


class Twin:
    """LoRAs are merged into its weights, so that its steps are no slower for them."""

    def __init__(
        self, survey: Survey, facts: dict[str, Any], options: Options, reason: str, log: list[Compilation]
    ) -> None:
        """Each program that it compiles is added to the `log`."""
        self._reason, self._log = reason, log
        self.survey, self.facts, self.device = survey, facts, open_device(options.device)
        self.programs: list[Program] = []
        self._loaded = survey  # Whose weights and adapters the programs have.
        self._has_run = False
        self.calls = 0  # That are under way.
        chosen = precision.fastest(options, survey.weights.values(), self.device.target)
        if options.precision is None:
            named = (getattr(survey.module, f"_keep_in_fp32_modules{end}", None) or () for end in ("", "_strict"))
            chosen = replace(chosen, keep_fp32=(*chosen.keep_fp32, *sorted(set().union(*named))))
        pretrained = _Followed(survey.module, chosen, may_widen=options.precision is None, compile=self._compile)
        self.model: Any = None  # As it is again once it has left the device.
        self.model = generative(pretrained)

    @property
    def precision(self) -> str:
        return self.programs[-1].plan.precision if self.programs else ""

    def _compile(self, make: Callable[[], Program]) -> Program:
        started = time.perf_counter()
        with turns.lock, undisturbed():
            with self.survey.without_adapters():
                program = turns.in_turn(self, make)
            if not (adapted := self._adapted(self.survey)) <= _keys(program, self.survey).keys():
                raise LoweringError("its program does not know the layers that have a LoRA by their names")
            self._load(program, adapted)
            is_wider = bool(self.programs) and program.plan.precision != self.precision
            self.programs = [program] if is_wider else [*self.programs, program]
        later = "its encoder has other inputs" if self._has_run else self._reason
        reason, seconds = "it overflowed float16" if is_wider else later, time.perf_counter() - started
        self._log.append(Compilation(reason, "of any size", seconds))
        return program

    @staticmethod
    def _adapted(survey: Survey) -> set[str]:
        return {f"{name}.weight" for name, layer in survey.adapters.items() if layer.terms}

    def _changed(self, survey: Survey) -> set[str]:
        if survey is self._loaded:
            return set()
        marks = self._loaded.marks
        changed = {name for name, mark in survey.marks.items() if marks[name] is not mark}
        return changed | self._adapted(survey) | self._adapted(self._loaded)

    def can_follow(self, survey: Survey) -> bool:
        """Whether its programs know, by name, all the weights that have changed."""
        changed = self._changed(survey)
        return not changed or changed <= {name for program in self.programs for name in _keys(program, survey)}

    def _load(self, program: Program, names: set[str]) -> None:
        survey, keys = self.survey, _keys(program, self.survey)

        def value(name: str) -> torch.Tensor:
            layer = survey.adapters.get(name.removesuffix(".weight"))
            return layer.merged() if layer and name.endswith(".weight") else survey.weights[name]

        def load(wanted: set[str]) -> None:
            if state := {key: x for name in wanted & keys.keys() for x in [value(name)] for key in keys[name]}:
                turns.in_turn(self, lambda: program.load_state_dict(state, strict=False))

        try:
            load(names)
        except InputError:  # A weight that had to be read again has changed unnoticed.
            load(set(survey.weights))

    def run(self, method: str, args: Any, kwargs: Any) -> Any:
        if changed := self._changed(self.survey):
            with turns.lock, undisturbed():
                for program in self.programs:
                    self._load(program, changed)
            self.model.reset()
        self._loaded = self.survey
        self.model.generation_config = self.survey.module.generation_config
        call = functools.partial(getattr(self.model, method), *args, **kwargs)
        try:
            result, self._has_run = call(), True
            return result
        except OutOfMemoryError:  # The cache has grown.
            if kwargs.get("streamer"):
                raise
        with turns.lock:
            return turns.in_turn(self, call)

    def leave(self) -> bool:
        if self.calls or self.model is None:
            return False
        for program in self.programs:
            program.drop_source()
            program.close()
        self.model = None
        return True


def _keys(program: Program, survey: Survey) -> dict[str, list[str]]:
    """A program's own names for the model's weights, which are longer by the modules that wrap it."""
    found: dict[str, list[str]] = {}
    source: Any = program.source
    for key in source.checkpoint.names:
        steps = key.split(".")
        ends = (".".join(steps[start:]) for start in range(len(steps)))
        if name := next((end for end in ends if end in survey.weights), None):
            found.setdefault(name, []).append(key)
    return found
