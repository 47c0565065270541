"""Tensors as lowerings see them: a shape, and a function from a position to a scalar."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index, Shape, product
from pumice.ir.scalar import Operand, Scalar
from pumice.plan.dtypes import DType

Position: TypeAlias = tuple[Index, ...]


class Declined(Exception):
    """Raised by a lowering that cannot serve its arguments. The message follows the operator's name in a report."""


@dataclass(frozen=True, eq=False)
class Value:
    """Nothing is computed until `value[position]` is asked for, and then only an expression."""

    shape: Shape
    dtype: DType
    at: Callable[[Position], Scalar]
    data: torch.Tensor | None = None  # The contents, if they are known while compiling.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    def __getitem__(self, position: Sequence[Index]) -> Scalar:
        """One element, which is unspecified but harmless if the position is outside the shape."""
        return self.at(tuple(0 if extent == 1 else i for i, extent in zip(position, self.shape, strict=True)))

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
        packed = constant(self.data.permute(*order))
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


def constant(data: torch.Tensor) -> Value:
    """A tensor known while compiling. It takes memory only if some kernel reads it, and none along broadcast axes."""
    dtype = dtype_of(data.dtype)

    @functools.cache
    def backing() -> Value:
        compact = data[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in data.stride())]
        if compact.numel() == 0 or _is_uniform(compact):
            element = compact.flatten()[0].item() if compact.numel() else 0
            return generate(compact.shape, dtype, lambda _: element)
        return stored(Tensor("constant", tuple(compact.shape), dtype, Role.CONSTANT, to_numpy(compact)))

    return Value(tuple(data.shape), dtype, lambda position: backing()[position], data)


def from_torch(data: torch.Tensor) -> Value | Complex:
    if data.is_complex():
        whole = data.resolve_conj()
        return Complex(constant(whole.real), constant(whole.imag))
    return constant(data)


def real_dtype(dtype: DType) -> DType:
    return {DType.C64: DType.F32, DType.C128: DType.F64}.get(dtype, dtype)


def _is_uniform(data: torch.Tensor) -> bool:
    corner = (0,) * data.dim()
    if data[corner].item() != data[(-1,) * data.dim()].item():
        return False
    same = bool((data == data[corner]).all())
    return same and (not data.is_floating_point() or bool((data.signbit() == data[corner].signbit()).all()))


def to_numpy(data: torch.Tensor) -> NDArray[Any]:
    """Shares the tensor's memory and strides. NumPy has no bfloat16, so that comes as its bits."""
    data = data.detach().resolve_conj().resolve_neg()
    return (data.view(torch.int16) if data.dtype is torch.bfloat16 else data).numpy()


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
    return tuple(next((extent for extent in extents if extent != 1), 1) for extents in zip(*padded, strict=True))


def _common_prefix(a: Shape, b: Shape) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
