"""The compiler from end to end: export, capture, lower, optimise, choose kernels, assemble."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from pumice import progress, tuning
from pumice.assembly.plans import OptimisedMethod, PlanBuilder
from pumice.debug import Dump
from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend import prequantized
from pumice.frontend.capture import Captured, capture
from pumice.frontend.export import exported_programs
from pumice.frontend.folding import share_repeats
from pumice.frontend.origins import names_operator
from pumice.frontend.quantizer import quantize_layers
from pumice.ir.graph import Check, Graph, Tensor
from pumice.ir.printing import show_graph
from pumice.kernels.generate import has_template
from pumice.lowering.builder import Builder
from pumice.lowering.method import find_constants, find_states, lower
from pumice.lowering.registry import COMPLEX_LOWERINGS, DECOMPOSITIONS, LOWERINGS
from pumice.options import Options
from pumice.passes.pipeline import optimise, optimise_together
from pumice.passes.variants import step_length
from pumice.plan.model import Blob, Bundle, HostCall, Plan
from pumice.plan.target import Target
from pumice.plan.validation import validate
from pumice.vulkan import open_device
from pumice.vulkan.targets import find_target


def build(source: object, example_inputs: Any, options: Options) -> Bundle:
    targets = _targets(options)
    # Once exported, a source carries its own shapes.
    programs = exported_programs(
        source, example_inputs, None if isinstance(source, Mapping) else options.dynamic_shapes
    )
    table = decompositions(options)
    methods = [capture(name, program, table, options.dynamic_shapes) for name, program in programs.items()]
    return build_captured(methods, replace(options, targets=targets))


def build_captured(methods: Sequence[Captured], options: Options) -> Bundle:
    """Compiles functional graphs that were traced with `decompositions(options)`. It changes them."""
    compilation = _Compilation(methods, options)
    plans = tuple(map(compilation.plan, _targets(options)))
    _warn_of_host_calls(plans, options)
    return Bundle(plans, compilation.blobs)


def decompositions(options: Options) -> dict[OpOverload, Callable[..., Any]]:
    """How to say, in terms of others, each operator that is neither lowered nor named in `host_ops`."""

    def whole(op: OpOverload) -> bool:
        lowered = op in LOWERINGS or (op in COMPLEX_LOWERINGS and op not in DECOMPOSITIONS)
        return lowered or any(names_operator(choice, str(op)) for choice in options.host_ops)

    table = dict(torch.export.default_decompositions().materialize()) | DECOMPOSITIONS | prequantized.decompositions()
    return {op: rule for op, rule in table.items() if not whole(op)}


def _targets(options: Options) -> tuple[Target, ...]:
    return tuple(_target(choice, options) for choice in options.targets)


def _target(choice: object, options: Options) -> Target:
    if isinstance(choice, Target):
        return choice
    if choice == "local":
        return open_device(options.device).target
    return find_target(choice)


class _Compilation:
    """What a program's targets have in common: its ATen graphs, constants and state."""

    def __init__(self, methods: Sequence[Captured], options: Options) -> None:
        self.blobs: dict[str, Blob] = {}
        self._options, self._dump = options, Dump()
        self._methods = methods
        for method in methods:
            share_repeats(method.module.graph)
            self._dump(f"{method.name}-aten.txt", method.module.graph.__str__)
        self._states = find_states(self._methods)
        self._constants = {method.name: find_constants(method, self._states, options) for method in self._methods}
        self._notes: list[str] = []
        if options.quantize:
            packed, self._notes = quantize_layers(
                [*self._constants.values()], int(options.quantize.removeprefix("int"))
            )
            self._constants = {name: known | packed for name, known in self._constants.items()}

    def plan(self, target: Target) -> Plan:
        own_states: dict[str, Tensor] = {}  # Those that lowerings add, such as the random counter.
        optimised, notes = [], list(self._notes)
        for method in progress.track(self._methods, "Lowering", len(self._methods)):
            graph, general = self._optimise(method, Builder(target, self._options, own_states), {})
            notes += graph.notes
            if self._options.fuse and (length := step_length(graph)) is not None:
                # An operator may mean something else at a length of one, as `squeeze` does. The general kernels serve.
                with contextlib.suppress(LoweringError):
                    _, step = self._optimise(method, Builder(target, self._options, own_states), {length.name: 1})
                    general = general.with_step(length, step)
            optimised.append(general)
        segments = optimise_together([segment for method in optimised for segment in method.segments], self._options)
        remaining = iter(segments)
        optimised = [method.with_segments(remaining) for method in optimised]
        nodes = [node for segment in segments for node in segment.nodes if not isinstance(node, Check)]
        choices = dict(zip(nodes, tuning.choose(nodes, target, self._options), strict=True))
        builder = PlanBuilder(target, choices, self.blobs, self._dump, self._options.storage)
        plan = builder.plan(optimised, self._options.precision, list(dict.fromkeys(notes)))
        try:
            validate(plan, self.blobs, trusted=True)
        except FileFormatError as error:
            raise LoweringError(
                f"The program would not run: {error}. That is a bug in Pumice; please report it."
            ) from None
        return plan

    def _optimise(self, method: Captured, builder: Builder, fixed: Mapping[str, int]) -> tuple[Graph, OptimisedMethod]:
        """The method as it was lowered, and as it will run."""
        name, target = method.name + "".join(f"-{symbol}={size}" for symbol, size in fixed.items()), builder.target

        def observe(stage: str, graph: Graph) -> None:
            self._dump(f"{name}-{stage}.txt", partial(show_graph, graph))

        graph, signature = lower(method, self._constants[method.name], self._states, builder, fixed)
        observe("lowered", graph)
        stages = optimise(graph, signature, target, self._options, partial(has_template, target=target), observe)
        return graph, OptimisedMethod(signature, stages)


def _warn_of_host_calls(plans: Sequence[Plan], options: Options) -> None:
    calls = (
        stage for plan in plans for method in plan.methods for stage in method.stages if isinstance(stage, HostCall)
    )
    unasked = [x for x in calls if not any(names_operator(choice, x.origin.op) for choice in options.host_ops)]
    if unasked:
        first = unasked[0]
        others = f" So do {len(unasked) - 1} more; program.report() lists them." if len(unasked) > 1 else ""
        message = f"{first.origin.op} at {first.origin.source} {first.reason}, so it runs on the host.{others}"
        warnings.warn(message, PumiceWarning, stacklevel=5)
