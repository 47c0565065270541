"""The compiler from end to end: export, capture, lower, optimise, choose kernels, assemble."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx
from torch._ops import OpOverload

from pumice import progress, tuning
from pumice.assembly.plans import OptimisedMethod, PlanBuilder
from pumice.debug import Dump
from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend.capture import Captured, capture
from pumice.frontend.export import exported_programs
from pumice.frontend.folding import share_repeats
from pumice.frontend.origins import names_operator
from pumice.ir.graph import Check, Graph, Tensor
from pumice.ir.printing import show_graph
from pumice.kernels.generate import has_template
from pumice.lowering.builder import Builder
from pumice.lowering.method import find_constants, find_states, lower
from pumice.lowering.registry import COMPLEX_LOWERINGS, DECOMPOSITIONS, LOWERINGS
from pumice.options import Options
from pumice.passes.pipeline import optimise
from pumice.passes.variants import step_length
from pumice.plan.model import Blob, Bundle, HostCall, Plan
from pumice.plan.target import Target
from pumice.vulkan import open_device


def build(source: object, example_inputs: Any, options: Options) -> Bundle:
    targets = [_target(choice, options) for choice in options.targets]
    dump = Dump()

    def whole(op: OpOverload) -> bool:
        lowered = op in LOWERINGS or (op in COMPLEX_LOWERINGS and op not in DECOMPOSITIONS)
        return lowered or any(names_operator(choice, str(op)) for choice in options.host_ops)

    methods = []
    shapes = None if isinstance(source, Mapping) else options.dynamic_shapes
    for name, program in exported_programs(source, example_inputs, shapes).items():
        method = capture(
            name, program, whole=whole, decompositions=DECOMPOSITIONS, dynamic_shapes=options.dynamic_shapes
        )
        share_repeats(method.module.graph)
        dump(f"{name}-aten.txt", method.module.graph.__str__)
        methods.append(method)
    states = find_states(methods)
    constants = [find_constants(method, states, options) for method in methods]
    blobs: dict[str, Blob] = {}
    plans = tuple(_plan(methods, constants, states, target, options, blobs, dump) for target in targets)
    _warn_of_host_calls(plans, options)
    return Bundle(plans, blobs)


def _target(choice: object, options: Options) -> Target:
    if isinstance(choice, Target):
        return choice
    if choice == "local":
        return open_device(options.device).target
    raise LoweringError(f"the target {choice!r} is not known.")


def _plan(
    methods: Sequence[Captured],
    constants: Sequence[Mapping[fx.Node, Any]],
    states: Mapping[fx.Node, Tensor],
    target: Target,
    options: Options,
    blobs: dict[str, Blob],
    dump: Dump,
) -> Plan:
    shared_states: dict[str, Tensor] = {}
    optimised, notes = [], []
    for method, known in progress.track(zip(methods, constants, strict=True), "Lowering", len(methods)):

        def compiled(fixed: Mapping[str, int], method: Captured = method, known: Any = known) -> tuple[Graph, OptimisedMethod]:
            name = method.name + "".join(f"-{symbol}={size}" for symbol, size in fixed.items())

            def observe(stage: str, graph: Graph) -> None:
                dump(f"{name}-{stage}.txt", partial(show_graph, graph))

            graph, signature = lower(method, known, states, Builder(target, options, shared_states), fixed)
            observe("lowered", graph)
            stages = optimise(graph, signature, target, options, partial(has_template, target=target), observe)
            return graph, OptimisedMethod(signature, stages)

        graph, general = compiled({})
        notes += graph.notes
        if options.fuse and (length := step_length(graph)) is not None:
            # An operator may mean something else at a length of one, as `squeeze` does. The general kernels then serve.
            with contextlib.suppress(LoweringError):
                general = general.with_step(length, compiled({length.name: 1})[1])
        optimised.append(general)
    nodes = [node for method in optimised for node in method.nodes if not isinstance(node, Check)]
    choices = dict(zip(nodes, tuning.choose(nodes, target, options), strict=True))
    return PlanBuilder(target, choices, blobs, dump).plan(optimised, options.precision, list(dict.fromkeys(notes)))


def _warn_of_host_calls(plans: Sequence[Plan], options: Options) -> None:
    calls = (
        stage for plan in plans for method in plan.methods for stage in method.stages if isinstance(stage, HostCall)
    )
    unasked = [x for x in calls if not any(names_operator(choice, x.origin.op) for choice in options.host_ops)]
    if unasked:
        first = unasked[0]
        others = f" So do {len(unasked) - 1} more; program.report() lists them." if len(unasked) > 1 else ""
        message = f"{first.origin.op} at {first.origin.source} {first.reason}, so it runs on the host.{others}"
        warnings.warn(message, PumiceWarning, stacklevel=4)
