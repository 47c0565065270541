"""A method as one flat list of operators on numbered values, with no blobs, memory plan or mutation left."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pumice.errors import LoweringError, PumiceError, first_line
from pumice.frontend.pte.flat import damaged
from pumice.frontend.pte.model import Literal, TensorValue
from pumice.frontend.pte.operators import Operator


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that is assigned once."""

    type: TensorValue | None
    """None for a number."""
    exact: bool = True
    """Whether the type's sizes are the real ones, not upper limits."""
    narrowed: bool = False
    """Whether the type's int32 may stand for int64."""


Argument: TypeAlias = "Variable | Literal | list[Argument]"


@dataclass(frozen=True)
class Step:
    name: str
    operator: Operator
    arguments: tuple[Argument, ...]
    results: tuple[Variable, ...]


@dataclass
class Routine:
    inputs: list[Variable | Literal] = field(default_factory=list)
    stored: dict[Variable, str] = field(default_factory=dict)
    """Constants and mutable buffers, with their names in the storage."""
    steps: list[Step] = field(default_factory=list)
    updates: dict[Variable, Variable] = field(default_factory=dict)
    """The final value of each mutated buffer and input."""
    outputs: list[Argument] = field(default_factory=list)


def run(step: Step, values: dict[Variable, Any]) -> None:
    """Apply a step, adding its results to ``values``."""
    try:
        arguments = [look_up(argument, values) for argument in step.arguments]
        results = step.operator.compute(arguments, _first_dtype(step, arguments))
        results = results if isinstance(results, tuple | list) else [results]
        for variable, result in zip(step.results, results, strict=True):
            values[variable] = _conform(result, variable, step)
    except PumiceError:
        raise
    except NotImplementedError as error:
        raise LoweringError(
            f"Pumice cannot rebuild its call of {step.name}: {first_line(error)[:200]}. "
            "Compile the model itself with pumice.compile(model, example_inputs)."
        ) from error
    except Exception as error:  # PyTorch refuses bad arguments with errors of many classes.
        raise damaged(f"{step.name} does not take the arguments it is given ({first_line(error)[:200]})") from error


def look_up(argument: Argument, values: dict[Variable, Any]) -> Any:
    if isinstance(argument, list):
        return [look_up(item, values) for item in argument]
    return values[argument] if isinstance(argument, Variable) else argument


def _first_dtype(step: Step, arguments: Sequence[Any]) -> torch.dtype:
    if not step.results or step.results[0].type is None:
        return torch.int64
    result = step.results[0]
    assert result.type is not None
    if result.narrowed and result.type.dtype == torch.int32:
        follows_input = "_like" in step.name and arguments[0].dtype == torch.int32
        return torch.int32 if follows_input else torch.int64
    return result.type.dtype


def _conform(result: Any, variable: Variable, step: Step) -> Any:
    """Give a result the dtype that the file states, and hold it to the stated sizes."""
    stated = variable.type
    if stated is None:
        return result
    if not isinstance(result, Tensor):
        raise damaged(f"{step.name} gives no tensor, but the file states {stated}")
    # Comparing a dynamic size with an exact one also tells the tracer that the size is fixed.
    if result.dim() != len(stated.sizes) or (variable.exact and tuple(result.shape) != stated.sizes):
        raise damaged(f"{step.name} gives sizes {list(result.shape)}, but the file states {stated}")
    if any(isinstance(size, int) and size > limit for size, limit in zip(result.shape, stated.sizes, strict=True)):
        raise damaged(f"{step.name} gives sizes {list(result.shape)}, over the stated {stated}")
    if variable.narrowed and stated.dtype == torch.int32:
        # The model may have had either type. Taking int64 keeps large values, where ExecuTorch would cut them.
        if step.operator.is_cast and result.dtype == torch.int64:
            return result.int().long()
        return result if result.dtype == torch.int32 and not step.operator.is_cast else result.long()
    return result if result.dtype == stated.dtype else result.to(stated.dtype)
