"""Puts a Vulkan blob's operators into the routine of the method that calls it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pumice.errors import FileFormatError
from pumice.frontend.pte import operators
from pumice.frontend.pte.flat import damaged, pick
from pumice.frontend.pte.model import Blob, Call, SymbolicInt, TensorValue, Value, ValueList
from pumice.frontend.pte.routine import Argument, Routine, Step, Variable
from pumice.frontend.pte.storage import Storage

_NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}
_PREPACK = "et_vk.prepack.default"


def convert(routine: Routine, source: Argument, result: Variable, name: str = "a blob's edge") -> Variable:
    """Add a step that only gives ``source`` the type of ``result``."""
    routine.steps.append(Step(name, operators.Operator(lambda arguments, _: arguments[0]), (source,), (result,)))
    return result


@dataclass(frozen=True)
class Pairing:
    """Which of an instruction's arguments go with a blob's inputs and outputs, by position."""

    inputs: tuple[int, ...]
    """For each input of the blob, its argument."""
    outputs: dict[int, int]
    """For each argument that receives a result, the blob's output."""
    swallowed: int
    """How many outputs of the blob go nowhere: they are the new values of mutable buffers."""


def pair(blob: Blob, arguments: Sequence[Value], known_inputs: int) -> Pairing:
    """Match arguments to a blob, given that the first ``known_inputs`` of them are read, not written.

    ExecuTorch 1.4 drops unused inputs and repeated outputs from the blob but not from the instruction. Types and order
    often leave one reading even so; where they do not, the file is refused.
    """
    inputs, outputs = ([pick(blob.values, n, "value") for n in ns] for ns in (blob.inputs, blob.outputs))
    for split in range(max(known_inputs, len(inputs)), len(arguments) + 1):
        written = _pair_outputs(outputs, arguments[split:])
        read = _earliest_match(inputs, arguments[:split]) if written is not None else None
        if written is None or read is None:
            continue
        backwards = _earliest_match(inputs[::-1], arguments[:split][::-1]) or ()
        if read != tuple(split - 1 - n for n in reversed(backwards)):
            break
        swallowed = len(outputs) - len(set(written))
        return Pairing(read, dict(enumerate(written, split)), swallowed)
    raise FileFormatError(
        f"a Vulkan blob with {len(inputs)} inputs and {len(outputs)} outputs is called with {len(arguments)} "
        "arguments, and the file does not say which is which. ExecuTorch 1.4 writes this for an input that a blob "
        "does not use. Remove the unused input or export with ExecuTorch 1.6; otherwise the file is corrupt."
    )


def _fits(inner: Value, outer: Value) -> bool:
    if not isinstance(inner, TensorValue) or not isinstance(outer, TensorValue):
        return not isinstance(inner, TensorValue) and not isinstance(outer, TensorValue)
    # A float fits anything: old files do not mark force_fp16, and a blob promotes integers of mixed types to floats.
    if inner.dtype not in (outer.dtype, _NARROW.get(outer.dtype)) and not inner.dtype.is_floating_point:
        return False
    return inner.sizes == outer.sizes or (outer.bounded and len(inner.sizes) == len(outer.sizes))


def _earliest_match(wanted: Sequence[Value], offered: Sequence[Value]) -> tuple[int, ...] | None:
    remaining = iter(enumerate(offered))
    found = tuple(next((n for n, outer in remaining if _fits(inner, outer)), -1) for inner in wanted)
    return None if -1 in found else found


def _pair_outputs(outputs: Sequence[Value], arguments: Sequence[Value]) -> list[int] | None:
    if outputs and not arguments:
        return None
    if len(arguments) <= len(outputs):
        last = range(len(outputs) - len(arguments), len(outputs))
        if all(_fits(outputs[n], outer) for n, outer in zip(last, arguments, strict=True)):
            return list(last)
        return None
    choices = [[n for n, inner in enumerate(outputs) if _fits(inner, outer)] for outer in arguments]
    chosen = [choice[0] for choice in choices if len(choice) == 1]
    return chosen if len(chosen) == len(arguments) and list(dict.fromkeys(chosen)) == [*range(len(outputs))] else None


class Inliner:
    def __init__(self, blob: Blob, routine: Routine, storage: Storage, exact: bool) -> None:
        self._blob, self._routine, self._storage, self._exact = blob, routine, storage, exact
        self._bound: dict[int, Argument] = {}
        self._inputs: list[Argument] = []
        self._halved = any(isinstance(value, TensorValue) and value.halved for value in blob.values)
        self._calls = [call for call in blob.calls if not operators.is_assertion(call.operator)]

    def inline(self, inputs: Sequence[Argument]) -> list[Argument]:
        for number, source in zip(self._blob.inputs, inputs, strict=True):
            tensor = isinstance(self._value(number), TensorValue)
            self._bound[number] = convert(self._routine, source, self._variable(number)) if tensor else source
        self._inputs = [self._bound[number] for number in self._blob.inputs]
        buffers = {number: self._buffer(content) for number, content in self._mutated_constants().items()}
        self._bound.update(buffers)
        for call in self._calls:
            if not (call.operator == _PREPACK and call.arguments[-1] in buffers):
                self._call(call)
        for number, buffer in buffers.items():
            final = self._bound[number]
            assert isinstance(final, Variable)
            self._routine.updates[buffer] = final
        return [self._read(number) for number in self._blob.outputs]

    def mutated_inputs(self) -> dict[int, Argument]:
        """The final values of the inputs that were written in place, by position."""
        finals = [self._bound[number] for number in self._blob.inputs]
        return {position: final for position, final in enumerate(finals) if final is not self._inputs[position]}

    def _value(self, number: int) -> Value:
        return pick(self._blob.values, number, "value")

    def _variable(self, number: int) -> Variable:
        value = self._value(number)
        if isinstance(value, TensorValue):
            return Variable(value, self._exact, self._blob.narrowed)
        if isinstance(value, SymbolicInt):
            return Variable(None)
        raise damaged("the result of an operator in a blob is neither a tensor nor an integer")

    def _results(self, call: Call) -> tuple[int, ...]:
        last = pick(call.arguments, len(call.arguments) - 1, "argument")
        value = self._value(last)
        return value.items if isinstance(value, ValueList) else (last,)

    def _mutated(self, call: Call) -> list[int]:
        return [pick(call.arguments, n, "argument") for n in operators.resolve(call.operator).mutates]

    def _mutated_constants(self) -> dict[int, TensorValue]:
        """The values that hold a constant and are then written in place, which makes them mutable buffers."""
        holders = {n: v for n, v in enumerate(self._blob.values) if isinstance(v, TensorValue) and v.data is not None}
        mutated = {}
        for call in self._calls:
            results = self._results(call)
            mutated.update({n: holders[n] for n in (*self._mutated(call), *results) if n in holders})
            if call.operator == _PREPACK and call.arguments[0] in holders:
                holders[call.arguments[-1]] = holders[call.arguments[0]]
        return mutated

    def _buffer(self, value: TensorValue) -> Variable:
        name = self._storage.state(object(), value)
        if self._halved and value.dtype == torch.float16:
            value = replace(value, dtype=torch.float32)
            self._storage.tensors[name] = self._storage.tensors[name].float()
        variable = Variable(value)
        self._routine.stored[variable] = name
        return variable

    def _call(self, call: Call) -> None:
        numbers, mutated = self._results(call), self._mutated(call)
        # A constant does not say whether force_fp16 halved it. It did unless it meets a tensor that is truly half.
        widen = self._halved and not any(self._is_half(number) for number in call.arguments)
        arguments = tuple(self._read(number, widen) for number in call.arguments[:-1])
        results = tuple(self._variable(number) for number in numbers)
        results += tuple(self._renewed(number) for number in mutated)
        self._routine.steps.append(Step(call.operator, operators.resolve(call.operator), arguments, results))
        self._bound.update(zip((*numbers, *mutated), results, strict=True))

    def _renewed(self, number: int) -> Variable:
        old = self._bound.get(number)
        if not isinstance(old, Variable):
            raise damaged("an operator in a blob writes to something that is no tensor")
        return replace(old)

    def _is_half(self, number: int) -> bool:
        value = self._value(number)
        return isinstance(value, TensorValue) and value.dtype == torch.float16 and value.data is None

    def _read(self, number: int, widen: bool = False) -> Argument:
        value = self._value(number)
        if isinstance(value, ValueList):
            return read_list(value, self._blob.values, lambda item: self._read(item, widen))
        if number in self._bound:
            return self._bound[number]
        if isinstance(value, SymbolicInt) or (isinstance(value, TensorValue) and value.data is None and value.numel):
            raise damaged(f"a blob reads its value {number}, which nothing has computed")
        if not isinstance(value, TensorValue):
            return value
        constant = Variable(value)
        self._routine.stored[constant] = self._storage.constant(value)
        if widen and value.dtype == torch.float16:
            return convert(self._routine, constant, Variable(replace(value, dtype=torch.float32)))
        return constant


def read_list(items: ValueList, values: Sequence[Value], read: Callable[[int], Any]) -> list[Argument]:
    if any(isinstance(pick(values, number, "value"), ValueList) for number in items.items if number != -1):
        raise damaged("a list holds another list")
    return [None if number == -1 else read(number) for number in items.items]
