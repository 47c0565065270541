"""Tensors as lowerings see them: a shape, and a function from a position to a scalar."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index, Shape, product
from pumice.ir.index_ranges import hint, minimum
from pumice.ir.scalar import Operand, Scalar
from pumice.plan.dtypes import DType
from pumice.weights.questions import uniform_value
from pumice.weights.recipes import Reads, Recipe, join
from pumice.weights.steps import step

Position: TypeAlias = tuple[Index, ...]


class Declined(Exception):
    """Raised by a lowering that cannot serve its arguments. The message follows the operator's name in a report."""


@dataclass(frozen=True, eq=False)
class Value:
    """Nothing is computed until `value[position]` is asked for, and then only an expression."""

    shape: Shape
    dtype: DType
    at: Callable[[Position], Scalar]
    data: Recipe | None = None  # For a constant.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    def __getitem__(self, position: Sequence[Index]) -> Scalar:
        """One element, which is unspecified but harmless if the position is outside the shape."""
        return self.at(tuple(_spread(i, extent) for i, extent in zip(position, self.shape, strict=True)))

    def reindex(self, shape: Sequence[Index], source: Callable[[Position], Sequence[Index]]) -> Value:
        return Value(tuple(shape), self.dtype, lambda position: self[source(position)])

    def reshape(self, shape: Sequence[Index]) -> Value:
        old, new = self.shape, tuple(shape)
        # Axes that both shapes begin or end with are kept out of the arithmetic.
        head = _common_prefix(old, new)
        tail = _common_prefix(old[head:][::-1], new[head:][::-1])
        old_end, new_end = len(old) - tail, len(new) - tail

        def source(position: Position) -> Position:
            middle = unflatten(flatten(position[head:new_end], new[head:new_end]), old[head:old_end])
            return *position[:head], *middle, *position[new_end:]

        return self.reindex(new, source)

    def permute(self, dims: Sequence[int]) -> Value:
        order = [normalize_dim(dim, self.rank) for dim in dims]
        if self.data is not None:
            return constant(self.data.permute(order))
        inverse = [order.index(dim) for dim in range(self.rank)]
        return self.reindex([self.shape[dim] for dim in order], lambda position: [position[dim] for dim in inverse])

    def expand(self, shape: Sequence[Index]) -> Value:
        return self.reindex(shape, lambda position: position[len(position) - self.rank :])

    def to(self, dtype: DType) -> Value:
        return (
            self if dtype is self.dtype else Value(self.shape, dtype, lambda position: ops.cast(self[position], dtype))
        )

    def widened(self) -> Value:
        """In the type in which its arithmetic is done: narrow integers as int32, and halves as float32."""
        return self.to(ops.computed_in(self.dtype))

    def laid_out(self, order: Sequence[int]) -> Value:
        """The same value. A constant is stored with its axes in this order, the last of them contiguous."""
        if self.data is None:
            return self
        packed = constant(self.data.permute(order))
        return packed.reindex(self.shape, lambda position: [position[dim] for dim in order])


@dataclass(frozen=True)
class Complex:
    """A complex tensor: two real ones of one shape and dtype."""

    real: Value
    imag: Value

    @property
    def shape(self) -> Shape:
        return self.real.shape


def stored(tensor: Tensor) -> Value:
    return Value(tensor.shape, tensor.dtype, tensor.__getitem__)


def generate(shape: Sequence[Index], dtype: DType, element: Callable[[Position], Operand]) -> Value:
    """A tensor whose elements, converted to `dtype`, are a function of their position."""
    return Value(tuple(shape), dtype, lambda position: ops.scalar(element(position), dtype))


def constant(data: Recipe) -> Value:
    """It takes memory only if some kernel reads it, and none along broadcast axes."""
    dtype = dtype_of(data.dtype)

    @functools.cache
    def backing() -> Value:
        compact = data.compact
        # A bias of zeros is an accident of one checkpoint.
        is_learnt = data.replaceable and dtype.is_float and compact.numel
        if not is_learnt and (element := uniform_value(compact)) is not None:
            return generate(compact.shape, dtype, lambda _: element)
        return stored(Tensor("constant", compact.shape, dtype, Role.CONSTANT, compact))

    return Value(data.shape, dtype, lambda position: backing()[position], data)


def real_or_complex(data: Recipe) -> Value | Complex:
    if data.dtype.is_complex:
        return Complex(*(constant(_part(data.compact, name).expand(data.shape)) for name in ("real", "imag")))
    return constant(data)


@step(Reads.ELEMENTS)
def _part(x: torch.Tensor, name: str) -> torch.Tensor:
    return x.real if name == "real" else x.imag


def as_pairs(data: Recipe) -> Recipe:
    """A complex tensor as it is stored, with a last axis for its parts. A real one is unchanged."""
    if not data.dtype.is_complex:
        return data
    return join([_part(data, name).reshape((*data.shape, 1)) for name in ("real", "imag")], -1)


def real_dtype(dtype: DType) -> DType:
    return {DType.C64: DType.F32, DType.C128: DType.F64}.get(dtype, dtype)


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise Declined(f"uses {dtype}, which kernels do not have") from None


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def normalize_dim(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def replaced(position: Sequence[Index], dim: int, index: Index) -> Position:
    return *position[:dim], index, *position[dim + 1 :]


def broadcast_shapes(*shapes: Sequence[Index]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(min(extents, key=lambda x: (x == 1, _is_lone(x))) for extents in zip(*padded, strict=True))


def _spread(i: Index, extent: Index) -> Index:
    """An axis of one is broadcast, also where only a guard says that it is one."""
    return 0 if extent == 1 else minimum(i, extent - 1) if _is_lone(extent) else i


@functools.lru_cache(1024)
def _is_lone(extent: Index) -> bool:
    """Whether it is one in the example."""
    return hint(extent) == 1


def _common_prefix(a: Shape, b: Shape) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
