"""Functions of tensors as steps of recipes."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pumice.weights.boxes import PIECE
from pumice.weights.recipes import Reads, Recipe, Step, map_recipes

STEPS: dict[str, "StepFunction"] = {}
"""By name, which is all that a recipe holds of one."""


@dataclass(frozen=True)
class _Like:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class StepFunction:
    """Called with recipes in place of tensors, it gives a recipe."""

    function: Callable[..., torch.Tensor]
    reads: Reads
    costly: bool
    piece: int

    @property
    def op(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    def __call__(self, *args: Any) -> Recipe:
        args = map_recipes(lambda x: x, args)
        like = _result(self, map_recipes(lambda x: _Like(x.shape, x.dtype), args))
        return Step(like.shape, like.dtype, self.op, self.reads, args, costly=self.costly, piece=self.piece)


def step(
    reads: Reads, *, costly: bool = False, piece: int = PIECE
) -> Callable[[Callable[..., torch.Tensor]], StepFunction]:
    """The function must also work on meta tensors, and must not change its arguments.

    A `costly` one is run once, and its result is kept in a temporary file. Others run again for each reader.
    """

    def register(function: Callable[..., torch.Tensor]) -> StepFunction:
        made = StepFunction(function, reads, costly, piece)
        STEPS[made.op] = made
        return made

    return register


def function_of(op: str) -> Callable[..., Any]:
    found: Callable[..., Any] = STEPS[op].function if op in STEPS else operator.attrgetter(op)(torch.ops)
    return found


@functools.lru_cache(1024)
def _result(made: StepFunction, args: tuple[Any, ...]) -> _Like:
    def example(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(example, x))
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, _Like) else x

    result = made.function(*example(args))
    return _Like(tuple(result.shape), result.dtype)
