"""One of Dynamo's graphs, and whether a call of it runs the program for inference or those for training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from pumice.errors import LoweringError
from pumice.frontend.aten.effects import draws
from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.frontend.capture import Captured
from pumice.frontend.dynamo.aot import trace
from pumice.frontend.dynamo.gradients import Histories, refuse_tangents, repeatable
from pumice.frontend.dynamo.layouts import Layouts
from pumice.frontend.dynamo.partition import partition
from pumice.frontend.dynamo.programs import Programs
from pumice.frontend.dynamo.source import Source, nodes_within
from pumice.frontend.dynamo.training import Training
from pumice.runtime import Program

_OVERLAP = "Its arguments overlap in memory or have moved within it: pass copies."
_RESHAPED = "It changes the shape of an argument in place: make a view instead."


@dataclass(frozen=True)
class Compiler:
    decompositions: Mapping[Any, Callable[..., Any]]
    compile: Callable[[Captured, Mapping[str, Any]], Program]  # With some options changed.
    precision: str | None
    trains: bool = False  # A backward pass is known to follow.

    def forward(self, captured: Captured) -> Program:
        return self.compile(captured, {})

    def backward(self, captured: Captured) -> Program:
        """Gradients are often too small for float16, and nothing here scales the loss."""
        return self.compile(captured, {"precision": "bf16"} if self.precision == "fp16" else {})


class Graph:
    """A call that could be made again runs as for inference, until a gradient has been asked of one."""

    def __init__(
        self,
        compiler: Compiler,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        backend: Callable[[fx.GraphModule, Sequence[Any]], Any],
    ) -> None:
        source = Source(graph, examples)
        self._attributes, self._reshaped, self._weights = source.attributes, source.reshaped, source.weights
        mutated: set[int] = set()
        random: list[fx.Node] = []

        def compile_functional(functional: fx.GraphModule) -> Callable[..., Any]:
            random.extend(filter(draws, nodes_within(functional)))
            parts = partition(functional, source)
            mutated.update(parts.mutated)
            self._programs = Programs(parts, compiler.forward)
            return partial(parts.host, self._programs)

        self._inference = trace(source, compiler.decompositions, compile_functional)
        self._histories = histories = Histories(source, mutated | set(source.reshaped))
        self._layouts = Layouts(source, mutated, backend)
        self._training: Training | None = None
        self._refusal = _RESHAPED if source.reshaped else None
        self._trains = False
        if (histories.derived or histories.written) and not self._refusal:
            self._training = Training(source, compiler.decompositions, compiler.forward, compiler.backward)
            once = bool(mutated or random) or self._layouts.matter or not histories.are_apart
            self._trains = compiler.trains or once
            try:
                if self._trains or _has_symbols(source):  # What the trace assumes of those must be among the guards.
                    self._training.traced  # noqa: B018
            except LoweringError as error:
                self._training, self._trains, self._refusal = None, False, str(error)

    def call(self, *given: Any) -> Sequence[Any]:
        arguments = (*given, *self._attributes)
        refuse_tangents(arguments)
        special = self._layouts.special(arguments) if self._layouts.matter else None
        if self._training and self._trains and not special:
            return self._training(*arguments)
        results = (special or self._inference)(*arguments)
        for number, at in enumerate(self._reshaped, start=-len(self._reshaped)):
            with torch.no_grad():
                arguments[at].set_(results[number])
        if special or self._refusal:
            results = self._histories.refuse(arguments, results, self._refusal or _OVERLAP, overlap=bool(special))
        else:
            results = self._histories.detach(results)
            if self._training:
                self._make_repeatable(arguments, results, self._training)
        return results[: len(results) - len(self._reshaped)]

    def _make_repeatable(self, arguments: Sequence[Any], results: list[Any], training: Training) -> None:
        sources, derived = self._histories.sources, self._histories.derived
        with torch.enable_grad():  # The caller may change an argument that eager mode would not have saved.
            kept = [
                x.clone() if torch.is_tensor(x) and at not in self._weights else x for at, x in enumerate(arguments)
            ]
        others = [kept[at] for at in self._weights if at not in sources and not kept[at].is_inference()]
        wanted = [kept[at] for at in sources]
        for at in sources:
            kept[at] = None  # So that a backward pass frees them.

        def again(aliases: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            by_place = dict(zip(sources, aliases, strict=True))
            self._programs.forget()
            made = training(*(by_place.get(at, x) for at, x in enumerate(kept)))
            self._trains = True
            return [made[at] for at in derived]

        for at, linked in zip(derived, repeatable([results[at] for at in derived], wanted, others, again), strict=True):
            results[at] = linked


def _has_symbols(source: Source) -> bool:
    """Sizes, or numbers that Dynamo passes."""
    examples = (node.meta.get("example_value") for node in source.module.graph.nodes)
    parts = (n for x in examples for n in (x.shape if isinstance(x, torch.Tensor) and not x.is_nested else [x]))
    return any(isinstance(n, SYMBOLIC) for n in parts)
