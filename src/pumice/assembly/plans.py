"""Puts one target's plan together."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pumice.assembly.alternatives import Variant, variants
from pumice.assembly.blocks import Blocks, WeightImages
from pumice.assembly.grids import Grids
from pumice.assembly.held import share_blocks
from pumice.assembly.joining import either, host_pattern, host_tensors
from pumice.assembly.kernels import compile_kernels, spirv_version
from pumice.assembly.overflows import Blame
from pumice.assembly.resuming import in_runs
from pumice.assembly.sizes import plan_size
from pumice.assembly.turns import turns_at_once
from pumice.assembly.values import HostValues
from pumice.assembly.windows import Windows
from pumice.debug import Dump
from pumice.errors import LoweringError
from pumice.ir.control import Branch, ReadSize, Repeat, Stages, segments_in, with_segments
from pumice.ir.forms import OncePerForm
from pumice.ir.graph import Check, Condition, Graph, Held, HostCall, Node, Role, Signature, Tensor
from pumice.ir.index import INT32_MAX, Atom, Counted, Index, Symbol, counts, symbols
from pumice.ir.index_ranges import interval, known_le, with_sizes
from pumice.ir.rooms import room
from pumice.kernels.generate import candidates
from pumice.kernels.launch import FIRST_SITE, Launch
from pumice.kernels.loops.kernel import generate_check
from pumice.kernels.ranges import kernels_for_each, ranges
from pumice.kernels.toolchain.slang import Queue
from pumice.kernels.work import work_of
from pumice.passes.buffers.images import choose_images
from pumice.passes.buffers.memory import padded_bytes, plan_memory
from pumice.passes.graph.ordering import waves
from pumice.plan import model
from pumice.plan.sizes import SizeOp
from pumice.plan.target import Target
from pumice.weights.recipes import Recipe


@dataclass(frozen=True)
class OptimisedMethod:
    signature: Signature
    stages: Stages
    blame: Blame
    step: "tuple[Symbol, OptimisedMethod] | None" = None  # What runs instead when that size is one.

    @property
    def segments(self) -> list[Graph]:
        return [*segments_in(self.stages), *(self.step[1].segments if self.step else ())]

    def with_segments(self, segments: Iterator[Graph]) -> "OptimisedMethod":
        """Takes as many as it has, in their order."""
        stages = with_segments(self.stages, lambda _: [next(segments)])
        return replace(self, stages=stages, step=self.step and (self.step[0], self.step[1].with_segments(segments)))

    def with_step(self, length: Symbol, step: "OptimisedMethod") -> "OptimisedMethod":
        """Unchanged, unless both are one segment that meets the host in the same way."""
        alike = host_pattern(self.signature) == host_pattern(step.signature)
        single = all(len(x.stages) == 1 and isinstance(x.stages[0], Graph) for x in (self, step))
        return replace(self, step=(length, step)) if alike and single else self


@dataclass(frozen=True)
class _Scope:
    """What the stages of one method share."""

    blame: Blame
    values: HostValues
    conditions: list[Condition]
    held: Mapping[Held, int]


class PlanBuilder:
    def __init__(self, target: Target, choices: Mapping[Node, Hashable], dump: Dump, storage: str) -> None:
        self._target, self._choices, self._dump = target, choices, dump
        self.blobs: dict[str, model.Blob] = {}  # The kernels'.
        self.recipes: dict[str, Recipe] = {}
        self._weights = Blocks(target.limits, self.recipes, shared=True)
        self.state = Blocks(target.limits, self.recipes, shared=False)
        self._images = WeightImages(self.recipes)
        self._textures = storage == "texture"
        self._kernels: dict[str, tuple[int, Launch]] = {}
        self._queue = Queue(spirv_version(target))
        most = kernels_for_each(choices)
        self._ranges = OncePerForm(lambda node, first: ranges(node, target, first, most))
        self._launch = OncePerForm(lambda node, sizes: sizes.launch(node, target))

    def plan(self, methods: Sequence[OptimisedMethod], precision: str, notes: Sequence[str]) -> model.Plan:
        blame = Blame.together([method.blame for method in methods])
        with contextlib.closing(self._queue) as queue:
            assembled = tuple(self._method(method, blame) for method in methods)
            for number, launch in self._kernels.values():
                self._dump(f"kernel{number}-{launch.name}.slang", launch.source.__str__)
            kernels = compile_kernels([launch for _, launch in self._kernels.values()], self._target, self.blobs, queue)
        return model.Plan(
            self._target,
            precision,
            kernels,
            self._weights.blocks,
            self.state.blocks,
            assembled,
            tuple(notes),
            self._images.images,
        )

    def _method(self, method: OptimisedMethod, blame: Blame) -> model.Method:
        signature, values = method.signature, HostValues(self.recipes)
        inputs = values.supplied(signature.inputs)
        conditions = list(signature.conditions)
        scope = _Scope(blame, values, conditions, share_blocks(method.stages))
        stages = tuple(self._stages(method.stages, scope))
        if method.step:
            length, step = method.step
            (general,), (graph,) = stages, step.stages
            assert isinstance(general, model.Segment) and isinstance(graph, Graph)
            values.alias(host_tensors(step.signature), host_tensors(signature))
            stages = (either(plan_size(length), general, self._segment(graph, scope, general)),)
        outputs = tuple(map(values.number, signature.outputs))
        write_backs = tuple(
            model.WriteBack(values.number(old), values.number(new)) for old, new in signature.write_backs
        )
        required = (
            model.Condition(SizeOp("le", (0, plan_size(x.margin))), x.message) for x in dict.fromkeys(conditions)
        )
        return model.Method(
            signature.name,
            tuple(values.values),
            signature.arguments,
            inputs,
            signature.results,
            outputs,
            stages,
            tuple(values.symbols.values()),
            tuple(required),
            write_backs,
        )

    def _stages(self, stages: Stages, scope: _Scope) -> Iterator[model.Stage]:
        values = scope.values
        for stage in stages:
            match stage:
                case Graph():
                    yield self._segment(stage, scope)
                case HostCall():
                    numbers = tuple(map(values.number, stage.inputs)), values.supplied(stage.outputs)
                    yield model.HostCall(stage.origins[0], stage.reason, stage.arguments, *numbers, stage.function)
                case ReadSize():  # A symbol is bound as soon as a segment has made its value.
                    values.supplied(stage.inputs)
                case Branch():
                    then, otherwise = (tuple(self._stages(body, scope)) for body in stage.bodies)
                    yield model.If(plan_size(stage.turns), then, otherwise)
                case Repeat():
                    body = tuple(self._stages(stage.bodies[0], scope))
                    more, at_once = values.number(stage.more), turns_at_once(body, self._target)
                    yield model.While(plan_size(stage.turns), body, more, stage.origins[0], at_once)

    def _segment(self, graph: Graph, scope: _Scope, sibling: model.Segment | None = None) -> model.Segment:
        """With a `sibling`, inputs, outputs, checks and overflows are numbered on from that segment's."""
        ordered = waves(graph)
        texels = self._texels(graph) if self._textures else {}
        memory = plan_memory(ordered, self._target.limits, texels)
        images = list(sibling.images if sibling else ())
        overflows = list(sibling.overflows if sibling else ())
        edges: dict[Role, list[int]] = {Role.INPUT: [], Role.OUTPUT: []}
        dispatches: list[model.Dispatch] = []
        checks: list[model.Check] = []
        if sibling:
            edges, checks = {Role.INPUT: [*sibling.inputs], Role.OUTPUT: [*sibling.outputs]}, [*sibling.checks]
        state_written = late_checks = False
        windows = Windows(self._weights, self.state, memory, scope.values, edges, self._images, len(images), scope.held)
        grids, apart, previous = Grids(memory, self._target), True, set[Tensor]()
        for wave in ordered:
            first, may_join, apart = len(dispatches), not apart, True
            for node in wave:
                generated = partial(self._generate, check=len(checks), texels=texels)
                ways = variants(node, generated, windows, self._target, texels)
                if isinstance(node, Check):
                    checks.append(_explained(node, graph))
                    late_checks |= state_written
                state_written |= any(x.role is Role.STATE for x in node.writes)
                # A shared window covers the tensors between its own, which others of the wave may be writing.
                bindings = (binding for way in ways for binding in way.launch.bindings)
                spans = any(x.neighbours and x.tensor.role is not Role.CONSTANT for x in bindings)
                barrier, apart = (apart or spans) and bool(dispatches), spans
                for way in ways:
                    scope.conditions.extend(self._conditions(way.launch, node))
                    way = replace(way, launch=_told(way.launch, {FIRST_SITE: len(overflows), **dict(node.offsets)}))
                    overflows += (scope.blame.overflow(node, site) for site in way.launch.sites)
                    dispatches.append(replace(self._dispatch(way, windows, grids), barrier=barrier))
            while grids.unwritten:  # Beside the wave before, unless that is where its sizes come from.
                (way,) = self._generate(writer := grids.unwritten.pop(), 0, texels)
                barrier = not may_join or not previous.isdisjoint(writer.reads)
                dispatches.insert(first, replace(self._dispatch(way, windows, grids), barrier=barrier))
            previous = {x for node in wave for x in node.writes}
        told = (x for node in graph.nodes for x in node.writes if x.host and isinstance(x.host.size, Counted))
        scope.values.supplied(tuple(told))
        arenas = tuple(map(plan_size, memory.arenas + grids.arenas))
        inputs, outputs = tuple(edges[Role.INPUT]), tuple(edges[Role.OUTPUT])
        images += (model.Image(plan_size(size), texel) for size, texel in memory.images)
        return model.Segment(
            inputs,
            outputs,
            arenas,
            tuple(dispatches),
            tuple(checks),
            late_checks,
            tuple(images),
            overflows=tuple(overflows),
        )

    def _dispatch(self, variant: Variant, windows: Windows, grids: Grids) -> model.Dispatch:
        node, launch = variant.node, variant.launch
        if (bound := windows.bind(launch)) is None:
            raise _refusal(node, f"reads more than a kernel on {self._target.name} can bind")
        self._queue.add(launch.source)
        (x, y, z), work = (plan_size(room(count)) for count in launch.groups), work_of(node, launch)
        dispatch = model.Dispatch(
            kernel=self._kernels.setdefault(launch.source, (len(self._kernels), launch))[0],
            windows=bound[0],
            constants=bound[1],
            groups=(x, y, z),
            barrier=True,
            guard=variant.guard,
            loops=variant.loops,
            origins=node.origins,
            flops=plan_size(room(launch.flops)),
            work=plan_size(room(work)),
            indirect=grids.window(launch.groups, work, node.origins),
        )
        return in_runs(dispatch, launch.steps_at_once)

    def _generate(self, node: Node, check: int, texels: Mapping[Tensor, int]) -> list[Variant]:
        images = tuple((x, texels[x.whole]) for x in dict.fromkeys(node.reads + node.writes) if x.whole in texels)
        placed = replace(node, images=images) if images else node
        if isinstance(placed, Check):
            return [Variant(node, generate_check(placed, self._target, check))]
        # A node that was cut to fit the bindings is new, and takes its default.
        choice = self._choices[node] if node in self._choices else next(candidates(node, self._target))
        return [Variant(node, self._launch(placed, x), plan_size(x.holds)) for x in self._ranges(node, choice)]

    def _texels(self, graph: Graph) -> dict[Tensor, int]:
        """Only a kernel's generator knows how wide its stores come out, so each is first generated for buffers."""
        stores = {}
        for node in graph.nodes:
            ways = self._generate(node, 0, {})
            widths = [store for way in ways for store in way.launch.narrowest_stores]
            stores[node] = dict(sorted(widths, key=lambda store: -store[1]))  # The narrowest comes last, and stays.
        return choose_images(stores, self._target.limits)

    def _conditions(self, launch: Launch, node: Node) -> list[Condition]:
        """What a launch needs of the dynamic sizes. What it can never have is refused now."""
        limits, conditions = self._target.limits, list(launch.conditions)
        buffers = sum(not binding.image for binding in launch.bindings)
        if buffers > limits.bindings or 4 * len(launch.constants) > limits.push_constant_bytes:
            raise _refusal(node, f"needs more buffers or sizes than a kernel on {self._target.name} can have")
        for binding in launch.bindings:
            tensor = binding.tensor
            if interval(padded_bytes(tensor))[0] > limits.buffer_range:
                raise _refusal(
                    node, f"has a tensor of more than the {limits.buffer_range} bytes that a kernel can bind"
                )
            if limits.buffer_range // tensor.dtype.itemsize > INT32_MAX and not known_le(tensor.numel, INT32_MAX):
                conditions.append(
                    Condition(INT32_MAX - tensor.numel, "a tensor has too many elements for 32-bit indices")
                )
        for condition in conditions:
            if known_le(condition.margin, -1):
                raise _refusal(node, f"cannot run: {condition.message}")
        return conditions


def _told(launch: Launch, sizes: Mapping[Atom, Index]) -> Launch:
    """With the values of those sizes that belong to one dispatch."""
    told = (
        x if isinstance(x, Tensor) or symbols(x).isdisjoint(sizes) else with_sizes(x, sizes) for x in launch.constants
    )
    return replace(launch, constants=tuple(told))


def _refusal(node: Node, reason: str) -> LoweringError:
    origin = next((x for x in node.origins if x.source), node.origins[0])
    if not origin.source and origin.op.startswith(("output", "update of")):  # A copy, and no operator.
        return LoweringError(f"The {origin.op} {reason}. Make it smaller.")
    return LoweringError(f"{origin} {reason}. Make it smaller, or name the operator in host_ops.")


def _explained(check: Check, graph: Graph) -> model.Check:
    message = check.message + _blame(check, graph)
    if counts(check.bound):  # The host has yet to learn it when it finds that the check has failed.
        return model.Check(message.replace("{bound}", f"{check.bound}, which depends on data"))
    return model.Check(message, plan_size(check.bound))


def _blame(check: Check, graph: Graph) -> str:
    """Names the inputs and state that a checked value comes from."""
    seen, waiting = set(check.reads), list(check.reads)
    sources: list[Tensor] = []
    while waiting:
        tensor = waiting.pop()
        sources += [tensor] if tensor.role in (Role.INPUT, Role.STATE) and not tensor.held else []
        fresh = [x for x in graph.writer[tensor].reads if x not in seen] if tensor in graph.writer else []
        seen.update(fresh)
        waiting += fresh
    names = sorted({f"{x.role.value} '{x.whole.name}'" for x in sources})
    return f". It comes from {' and '.join(names[:4])}" if names else ""
