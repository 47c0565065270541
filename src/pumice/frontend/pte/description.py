"""How ExecuTorch divided a program between its backends and the host."""

from dataclasses import dataclass

from pumice.frontend.pte.flat import pick
from pumice.frontend.pte.model import Call, DelegateCall, Method


@dataclass(frozen=True)
class Step:
    """A blob, or one operator on the host."""

    backend: str | None
    """None on the host."""
    operators: tuple[str, ...]
    """Empty for a blob of a backend other than Vulkan."""


@dataclass(frozen=True)
class MethodDescription:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Each is a type such as ``float32[<=4, <=16]``, or the value itself where that is fixed."""
    steps: tuple[Step, ...]

    @property
    def blobs(self) -> int:
        return sum(step.backend is not None for step in self.steps)

    @property
    def host_calls(self) -> int:
        return len(self.steps) - self.blobs


@dataclass(frozen=True)
class Description:
    methods: tuple[MethodDescription, ...]


def describe_method(method: Method) -> MethodDescription:
    steps = []
    for instruction in method.instructions:
        if isinstance(instruction, Call):
            steps.append(Step(None, (instruction.operator,)))
        elif isinstance(instruction, DelegateCall):
            calls = instruction.blob.calls if instruction.blob else ()
            steps.append(Step(instruction.backend, tuple(call.operator for call in calls)))
    inputs, outputs = (
        tuple(str(pick(method.values, number, "value")) for number in numbers)
        for numbers in (method.inputs, method.outputs)
    )
    return MethodDescription(method.name, inputs, outputs, tuple(steps))
