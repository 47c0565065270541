"""Turns a method into a routine: follows its memory plan, finds its state, and inlines its blobs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from pumice.errors import LoweringError
from pumice.frontend.pte import operators
from pumice.frontend.pte.bodies import Body, branch_step, loop_step
from pumice.frontend.pte.flat import damaged, pick
from pumice.frontend.pte.inline import Inliner, convert, pair, read_list
from pumice.frontend.pte.model import Call, DelegateCall, Jump, Literal, Method, Move, TensorValue, Value, ValueList
from pumice.frontend.pte.routine import Argument, Routine, Step, Variable
from pumice.frontend.pte.storage import Storage, from_memory_order
from pumice.frontend.pte.structure import Block, Branch, Loop, structured

# With share_mutable_buffers, ExecuTorch plans the buffers of all methods into this arena.
_SHARED_ARENA = 2
_DYNAMIC_VIEW = "executorch_prim.et_view.default"


@dataclass
class _Cell:
    """What a place in memory holds at present."""

    variable: Variable
    origin: Variable | None = None
    """The input or mutable buffer that lives here."""
    views: dict[int, Variable] = field(default_factory=dict)
    """The values that are dynamic reshapes of it."""


@dataclass(frozen=True)
class Linked:
    routine: Routine
    blank_state: frozenset[str]
    """The mutable buffers whose initial content is not in the file."""
    swallowed: int
    """How many mutable buffers a blob took in without saying where their new values go."""


def link(method: Method, storage: Storage) -> Linked:
    return _Linker(method, storage).link()


class _Linker:
    def __init__(self, method: Method, storage: Storage) -> None:
        self._method, self._storage, self._routine = method, storage, Routine()
        self._static = not any(isinstance(value, TensorValue) and value.bounded for value in method.values)
        self._jumps = any(isinstance(instruction, Jump) for instruction in method.instructions)
        self._cells: dict[Hashable, _Cell] = {}
        self._numbers: dict[int, Variable] = {}
        self._defined: set[int] = set()
        self._blank_state: set[str] = set()
        self._swallowed = 0

    def link(self) -> Linked:
        for number in self._method.inputs:
            self._input(number)
        self._block(structured(self._method))
        self._routine.outputs = [self._read(number, is_output=True) for number in self._method.outputs]
        return Linked(self._routine, frozenset(self._blank_state), self._swallowed)

    def _block(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case Call():
                    self._call(instruction)
                case DelegateCall():
                    self._delegate(instruction)
                case Move(source, target):
                    self._assign(target, self._read(source))
                case Branch(condition, sides, numbers):
                    holds, bodies = self._read(condition), [self._body((), side, numbers) for side in sides]
                    self._add(branch_step(holds, bodies, list(map(self._variable, numbers))), numbers)
                case Loop(rows, starts, carries, stacks, block):
                    initial, along = ([self._read(x.source) for x in moves] for moves in (starts, rows))
                    body = self._body([x.target for x in starts + rows], block, [x.source for x in carries + stacks])
                    numbers = tuple(x.target for x in carries + stacks)
                    self._add(loop_step(initial, along, body, list(map(self._variable, numbers))), numbers)

    def _add(self, step: Step, numbers: Sequence[int]) -> None:
        self._routine.steps.append(step)
        for number, result in zip(numbers, step.results, strict=True):
            self._write(number, result)

    def _body(self, inputs: Sequence[int], block: Block, results: Sequence[int]) -> Body:
        """Afterwards, memory holds what it did before."""
        routine = self._routine
        cells = {place: replace(cell, views=dict(cell.views)) for place, cell in self._cells.items()}
        before = routine.steps, cells, dict(self._numbers), set(self._defined)
        routine.steps, updates = [], dict(routine.updates)
        variables = list(map(self._variable, inputs))
        for number, variable in zip(inputs, variables, strict=True):
            self._write(number, variable)
        self._block(block)
        body = Body(variables, routine.steps, list(map(self._read, results)))
        if routine.updates != updates:
            raise LoweringError(
                "a branch or a loop in it writes to a buffer or an input, which Pumice does not rebuild. "
                "Compile the model itself with pumice.compile(model, example_inputs)."
            )
        routine.steps, self._cells, self._numbers, self._defined = before
        return body

    def _value(self, number: int) -> Value:
        return pick(self._method.values, number, "value")

    def _place(self, number: int) -> Hashable:
        value = self._value(number)
        # An empty tensor can have the offset of any other.
        return value.slot if isinstance(value, TensorValue) and value.slot and value.numel else number

    def _variable(self, number: int) -> Variable:
        value = self._value(number)
        if not isinstance(value, TensorValue):
            return Variable(None)
        # Around its control flow, ExecuTorch takes some sizes for fixed that are not.
        return Variable(value, not value.bounded and (self._static or not self._jumps or number in self._method.inputs))

    def _input(self, number: int) -> None:
        value = self._value(number)
        if isinstance(value, ValueList):
            raise damaged("an input is a list")
        self._defined.add(number)
        if isinstance(value, TensorValue):
            variable = self._variable(number)
            self._cells[self._place(number)] = _Cell(variable, origin=variable)
            self._routine.inputs.append(variable)
        else:
            self._routine.inputs.append(cast(Literal, value))

    def _call(self, call: Call) -> None:
        if operators.is_assertion(call.operator):
            return
        operator = operators.resolve(call.operator)
        last = pick(call.arguments, len(call.arguments) - 1, "argument")
        value = self._value(last)
        numbers = value.items if isinstance(value, ValueList) else (last,)
        given = self._without_outs(call, numbers)
        arguments = tuple(self._read(number) for number in given)
        mutated = [pick(given, position, "argument") for position in operator.mutates]
        results = tuple(self._variable(number) for number in (*numbers, *mutated))
        self._routine.steps.append(Step(call.operator, operator, arguments, results))
        if call.operator == _DYNAMIC_VIEW and given and self._place(last) == self._place(given[0]) in self._cells:
            self._cells[self._place(last)].views[last] = results[0]
            self._defined.add(last)
            return
        for number, result in zip(numbers, results, strict=False):
            if self._place(number) not in map(self._place, mutated):
                self._write(number, result)
        for number, result in zip(mutated, results[len(numbers) :], strict=True):
            self._write(number, result, in_place=True)

    def _without_outs(self, call: Call, results: Sequence[int]) -> Sequence[int]:
        """An out variant lists its results twice: as its last arguments, singly or in a list, then as its own."""
        given = call.arguments[:-1]
        if results and given[-len(results) :] == tuple(results) and len(given) > len(results):
            return given[: -len(results)]
        if given and self._value(given[-1]) == ValueList(tuple(results)):
            return given[:-1]
        return given

    def _delegate(self, call: DelegateCall) -> None:
        if call.blob is None:
            raise LoweringError(
                f"it was lowered for the backend {call.backend!r}, whose blobs only that backend can read. Export the "
                "model with VulkanPartitioner alone or with no partitioner, or compile the model itself with "
                "pumice.compile(model, example_inputs)."
            )
        known = max((n + 1 for n, number in enumerate(call.arguments) if number in self._defined), default=0)
        pairing = pair(call.blob, [self._value(number) for number in call.arguments], known)
        inputs = [self._read(call.arguments[position]) for position in pairing.inputs]
        inliner = Inliner(call.blob, self._routine, self._storage, self._static)
        outputs = inliner.inline(inputs)
        for position, result in inliner.mutated_inputs().items():
            number = call.arguments[pairing.inputs[position]]
            self._write(number, convert(self._routine, result, self._variable(number)), in_place=True)
        for position, output in pairing.outputs.items():
            self._assign(call.arguments[position], outputs[output])
        self._swallowed += pairing.swallowed

    def _assign(self, number: int, source: Argument) -> None:
        self._write(number, convert(self._routine, source, self._variable(number)))

    def _write(self, number: int, variable: Variable, in_place: bool = False) -> None:
        value = self._value(number)
        self._defined.add(number)
        if not isinstance(value, TensorValue):
            self._numbers[number] = variable
            return
        place = self._place(number)
        cell = self._cells.get(place)
        # A buffer keeps its memory for good. An input's is lent to other tensors once it has been read.
        if cell and cell.origin and (in_place or cell.origin in self._routine.stored):
            assert cell.origin.type is not None
            cell.variable = self._routine.updates[cell.origin] = self._view(variable, cell.origin.type)
            cell.views.clear()
        else:
            self._cells[place] = _Cell(variable)

    def _read(self, number: int, is_output: bool = False) -> Argument:
        value = self._value(number)
        if isinstance(value, ValueList):
            return read_list(value, self._method.values, self._read)
        if not isinstance(value, TensorValue):
            # Export writes a fixed input's value into the operators, so one that an operator reads is dynamic.
            if number in self._method.inputs and not is_output:
                raise LoweringError(
                    "it takes an integer input that is dynamic, and the file stores no bounds for it. "
                    "Pass the number in a tensor, or compile the model itself."
                )
            return self._numbers.get(number) or cast(Literal, value)
        place = self._place(number)
        if place not in self._cells:
            self._cells[place] = self._first_read(value)
        self._defined.add(number)
        cell = self._cells[place]
        return cell.views.get(number) or self._view(cell.variable, value)

    def _first_read(self, value: TensorValue) -> _Cell:
        """A tensor that is read before anything writes it is a constant or a mutable buffer."""
        if not value.numel or (value.data is not None and value.slot is None):
            variable = Variable(value)
            self._routine.stored[variable] = self._storage.constant(value)
            return _Cell(variable)
        if value.slot and value.slot.arena == _SHARED_ARENA:
            identity: Hashable = (value.slot, value.dtype, value.numel)
        else:
            identity = (value.name or (self._method.name, value.slot), value.dtype, value.numel)
        if value.slot is None and not value.name:
            raise damaged(f"a tensor {value} is read, but it has no content and nothing computes it")
        name = self._storage.state(identity, value)
        # The first read may be through a view, and in another method through a different one.
        variable = Variable(self._storage.state_types[name])
        self._routine.stored[variable] = name
        if value.data is None:
            self._blank_state.add(name)
        return _Cell(variable, origin=variable)

    def _view(self, held: Variable, value: TensorValue) -> Variable:
        """Read memory that was written as ``held`` as the tensor ``value``. A static reshape leaves no other trace."""
        written = held.type
        assert written is not None
        if (written.dtype, written.numel) != (value.dtype, value.numel):
            raise damaged(f"a tensor {value} is read from memory that holds {written}")
        if (written.sizes, written.dim_order) == (value.sizes, value.dim_order):
            return held

        def reshape(arguments: Sequence[Any], _: torch.dtype) -> torch.Tensor:
            in_order = list(written.dim_order) == sorted(written.dim_order)
            return from_memory_order(arguments[0] if in_order else arguments[0].permute(written.dim_order), value)

        result = Variable(value)
        self._routine.steps.append(Step("a view", operators.Operator(reshape), (held,), (result,)))
        return result
