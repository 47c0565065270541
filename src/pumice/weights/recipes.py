"""A recipe says how a tensor is made from a model's named tensors. It holds none of their values.

Views are kept in one form, so that two spellings of a weight, such as `w` and `w.T.T`, are one recipe.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from pumice.weights.boxes import PIECE, without_repeats
from pumice.weights.references import Reference

_CAST = "aten._to_copy.default"
_MOST_EFFORT = 48  # Steps that may be taken again for each piece. This bounds recursion, and work that branches.


def hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Reads(Enum):
    """What a part of a step's result needs of its operands."""

    VIEW = "view"  # The op is "permute", "reshape", "slice", "expand" or "join".
    ELEMENTS = "elements"  # The same elements, with broadcasting.
    ROWS = "rows"  # The same run of the first axis.
    WHOLE = "whole"


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    shape: tuple[int, ...]
    dtype: torch.dtype
    key: str = field(init=False)  # Equal for recipes that are spelled alike.
    replaceable: bool = field(init=False, default=False)  # Whether another checkpoint may give it other values.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<{self.key}>"

    @property
    def operands(self) -> list[Recipe]:
        return []

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def compact(self) -> Recipe:
        """With an extent of one along each axis that it is broadcast along."""
        return self._through("expand") or self

    def flatten(self) -> Recipe:
        """Recipes that differ only in shape have the same bytes, and flatten to the same recipe."""
        return self.reshape((self.numel,))

    def permute(self, order: Sequence[int]) -> Recipe:
        order = [dim % len(order) for dim in order]
        shape = [self.shape[dim] for dim in order]
        if self.compact is not self:
            return self.compact.permute(order).expand(shape)
        moving = [dim for dim, extent in enumerate(self.shape) if extent != 1]
        source, order = self.reshape(squeezed(self.shape)), [moving.index(dim) for dim in order if dim in moving]
        if isinstance(source, Step) and source.op == "permute":
            source, order = source.args[0], [source.args[1][dim] for dim in order]
        if order != sorted(order):
            source = source._view("permute", squeezed(shape), tuple(order))
        return source.reshape(shape)

    def reshape(self, shape: Sequence[int]) -> Recipe:
        assert math.prod(shape) == self.numel
        source = self._through("reshape") or self
        if source.compact is not source and (compact := _reshaped_compact(source, shape)):
            return source.compact.reshape(compact).expand(shape)
        return source if source.shape == tuple(shape) else source._view("reshape", shape)

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> Recipe:
        dim %= len(self.shape)
        taken = range(self.shape[dim])[start:stop:step]
        shape = (*self.shape[:dim], len(taken), *self.shape[dim + 1 :])
        if shape == self.shape:
            return self
        if self.compact is not self:
            repeated = self.compact.shape[dim] == 1
            return (self.compact if repeated else self.compact.slice(dim, start, stop, step)).expand(shape)
        return self._view("slice", shape, dim, taken.start, step)

    def select(self, dim: int, index: int) -> Recipe:
        dim %= len(self.shape)
        index %= self.shape[dim]
        return self.slice(dim, index, index + 1).reshape(self.shape[:dim] + self.shape[dim + 1 :])

    def expand(self, shape: Sequence[int]) -> Recipe:
        source = self.compact.reshape((1,) * (len(shape) - len(self.shape)) + self.compact.shape)
        return source if source.shape == tuple(shape) else source._view("expand", shape)

    def to(self, dtype: torch.dtype) -> Recipe:
        if dtype is self.dtype:
            return self
        if self.compact is not self:
            return self.compact.to(dtype).expand(self.shape)
        if source := self._through("reshape"):
            return source.to(dtype).reshape(self.shape)
        if self.narrowest is not self:
            return self.narrowest.to(dtype)
        return Step(self.shape, dtype, _CAST, Reads.ELEMENTS, (self,), (("dtype", dtype),))

    @functools.cached_property
    def narrowest(self) -> Recipe:
        """The same values, without the casts that only made 16-bit floats wider."""
        if not isinstance(self, Step) or self.dtype is not torch.float32 or not self.effort:
            return self
        if self.op == _CAST and self.args[0].dtype in (torch.float16, torch.bfloat16):
            return self.operands[0]
        if self.reads is Reads.VIEW and len(dtypes := {x.narrowest.dtype for x in self.operands}) == 1:
            dtype, args = dtypes.pop(), map_recipes(lambda x: x.narrowest, self.args)
            return self if dtype is self.dtype else Step(self.shape, dtype, self.op, self.reads, args)
        return self

    def _through(self, op: str) -> Recipe | None:
        return self.args[0] if isinstance(self, Step) and self.op == op else None

    def _view(self, op: str, shape: Sequence[int], *args: object) -> Recipe:
        return Step(tuple(shape), self.dtype, op, Reads.VIEW, (self, *args))

    def _derive(self, **fields: object) -> None:
        self.__dict__.update(fields)


@dataclass(frozen=True, eq=False, repr=False)
class Source(Recipe):
    """A tensor of the model. One that no state dict holds is named by its digest."""

    name: str
    replaceable: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self._derive(key=hashed("source", self.name, self.shape, self.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Recipe):
    """What the compiler itself worked out."""

    value: torch.Tensor

    def __post_init__(self) -> None:
        self._derive(key=hashed(Reference(self.shape, self.dtype, lambda: self.value).digest))


@dataclass(frozen=True, eq=False, repr=False)
class Step(Recipe):
    """`op` is a view, an operator of PyTorch's or one of `steps.STEPS`. Arguments are recipes and plain values."""

    op: str
    reads: Reads
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    output: int | None = None  # Which result, of an operator that has several.
    costly: bool = False
    piece: int = PIECE  # How many elements it would like to read at once.
    where: str = ""  # The user's line, for an error.
    effort: int = field(
        init=False
    )  # The steps that are taken for a piece. It is 0 if the result is made once and kept.

    def __post_init__(self) -> None:
        efforts = [x.effort for x in self.operands if isinstance(x, Step)]
        effort = 1 + (max(efforts, default=0) if self.op == "join" else sum(efforts))
        once = self.costly or self.reads is Reads.WHOLE or effort > _MOST_EFFORT
        replaceable = any(x.replaceable for x in self.operands)
        self._derive(key=self.spelled(lambda x: x.key), replaceable=replaceable, effort=0 if once else effort)

    @property
    def operands(self) -> list[Recipe]:
        return recipes_in((self.args, self.kwargs))

    def spelled(self, name: Callable[[Recipe], str]) -> str:
        """A hash of what it does to operands of these names."""
        arguments = map_recipes(lambda x: [name(x)], (self.args, self.kwargs))
        return hashed(self.op, arguments, self.output, self.shape, self.dtype)


SEED = Source((2,), torch.int32, "the random seed", replaceable=False)
"""Binding draws it, so no compilation holds one."""


def literal(tensor: torch.Tensor) -> Recipe:
    compact = without_repeats(tensor.detach())
    return Literal(tuple(compact.shape), tensor.dtype, compact.to("cpu", copy=True)).expand(tensor.shape)


def join(parts: Sequence[Recipe], dim: int = 0) -> Recipe:
    """As `torch.cat`, for parts of one dtype and rank."""
    first, dim = parts[0], dim % len(parts[0].shape)
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in parts), *first.shape[dim + 1 :])
    return first if len(parts) == 1 else Step(shape, first.dtype, "join", Reads.VIEW, (tuple(parts), dim))


def padded(recipe: Recipe, dim: int, multiple: int) -> Recipe:
    """With zeros after it along an axis, up to a multiple of so many."""
    dim %= len(recipe.shape)
    shape = (*recipe.shape[:dim], -recipe.shape[dim] % multiple, *recipe.shape[dim + 1 :])
    return join([recipe, filled(shape, 0, recipe.dtype)], dim) if shape[dim] else recipe


def filled(shape: Sequence[int], value: float, dtype: torch.dtype) -> Recipe:
    return literal(torch.tensor(value, dtype=dtype, device="cpu")).expand(shape)


def ancestry(recipes: Iterable[Recipe], known: Container[Recipe] = ()) -> Iterator[Recipe]:
    """Each recipe after its operands, once. A folded network is far too deep for recursion."""
    seen: set[Recipe] = set()
    waiting = [(recipe, False) for recipe in recipes][::-1]
    while waiting:
        recipe, ready = waiting.pop()
        if ready:
            yield recipe
        elif recipe not in seen and recipe not in known:
            seen.add(recipe)
            waiting += [(recipe, True), *((x, False) for x in reversed(recipe.operands))]


def map_recipes(function: Callable[[Recipe], Any], arguments: Any) -> Any:
    """Lists come back as tuples."""
    if isinstance(arguments, tuple | list):
        return tuple(map_recipes(function, x) for x in arguments)
    return function(arguments) if isinstance(arguments, Recipe) else arguments


def recipes_in(arguments: Any) -> list[Recipe]:
    found: list[Recipe] = []
    map_recipes(found.append, arguments)
    return found


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def _reshaped_compact(expanded: Recipe, shape: Sequence[int]) -> list[int] | None:
    """The compact form's new shape, unless some new axis mixes real elements with repeats."""
    runs: list[tuple[bool, int]] = []
    for extent, own in zip(expanded.shape, expanded.compact.shape, strict=True):
        if extent != 1:
            merged = runs.pop()[1] if runs and runs[-1][0] == (own == 1) else 1
            runs.append((own == 1, merged * extent))
    compact, repeats, left = [], False, 1
    for extent in shape:
        if extent != 1 and left == 1:
            repeats, left = runs.pop(0)
        if not expanded.numel or left % extent:
            return None
        left //= extent
        compact.append(1 if repeats else extent)
    return compact
