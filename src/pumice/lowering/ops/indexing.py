"""Reading at positions that are data. These are index arithmetic too, with every index checked on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pumice.ir import ops
from pumice.ir.index import Index, Shape
from pumice.lowering.core.builder import check, checked_index, result
from pumice.lowering.core.registry import aten, decomposes, lowers
from pumice.lowering.core.value import Declined, Position, Value, broadcast_shapes, generate, normalize_dim, replaced
from pumice.plan.dtypes import DType


def with_an_axis(x: Value) -> Value:
    """PyTorch lets a tensor of no axes be indexed, sorted and scanned as one of length 1."""
    return x if x.rank else x.reshape((1,))


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.BOOL, DType.U8)


class InRange(Value):
    """Indices that need no check."""


@dataclass(frozen=True)
class Selection:
    """What `x[indices]` selects: the axes of `picked`, starting at `first`, among those that are not indexed."""

    shape: Shape
    first: int
    picked: Shape
    coordinates: dict[int, Callable[[Position], Index]]  # For each indexed axis, from a position within `picked`.

    def pick(self, at: Position) -> Position:
        return at[self.first : self.first + len(self.picked)]

    def source(self, at: Position) -> list[Index]:
        others = at[: self.first] + at[self.first + len(self.picked) :]
        rest = iter(others)
        dims = range(len(others) + len(self.coordinates))
        return [self.coordinates[dim](self.pick(at)) if dim in self.coordinates else next(rest) for dim in dims]


def select_by(x: Value, indices: Sequence[Value | None]) -> Selection:
    """None of the indices is a mask."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    picked = broadcast_shapes(*(index.shape for index in given.values()))
    # As in NumPy, the picked axes replace the indexed ones if those are neighbours, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [extent for dim, extent in enumerate(x.shape) if dim not in given]

    def coordinate(index: Value, extent: Index) -> Callable[[Position], Index]:
        spread = index.expand(picked)
        if isinstance(index, InRange):
            return lambda at: ops.to_index(spread[at], extent)
        return checked_index(spread, extent, wrap=True)

    coordinates = {dim: coordinate(index, x.shape[dim]) for dim, index in given.items()}
    return Selection((*others[:first], *picked, *others[first:]), first, picked, coordinates)


@lowers(aten.embedding.default, linear=True)
def embedding(table: Value, indices: Value, *_: object) -> Value:
    row = checked_index(indices, table.shape[0], wrap=False)
    return table.reindex(result().shape, lambda at: (row(at[: indices.rank]), *at[indices.rank :]))


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(table: torch.Tensor, indices: torch.Tensor, limit: float, order: float) -> torch.Tensor:
    """Shortens the rows that are looked up, where they are longer than the limit."""
    lengths = torch.linalg.vector_norm(table, order, dim=1, keepdim=True)
    used = torch.zeros_like(lengths, dtype=torch.bool).index_fill(0, indices.flatten().long(), True)
    return torch.where(used & (lengths > limit), table * (limit / (lengths + 1e-7)), table)


@lowers(aten.index_select.default, linear=True)
def index_select(x: Value, dim: int, indices: Value) -> Value:
    x, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    chosen = checked_index(with_an_axis(indices), x.shape[dim], wrap=False)
    selected = x.reindex(replaced(x.shape, dim, indices.numel), lambda at: replaced(at, dim, chosen((at[dim],))))
    return selected.reshape(result().shape)


@lowers(aten.gather.default, linear=True)
def gather(x: Value, dim: int, indices: Value) -> Value:
    if indices.numel == 0:
        return generate(indices.shape, x.dtype, lambda _: 0)
    x, dim, indices = with_an_axis(x), normalize_dim(dim, x.rank), with_an_axis(indices)
    chosen = checked_index(indices, x.shape[dim], wrap=False)
    return x.reindex(indices.shape, lambda at: replaced(at, dim, chosen(at))).reshape(result().shape)


def gathered(x: Value, dim: int, indices: Value) -> Value:
    """`gather`, for indices that are known to be in range. Other axes broadcast."""
    shape = broadcast_shapes(replaced(x.shape, dim, 1), indices.shape)
    return x.reindex(shape, lambda at: replaced(at, dim, ops.to_index(indices[at], x.shape[dim])))


@lowers(aten.take.default, linear=True)
def take(x: Value, indices: Value) -> Value:
    offset = checked_index(indices, x.numel, wrap=True)
    return x.reshape((x.numel,)).reindex(indices.shape, lambda at: (offset(at),))


@lowers(aten.one_hot.default)
def one_hot(labels: Value, classes: Index) -> Value:
    if classes == -1:
        raise Declined("takes its number of classes from the data. Pass num_classes to keep it on the GPU")
    check(labels, lambda i: (i < 0) | (i >= classes), "class {value} is out of range for {bound} classes", classes)
    return generate(result().shape, DType.BOOL, lambda at: ops.eq(ops.cast(labels[at[:-1]], DType.I32), at[-1]))
