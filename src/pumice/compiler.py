"""The compiler from end to end: export, capture, lower, optimise, choose kernels, assemble."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from pumice import progress, tuning
from pumice.assembly.joining import with_strides
from pumice.assembly.kernels import spirv_version
from pumice.assembly.overflows import Blame
from pumice.assembly.plans import OptimisedMethod, PlanBuilder
from pumice.compilations import compiled_once, is_wanted
from pumice.compilations.described import Described
from pumice.debug import Dump
from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend.aten.custom import RULES
from pumice.frontend.aten.origins import check_choices, names_operator
from pumice.frontend.capture import Captured
from pumice.frontend.constants.folding import share_repeats
from pumice.frontend.constants.stored import StoredTensors
from pumice.frontend.export import traces
from pumice.frontend.quantization import torchao_operators
from pumice.frontend.quantization.quantizer import quantize_layers
from pumice.frontend.variants import capture_with_variants
from pumice.ir.graph import Check, Graph, Tensor
from pumice.ir.printing import show_graph
from pumice.kernels.generate import has_template
from pumice.kernels.toolchain import slang
from pumice.lowering.core.builder import Builder
from pumice.lowering.core.registry import COMPLEX_LOWERINGS, DECOMPOSITIONS, LOWERINGS
from pumice.lowering.guards import input_strides
from pumice.lowering.method import find_constants, lower
from pumice.lowering.state import find_states
from pumice.options import Options
from pumice.passes.graph.extents import sizes_to_read
from pumice.passes.graph.specialization import step_length
from pumice.passes.pipeline import optimise, optimise_together
from pumice.plan.desktop import DESKTOP, plans_for
from pumice.plan.model import Blob, Bundle, HostCall, Method, Plan, leaves
from pumice.plan.streams import Streamed
from pumice.plan.target import Target
from pumice.plan.validation import validate
from pumice.runtime import Program
from pumice.runtime.handover import Binding
from pumice.vulkan import open_device
from pumice.vulkan.targets import find_target
from pumice.weights.binding import Compiled, State
from pumice.weights.checkpoints import Checkpoint
from pumice.weights.codec import Unwritable
from pumice.weights.evaluation import Evaluator
from pumice.weights.questions import asking
from pumice.weights.recipes import Recipe
from pumice.weights.references import Reference
from pumice.weights.sources import CompileWith, first_binding


def build(source: object, example_inputs: Any, options: Options) -> Bundle:
    if isinstance(source, Mapping):  # Once exported, a source carries its own shapes.
        options = replace(options, dynamic_shapes=None)
    return build_captured(capture_source(source, example_inputs, options, checked=False), options).bundle


def capture_source(source: object, example_inputs: Any, options: Options, *, checked: bool = True) -> list[Captured]:
    """Exports a model, or reads it, and gives its methods. `checked` holds the names in the options against it."""
    if isinstance(source, Captured):  # From the torch.compile backend.
        check_choices([source.module], options)
        return [source]
    traced = traces(source, example_inputs, options.dynamic_shapes)
    if checked:
        check_choices((trace.program for trace in traced.values()), options)
    table = decompositions(options)
    return [capture_with_variants(name, trace, table) for name, trace in traced.items()]


def exported_sources(methods: Sequence[Captured]) -> dict[str, ExportedProgram]:
    """What each method and variant was made from, by its name."""
    return {each.name: each.source for method in methods for each in (method, *method.variants) if each.source}


def build_captured(methods: Sequence[Captured], options: Options) -> Binding:
    """Compiles functional graphs that were traced with `decompositions(options)`. It changes them."""
    return _bound(*_prepared(methods, options), options)


def build_described(
    describe: Callable[[], str],
    references: Mapping[str, Reference],
    capture: Callable[[], Sequence[Captured]],
    options: Options,
    *,
    in_memory: bool = False,
) -> Binding:
    """It is captured only if the cache has nothing for its description.

    That must say all that the graphs depend on, but for the values of the `references`, or raise `Unwritable`. Those
    are what its weights are deferred to, or else, if they are `in_memory`, its whole state dict.
    """
    try:
        # Only its graph says what a registered function does.
        known = Described(describe(), references, *_resolved(options)) if is_wanted(options) and not RULES else None
    except Unwritable:
        known = None
    if known is None:
        return build_captured(capture(), options)
    prepared = functools.cache(lambda: _prepared(capture(), options, cached=in_memory))

    def compile_later(evaluator: Evaluator) -> Compiled:
        return prepared()[0](evaluator)

    return _bound(*known.find(compile_later) or known.adding(*prepared(), are_loaded=in_memory), options)


def _prepared(methods: Sequence[Captured], options: Options, *, cached: bool = True) -> tuple[CompileWith, Checkpoint]:
    for method in methods:
        for each in (method, *method.variants):
            share_repeats(each.module.graph)
    stored = StoredTensors(methods)
    states = find_states(methods, stored.sources)
    return partial(_compile, methods, stored, states, *_resolved(options), cached), stored.checkpoint


def _resolved(options: Options) -> tuple[Options, bool]:
    """With its targets, and whether there is a GPU to help. A file for any other target must not depend on that."""
    targets = targets_of(options)
    return replace(options, targets=targets), options.targets == ("local",) and not targets[0].software


def _bound(compile_with: CompileWith, checkpoint: Checkpoint, options: Options) -> Binding:
    binding = first_binding(compile_with, checkpoint, partial(_compile_step, options.device))
    _warn_of_host_calls(binding.bundle.plans, options)
    return binding


def _compile_step(device: Any, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], shapes: Any) -> Program:
    return Program(build(module, inputs, Options(dynamic_shapes=shapes, fallback="error", device=device)), device)


def _compile(
    methods: Sequence[Captured],
    stored: StoredTensors,
    states: Mapping[fx.Node, Tensor],
    options: Options,
    has_gpu: bool,
    cached: bool,
    evaluator: Evaluator,
) -> Compiled:
    """It sees the weights only through the questions that it asks."""

    def afresh() -> Compiled:
        compilation = _Compilation(methods, constants, states, options, has_gpu)
        targets = targets_of(options)
        with slang.starting_meanwhile(spirv_version(targets[0])):
            plans = plans_for(targets, compilation.plan)
        _check(plans, compilation.kernels | {key: evaluator.stream(x) for key, x in compilation.recipes.items()})
        places = tuple(compilation.places[plan.target] for plan in plans)
        return Compiled(plans, compilation.kernels, compilation.recipes, tuple(assumptions), places)

    with asking(evaluator) as assumptions:
        constants = stored.constants()
        if not cached:
            return afresh()
        return compiled_once(afresh, methods, constants, states, options, evaluator, has_gpu=has_gpu)


def _check(plans: Sequence[Plan], blobs: Mapping[str, Blob | Streamed]) -> None:
    try:
        for plan in plans:
            validate(plan, blobs, trusted=True)
    except FileFormatError as error:
        raise LoweringError(f"The program would not run: {error}. That is a bug in Pumice; please report it.") from None


def decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    """How to say, in terms of others, each operator that is neither lowered nor named in `host_ops`."""

    def whole(op: Any) -> bool:
        lowered = op in LOWERINGS or (op in COMPLEX_LOWERINGS and op not in DECOMPOSITIONS)
        return (lowered and op not in RULES) or any(names_operator(choice, str(op)) for choice in options.host_ops)

    table = (
        dict(torch.export.default_decompositions().materialize()) | DECOMPOSITIONS | torchao_operators.decompositions()
    )
    return {op: rule for op, rule in (table | RULES).items() if not whole(op)}


def targets_of(options: Options) -> tuple[Target, ...]:
    choices = (each for choice in options.targets for each in (DESKTOP if choice == "desktop" else (choice,)))
    return tuple(_target(choice, options) for choice in choices)


def _target(choice: object, options: Options) -> Target:
    if isinstance(choice, Target):
        return choice
    if choice == "local":
        return open_device(options.device).target
    return find_target(choice)


class _Compilation:
    """What a program's targets have in common: its ATen graphs, constants and state."""

    def __init__(
        self,
        methods: Sequence[Captured],
        stored: Mapping[fx.Node, Any],
        states: Mapping[fx.Node, Tensor],
        options: Options,
        has_gpu: bool,
    ) -> None:
        self.kernels: dict[str, Blob] = {}
        self.recipes: dict[str, Recipe] = {}
        self.places: dict[Target, tuple[State, ...]] = {}
        self._options, self._dump = options, Dump()
        self._general = methods
        self._methods = [each for method in methods for each in (method, *method.variants)]
        for method in self._methods:
            self._dump(f"{method.name}-aten.txt", method.module.graph.__str__)
        self._states = states
        self._constants = {method.name: find_constants(method, stored, states, options) for method in self._methods}
        self._notes: list[str] = []
        if options.quantize:
            packed, self._notes = quantize_layers(
                [*self._constants.values()], int(options.quantize.removeprefix("int")), has_device=has_gpu
            )
            self._constants = {name: known | packed for name, known in self._constants.items()}

    def plan(self, target: Target) -> Plan:
        own_states: dict[str, Tensor] = {}  # Those that lowerings add, such as the random counter.
        notes, served = list(self._notes), {}
        for method in progress.track(self._general, "Lowering", len(self._general)):
            served[method.name] = self._with_step(method, target, own_states, notes)
            for variant in method.variants:
                try:
                    served[variant.name] = self._with_step(variant, target, own_states, notes)
                except LoweringError as error:
                    notes.append(f"{method.name} refuses some sizes of 0 or 1, since there {error}")
        optimised = list(served.values())
        segments = optimise_together(
            [segment for method in optimised for segment in method.segments], self._options, target
        )
        remaining = iter(segments)
        optimised = [method.with_segments(remaining) for method in optimised]
        nodes = [node for segment in segments for node in segment.nodes if not isinstance(node, Check)]
        choices = dict(zip(nodes, tuning.choose(nodes, target, self._options), strict=True))
        builder = PlanBuilder(target, choices, self._dump, self._options.storage)
        plan = builder.plan(optimised, self._options.precision or "fp32", list(dict.fromkeys(notes)))
        self.kernels |= builder.blobs
        self.recipes |= builder.recipes
        self.places[target] = builder.state.states
        return replace(plan, methods=self._with_variants(plan.methods))

    def _with_step(
        self, method: Captured, target: Target, own_states: dict[str, Tensor], notes: list[str]
    ) -> OptimisedMethod:
        graph, general = self._optimise(method, Builder(target, self._options, own_states), {})
        notes += graph.notes
        length = step_length(graph) if self._options.fuse else None
        excluded = [{str(symbol): bounds for symbol, bounds in x.box.items()} for x in method.exclusions]
        if length is not None and {length.name: (1, 1)} not in excluded:
            with contextlib.suppress(LoweringError):  # The general kernels serve.
                _, step = self._optimise(method, Builder(target, self._options, own_states), {length.name: 1})
                return general.with_step(length, step)
        return general

    def _with_variants(self, assembled: Sequence[Method]) -> tuple[Method, ...]:
        strides = {method.name: input_strides(method) for method in self._methods}
        known = {method.name: with_strides(method, strides[method.name]) for method in assembled}
        return tuple(
            replace(known[method.name], variants=tuple(known[x.name] for x in method.variants if x.name in known))
            for method in self._general
        )

    def _optimise(self, method: Captured, builder: Builder, fixed: Mapping[str, int]) -> tuple[Graph, OptimisedMethod]:
        """The method as it was lowered, and as it will run."""
        name, target = method.name + "".join(f"-{symbol}={size}" for symbol, size in fixed.items()), builder.target

        def observe(stage: str, graph: Graph) -> None:
            self._dump(f"{name}-{stage}.txt", partial(show_graph, graph))

        while True:
            graph, signature = lower(method, self._constants[method.name], self._states, builder, fixed)
            if not (unserved := sizes_to_read(graph, signature.inputs, target) if builder.measured else None):
                break
            builder = Builder(target, builder.options, builder.states, read=builder.read | unserved)
        observe("lowered", graph)
        stages = optimise(graph, signature, target, self._options, partial(has_template, target=target), observe)
        return graph, OptimisedMethod(signature, stages, blame=Blame(graph, self._options.keep_fp32))


def _warn_of_host_calls(plans: Sequence[Plan], options: Options) -> None:
    stages = (stage for plan in plans for method in plan.all_methods for stage in leaves(method.stages))
    calls = {(x.origin, x.reason): x for x in stages if isinstance(x, HostCall)}.values()
    unasked = [x for x in calls if not any(names_operator(choice, x.origin.op) for choice in options.host_ops)]
    if unasked:
        first = unasked[0]
        others = f" So do {len(unasked) - 1} more; program.report() lists them." if len(unasked) > 1 else ""
        message = f"{first.origin} {first.reason}, so it runs on the host.{others}"
        message += " pumice.register can put it on the GPU." * first.reason.endswith("a custom operator")
        warnings.warn(message, PumiceWarning, stacklevel=5)
