"""Puts one target's plan together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from pumice.assembly.blocks import Blocks
from pumice.assembly.kernels import compile_kernels
from pumice.assembly.sizes import plan_size
from pumice.assembly.values import HostValues
from pumice.debug import Dump
from pumice.errors import LoweringError
from pumice.ir.graph import Check, Condition, Graph, HostCall, Node, Role, Signature, Tensor
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.ranges import interval, known_le
from pumice.kernels.generate import generate
from pumice.kernels.launch import Binding, Launch
from pumice.kernels.loops import generate_check
from pumice.passes.memory import Memory, padded_bytes, plan_memory
from pumice.passes.ordering import waves
from pumice.plan import model
from pumice.plan.model import Space
from pumice.plan.sizes import SizeOp
from pumice.plan.target import Target


@dataclass(frozen=True)
class OptimisedMethod:
    signature: Signature
    stages: Sequence[Graph | HostCall]

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages if isinstance(stage, Graph) for node in stage.nodes]


class PlanBuilder:
    def __init__(
        self, target: Target, choices: Mapping[Node, Hashable], blobs: dict[str, model.Blob], dump: Dump
    ) -> None:
        self._target, self._choices, self._blobs, self._dump = target, choices, blobs, dump
        self._weights = Blocks(target.limits, blobs, shared=True)
        self._state = Blocks(target.limits, blobs, shared=False)
        self._kernels: dict[str, tuple[int, Launch]] = {}

    def plan(self, methods: Sequence[OptimisedMethod], precision: str, notes: Sequence[str]) -> model.Plan:
        assembled = tuple(map(self._method, methods))
        for number, launch in self._kernels.values():
            self._dump(f"kernel{number}-{launch.name}.slang", launch.source.__str__)
        kernels = compile_kernels([launch for _, launch in self._kernels.values()], self._target, self._blobs)
        return model.Plan(
            self._target, precision, kernels, self._weights.blocks, self._state.blocks, assembled, tuple(notes)
        )

    def _method(self, method: OptimisedMethod) -> model.Method:
        signature, values = method.signature, HostValues(self._blobs)
        inputs = values.supplied(signature.inputs)
        conditions = list(signature.conditions)
        stages: list[model.Segment | model.HostCall] = []
        for stage in method.stages:
            if isinstance(stage, HostCall):
                numbers = tuple(map(values.number, stage.inputs)), values.supplied(stage.outputs)
                stages.append(model.HostCall(stage.origins[0], stage.reason, stage.arguments, *numbers))
            else:
                stages.append(self._segment(stage, values, conditions))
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
            tuple(stages),
            tuple(values.symbols.values()),
            tuple(required),
            write_backs,
        )

    def _segment(self, graph: Graph, values: HostValues, conditions: list[Condition]) -> model.Segment:
        ordered = waves(graph)
        memory = plan_memory(ordered, self._target.limits)
        edges: dict[Role, list[int]] = {Role.INPUT: [], Role.OUTPUT: []}
        dispatches: list[model.Dispatch] = []
        checks: list[model.Check] = []
        state_written = late_checks = False
        for wave in ordered:
            for position, node in enumerate(wave):
                if isinstance(node, Check):
                    launch = generate_check(node, self._target, len(checks))
                    checks.append(model.Check(node.message + _blame(node, graph), plan_size(node.bound)))
                    late_checks |= state_written
                else:
                    launch = generate(node, self._target, self._choices[node])
                state_written |= any(x.role is Role.STATE for x in node.writes)
                conditions += self._conditions(launch, node)
                dispatch = model.Dispatch(
                    kernel=self._kernels.setdefault(launch.source, (len(self._kernels), launch))[0],
                    windows=tuple(self._window(x, memory, values, edges) for x in launch.bindings),
                    constants=tuple(map(plan_size, launch.constants)),
                    groups=(plan_size(launch.groups[0]), plan_size(launch.groups[1]), plan_size(launch.groups[2])),
                    barrier=position == 0 and bool(dispatches),
                    origins=node.origins,
                    flops=plan_size(launch.flops),
                )
                dispatches.append(dispatch)
        arenas = tuple(map(plan_size, memory.arenas))
        inputs, outputs = tuple(edges[Role.INPUT]), tuple(edges[Role.OUTPUT])
        return model.Segment(inputs, outputs, arenas, tuple(dispatches), tuple(checks), late_checks=late_checks)

    def _window(
        self, binding: Binding, memory: Memory, values: HostValues, edges: dict[Role, list[int]]
    ) -> model.Window:
        tensor = binding.tensor
        offset: Index = tensor.start * tensor.dtype.itemsize
        if tensor.role is Role.TEMPORARY:
            space, (buffer, offset) = Space.ARENA, memory.places[tensor]
        elif tensor.role in edges:
            numbers, number = edges[tensor.role], values.number(tensor)
            numbers += [] if number in numbers else [number]
            space, buffer = Space(tensor.role.value), numbers.index(number)
        elif tensor.role is Role.STATUS:
            space, buffer = Space.STATUS, 0
        else:
            space, blocks = (Space.STATE, self._state) if tensor.role is Role.STATE else (Space.WEIGHTS, self._weights)
            buffer, start = blocks.place(tensor.whole)
            offset += start
        return model.Window(space, buffer, plan_size(offset), plan_size(padded_bytes(tensor)), binding.writes)

    def _conditions(self, launch: Launch, node: Node) -> list[Condition]:
        """What a launch needs of the dynamic sizes. What it can never have is refused now."""
        limits, conditions = self._target.limits, list(launch.conditions)
        if len(launch.bindings) > limits.bindings or 4 * len(launch.constants) > limits.push_constant_bytes:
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


def _refusal(node: Node, reason: str) -> LoweringError:
    origin = next((x for x in node.origins if x.source), node.origins[0])
    return LoweringError(f"{origin.op} at {origin.source} {reason}. Make it smaller, or name the operator in host_ops.")


def _blame(check: Check, graph: Graph) -> str:
    """Names the inputs and state that a checked value comes from."""
    seen, waiting = set(check.reads), list(check.reads)
    sources: list[Tensor] = []
    while waiting:
        tensor = waiting.pop()
        sources += [tensor] if tensor.role in (Role.INPUT, Role.STATE) else []
        fresh = [x for x in graph.writer[tensor].reads if x not in seen] if tensor in graph.writer else []
        seen.update(fresh)
        waiting += fresh
    names = sorted({f"{x.role.value} '{x.whole.name}'" for x in sources})
    return f". It comes from {' and '.join(names[:4])}" if names else ""
