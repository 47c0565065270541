"""Branches and loops of a routine, as steps that call PyTorch's own `cond`, `map` and `scan`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pumice.frontend.pte.operators import Operator
from pumice.frontend.pte.operators.integers import Position, as_tensor
from pumice.frontend.pte.routine import Argument, Step, Variable, look_up, run

_higher_order = torch.ops.higher_order


@dataclass(frozen=True)
class Body:
    inputs: Sequence[Variable]
    steps: Sequence[Step]
    results: Sequence[Argument]

    @property
    def captured(self) -> list[Variable]:
        """What it reads from outside."""
        own = {*self.inputs, *(result for step in self.steps for result in step.results)}
        read = _variables([*(list(step.arguments) for step in self.steps), list(self.results)])
        return [variable for variable in dict.fromkeys(read) if variable not in own]


def branch_step(condition: Argument, sides: Sequence[Body], results: Sequence[Variable]) -> Step:
    captured = list(dict.fromkeys(variable for side in sides for variable in side.captured))

    def compute(arguments: Sequence[Any], _: torch.dtype) -> Any:
        holds, outside = as_tensor(arguments[0]), _Outside(captured, arguments[1])
        if isinstance(holds, bool):
            return outside.function(sides[not holds])(*outside.operands)
        return _higher_order.cond(holds, *map(outside.function, sides), outside.operands)

    return Step("torch.cond", Operator(compute), (condition, [*captured]), tuple(results))


def loop_step(starts: list[Argument], along: list[Argument], body: Body, results: Sequence[Variable]) -> Step:
    """The body takes what is carried and then the rows, and so it gives them."""
    captured = body.captured

    def compute(arguments: Sequence[Any], _: torch.dtype) -> Any:
        initial, inputs = (list(map(_own, tensors)) for tensors in arguments[:2])
        outside = _Outside(captured, arguments[2])
        if initial:
            return _higher_order.scan(outside.function(body), initial, inputs, outside.operands)
        return _higher_order.map_impl(outside.function(body), inputs, list(outside.operands))

    return Step("scan" if starts else "map", Operator(compute), (starts, along, [*captured]), tuple(results))


class _Outside:
    """PyTorch traces a body by itself, so every tensor and dynamic size that it reads must be an operand."""

    def __init__(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        self._values = dict(zip(variables, values, strict=True))
        parts = (part for x in values for part in ((x.base, x.offset) if isinstance(x, Position) else (x,)))
        self.operands = tuple(_own(x) for x in parts if isinstance(x, Tensor | torch.SymInt))

    def function(self, body: Body) -> Callable[..., Any]:
        def traced(*arguments: Any) -> Any:
            given = iter(arguments)

            def inside(x: Any) -> Any:
                if isinstance(x, Position):
                    return Position(inside(x.base), inside(x.offset))
                return next(given) if isinstance(x, Tensor | torch.SymInt) else x

            values = {variable: next(given) for variable in body.inputs}
            values |= {variable: inside(x) for variable, x in self._values.items()}
            for step in body.steps:
                run(step, values)
            return [_own(as_tensor(look_up(result, values))) for result in body.results]

        return traced


def _own(x: Any) -> Any:
    """PyTorch lets nothing that enters or leaves a body share memory. Kernels make no such copy."""
    return x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x


def _variables(argument: Argument) -> Iterator[Variable]:
    if isinstance(argument, Variable):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from _variables(item)
