"""The backend of `torch.compile(model, backend="pumice")`.

AOTAutograd turns Dynamo's graph into a functional ATen graph (`aot`). What computes tensors becomes a program, and
the host keeps what concerns Python's numbers and PyTorch's memory (`partition`).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

import pumice
from pumice.compiler import decompositions
from pumice.errors import LoweringError
from pumice.frontend.dynamo.aot import trace
from pumice.frontend.dynamo.gradients import Gradients, refuse_tangents
from pumice.frontend.dynamo.layouts import Layouts
from pumice.frontend.dynamo.partition import partition
from pumice.frontend.dynamo.programs import Programs
from pumice.frontend.dynamo.source import Source
from pumice.options import Options


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` are those of `pumice.compile`. PyTorch's "max-autotune" modes mean `tune=True`."""
    tuning = {"tune": True} if mode and mode.startswith("max-autotune") else {}
    return _compile(graph, example_inputs, {**tuning, **(options or {})})


def _compile(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Sequence[Any]]:
    source = Source(graph, examples)
    mutated: set[int] = set()

    def compile_functional(functional: fx.GraphModule) -> Callable[..., Any]:
        parts = partition(functional, source)
        mutated.update(parts.mutated)
        return partial(parts.host, Programs(parts, lambda captured: pumice.compile(captured, **options)))

    try:
        table = decompositions(Options(host_ops=pumice._several(options.get("host_ops"))))
        run = trace(source, table, compile_functional)
    except LoweringError as error:
        return partial(_refuse, error)

    gradients = Gradients(source, mutated | set(source.reshaped))
    layouts = Layouts(source, mutated, lambda graph, examples: _compile(graph, examples, options))
    attributes, reshaped = source.attributes, source.reshaped

    def call(*given: Any) -> Sequence[Any]:
        arguments = (*given, *attributes)
        refuse_tangents(arguments)
        special = layouts.special(arguments) if layouts.matter else None
        results = (special or run)(*arguments)
        for number, at in enumerate(reshaped, start=-len(reshaped)):
            with torch.no_grad():
                arguments[at].set_(results[number])
        results = (gradients.if_inputs_overlap() if special else gradients).refuse(arguments, results)
        return results[: len(results) - len(reshaped)]

    return call


def _refuse(error: LoweringError, *_: Any) -> Any:
    """Dynamo would wrap an error of the backend's in one of its own. One from the call reaches the user as it is."""
    raise error
