"""`generate` of a model that has been optimized: the loop of `from_pretrained`, on the weights that it has now.

A call that this loop cannot serve runs the library's own, whose `forward` is a part like any other.
"""

import contextlib
import threading
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers

from pumice.errors import InputError, LoweringError, OutOfMemoryError, PumiceError
from pumice.integrations.optimizing import turns
from pumice.integrations.optimizing.parts import Obstacle, Part, title
from pumice.integrations.optimizing.survey import Survey, difference
from pumice.integrations.transformers.caches import History
from pumice.integrations.transformers.twin import Twin
from pumice.integrations.transformers.whisper import is_whisper
from pumice.runtime import report

_TOKENS = ("inputs", "input_ids", "attention_mask", "position_ids")


class Forward(Part):
    """Of a model that generates. The cache that `generate` returns is on the device, where only that can reach it."""

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(x, History) for x in (*args, *kwargs.values())):
            return vars(self._module)["generate"].own_part.continuing(args, kwargs)
        return super().__call__(args, kwargs)


class Generate(Part):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._twin: Twin | None = None
        self._compilations: list[report.Compilation] = []
        self._failure: Obstacle | None = None
        # Other parts go on meanwhile, as where one thread speaks the words that another streams.
        self._lock = threading.RLock()

    def refresh(self) -> None:
        super().refresh()
        self._failure = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        streamer = kwargs.get("streamer") and _Deferring(kwargs["streamer"])
        has_history = any(isinstance(x, History) for x in kwargs.values())
        obstacle = self._obstacle_among(kwargs)
        with contextlib.nullcontext(obstacle) if obstacle else self._pinned() as found:
            if isinstance(found, Twin):
                try:
                    return found.run("generate", args, kwargs | {"streamer": streamer} if streamer else kwargs)
                except InputError as error:
                    if has_history or (streamer and streamer.has_begun):
                        raise
                    found = Obstacle(str(error).partition(". ")[0].partition(": ")[0], is_ordinary=True)
                except LoweringError as error:  # What an encoder takes may show only in a call.
                    found = self._failed(error)
        if has_history:
            raise self._stranded(found)
        return self._in_python(found, args, kwargs)

    def continuing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._pinned() as found:
            if isinstance(found, Obstacle):
                raise self._stranded(found)
            return found.run("forward", args, kwargs)

    @contextlib.contextmanager
    def _pinned(self) -> Iterator["Twin | Obstacle"]:
        """Meanwhile it does not give up its place on the device."""
        with self._lock:
            with turns.lock:
                if isinstance(found := self._ready(), Twin):
                    self.last, found.calls = None, found.calls + 1
            try:
                yield found
            finally:
                if isinstance(found, Twin):
                    found.calls -= 1

    def _stranded(self, obstacle: Obstacle) -> InputError:
        return InputError(
            f"This cache is on the device, but {self._name} cannot use it, since {obstacle.reason}. "
            "Pass all the tokens and no cache."
        )

    def _obstacle_among(self, kwargs: Mapping[str, Any]) -> Obstacle | None:
        """What can be told before anything is compiled."""
        model: Any = self._module
        if any(isinstance(x, transformers.Cache) and not isinstance(x, History) for x in kwargs.values()):
            return Obstacle("it is given a cache to fill", is_ordinary=True)
        if any(isinstance(x, types.MethodType) and hasattr(type(model), name) for name, x in vars(model).items()):
            return Obstacle("one of its methods has been replaced", is_ordinary=True)
        if model.config.is_encoder_decoder and (is_whisper(model) or not _has_own_loop(model)):
            return None
        if _has_own_loop(model):
            return Obstacle("it generates in a way of its own", is_ordinary=True)
        others = [name for name, x in kwargs.items() if torch.is_tensor(x) and name not in _TOKENS]
        if others or model.main_input_name != "input_ids" or kwargs.get("encoder_outputs") is not None:
            return Obstacle(f"it is given {others[0] if others else 'more than tokens'}", is_ordinary=True)
        return None

    def _ready(self) -> "Twin | Obstacle":
        survey = self._current_survey(())
        if obstacle := self._failure or self._obstacle_of(survey):
            return obstacle
        if any(x.training and x.p for x in survey.modules if isinstance(x, torch.nn.Dropout)):
            return Obstacle("it is in training mode: call .eval() on it", holds_children=True)
        if not _can_merge(survey):
            return Obstacle("a LoRA is on a weight that is shared or packed", is_ordinary=True)
        old = self._twin
        facts = old.facts if old and old.survey is survey else _traced_facts(survey)
        if old and old.model is not None and (old.facts is facts or old.facts == facts) and old.can_follow(survey):
            old.survey = survey
            return old
        reason = "the first call" if old is None else "it had left the device, or its weights were replaced"
        reason = difference(old.facts, facts) if old and old.facts != facts else reason
        if old:
            old.leave()
        try:
            self._twin = Twin(survey, facts, self._options, reason, self._compilations)
        except (LoweringError, OutOfMemoryError) as error:
            return self._failed(error)
        return self._twin

    def _failed(self, error: PumiceError) -> Obstacle:
        if self._options.fallback == "error":
            raise error
        self._failure = Obstacle(str(error).partition(". ")[0].rstrip("."))
        return self._failure

    @property
    def has_run(self) -> bool:
        return bool(self.last or self._twin)

    @property
    def in_use(self) -> list[report.Planned]:
        return list(self._twin.programs) if self._twin else []

    def described(self, path: str, *, has_pieces: bool) -> report.Part:
        if self.last or not self._twin:
            row = super().described(path, has_pieces=has_pieces or bool(self._module.forward.own_part.in_use))  # type: ignore[attr-defined]
        else:
            name, kind = title(path, self._module, self._method), type(self._module).__name__
            row = report.Part(name, kind, "device", "its loop and its cache stay there", self._twin.precision)
        return replace(row, compilations=tuple(self._compilations))


def _has_own_loop(model: Any) -> bool:
    return type(model).generate is not transformers.GenerationMixin.generate


def _traced_facts(survey: Survey) -> dict[str, Any]:
    """How a model samples is read on every call."""
    return {path: fact for path, fact in survey.facts.items() if not path.startswith("generation_config")}


def _can_merge(survey: Survey) -> bool:
    weights = (f"{name}.weight" for name, layer in survey.adapters.items() if layer.terms)
    found = (None if name in survey.shared else survey.weights.get(name) for name in weights)
    return all(type(x) is torch.nn.Parameter and x.is_floating_point() for x in found)


class _Deferring:
    """The library streams the prompt before it has checked the call. This holds that back until a token follows."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._prompt, self.has_begun = streamer, None, False

    def put(self, tokens: Any) -> None:
        if self._prompt is None:
            self._prompt = tokens
        else:
            self._begin()
            self._streamer.put(tokens)

    def end(self) -> None:
        self._begin()
        self._streamer.end()

    def _begin(self) -> None:
        if not self.has_begun and self._prompt is not None:
            self._streamer.put(self._prompt)
        self.has_begun = True
