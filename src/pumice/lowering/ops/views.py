"""Operators that only rearrange. They are index arithmetic, and cost no dispatch."""

import itertools
from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import clamp, interval, known_le
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import current, require, result, settle
from pumice.lowering.core.registry import aten, lowers, prims
from pumice.lowering.core.value import Position, Value, generate, normalize_dim, replaced

_JOINED_AT_ONCE = 3  # With the result, the four buffers that every device can bind.


@lowers(aten.clone, aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, linear=True)
@lowers(aten.lift_fresh, aten.lift_fresh_copy, prims.view_of, prims.clone, linear=True)
def same(x: Value) -> Value:
    return x


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, linear=True)
@lowers(aten.unsqueeze, aten.unsqueeze_copy, aten.squeeze, aten.squeeze_copy, linear=True)
def reshape(x: Value, *_: object) -> Value:
    return x.reshape(result().shape)


@lowers(aten.permute, aten.permute_copy, linear=True)
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(dims)


@lowers(aten.expand, aten.expand_copy, linear=True)
def expand(x: Value, _size: object) -> Value:
    return x.expand(result().shape)


def from_start(index: Index, extent: Index) -> Index:
    """A position that counts from the end when it is negative."""
    return index if known_le(0, index) else index + extent * clamp(-index, 0, 1)


def slice_start(start: Index | None, extent: Index) -> Index:
    return 0 if start is None else clamp(from_start(start, extent), 0, extent)


def narrowed(x: Value, dim: int, start: Index, length: Index, step: Index = 1) -> Value:
    return x.reindex(replaced(x.shape, dim, length), lambda at: replaced(at, dim, start + at[dim] * step))


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor, linear=True)
def slice_(x: Value, dim: int, start: Index | None, _end: object, step: Index) -> Value:
    dim = normalize_dim(dim, x.rank)
    return narrowed(x, dim, slice_start(start, x.shape[dim]), result().shape[dim], step)


@lowers(aten.narrow_copy.default, linear=True)
def narrow(x: Value, dim: int, start: Index, length: Index) -> Value:
    dim = normalize_dim(dim, x.rank)
    return narrowed(x, dim, from_start(start, x.shape[dim]), length)


def checked_position(index: Index, x: Value, dim: int) -> Index:
    index = from_start(index, x.shape[dim])
    for small, large in ((0, index), (index + 1, x.shape[dim])):
        require(small, large, f"an index is out of range for dimension {dim}")
    return index


@lowers(aten.select.int, aten.select_copy.int, linear=True)
def select(x: Value, dim: int, index: Index) -> Value:
    dim = normalize_dim(dim, x.rank)
    index = checked_position(index, x, dim)
    return x.reindex(result().shape, lambda at: (*at[:dim], index, *at[dim:]))


@lowers(aten.split_with_sizes, aten.split_with_sizes_copy, linear=True)
def split(x: Value, sizes: Sequence[Index], dim: int) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrowed(x, normalize_dim(dim, x.rank), start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers(aten.unbind_copy.int, linear=True)
def unbind(x: Value, dim: int) -> list[Value]:
    return [select(x, dim, i) for i in range(len(current().results))]


@lowers(aten.flip, linear=True)
def flip(x: Value, dims: Sequence[int]) -> Value:
    flipped = {normalize_dim(dim, x.rank) for dim in dims}
    return x.reindex(x.shape, lambda at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)])


@lowers(aten.repeat, linear=True)
def repeat(x: Value, _repeats: object) -> Value:
    if x.numel == 0:
        return x.reindex(result().shape, lambda _: (0,) * x.rank)
    return x.reindex(result().shape, lambda at: [i % n for i, n in zip(at[len(at) - x.rank :], x.shape, strict=True)])


@lowers(aten.roll.default, linear=True)
def roll(x: Value, shifts: Sequence[Index], dims: Sequence[int]) -> Value:
    if x.numel == 0:
        return x
    if not dims or x.rank == 0:
        return roll(x.reshape((x.numel,)), shifts, [0]).reshape(x.shape)

    def source(at: Position) -> Position:
        for shift, dim in zip(shifts, dims, strict=True):
            near = shift if _is_modest(shift) else shift % x.shape[dim]
            at = replaced(at, normalize_dim(dim, x.rank), (at[dim] - near) % x.shape[dim])
        return at

    return x.reindex(x.shape, source)


def _is_modest(number: Index) -> bool:
    """Whether it can be added to a position in 32 bits. Otherwise the host first brings it into the tensor's range."""
    return max(map(abs, interval(number))) < 1 << 24


def _diagonal_within(x: Value, offset: Index) -> Index:
    return offset if _is_modest(offset) else clamp(offset, -x.shape[-2], x.shape[-1])


@lowers(aten.tril.default, linear=True)
def tril(x: Value, offset: Index) -> Value:
    offset = _diagonal_within(x, offset)
    return Value(x.shape, x.dtype, lambda at: ops.where(ops.less(at[-2] + offset, at[-1]), 0, x[at]))


@lowers(aten.triu.default, linear=True)
def triu(x: Value, offset: Index) -> Value:
    offset = _diagonal_within(x, offset)
    return Value(x.shape, x.dtype, lambda at: ops.where(ops.less(at[-1], at[-2] + offset), 0, x[at]))


def diagonal_source(x: Value, offset: int, dim1: int, dim2: int) -> Callable[[Position], Sequence[Index]]:
    shifts = {normalize_dim(dim1, x.rank): max(-offset, 0), normalize_dim(dim2, x.rank): max(offset, 0)}

    def source(at: Position) -> list[Index]:
        others = iter(at)
        return [at[-1] + shifts[dim] if dim in shifts else next(others) for dim in range(x.rank)]

    return source


@lowers(aten.diagonal.default, aten.diagonal_copy.default, linear=True)
def diagonal(x: Value, offset: int, dim1: int, dim2: int) -> Value:
    return x.reindex(result().shape, diagonal_source(x, offset, dim1, dim2))


@lowers(aten.unfold, aten.unfold_copy, linear=True)
def unfold(x: Value, dim: int, _size: Index, step: Index) -> Value:
    if x.rank == 0:
        return x.expand(result().shape)
    dim = normalize_dim(dim, x.rank)
    return x.reindex(result().shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


@lowers(aten.cat.default, linear=True)
def cat(pieces: Sequence[Value], dim: int) -> Value:
    spec = result()
    dim = normalize_dim(dim, len(spec.shape))
    # PyTorch lets a tensor of shape (0,) join anything.
    pieces = [x.to(spec.dtype) for x in pieces if x.rank == len(spec.shape) and x.shape[dim] != 0]
    return joined(pieces, dim) if pieces else generate(spec.shape, spec.dtype, lambda _: 0)


def joined(pieces: Sequence[Value], dim: int) -> Value:
    """Tensors end to end. Many are joined in stages, so that no stage reads more than a kernel can bind."""
    if len(pieces) == 1:
        return pieces[0]
    at_once = max(_JOINED_AT_ONCE, min(current().target.limits.bindings // 2, 8))
    if len(pieces) > at_once:
        groups = [settle(joined(pieces[i : i + at_once], dim)) for i in range(0, len(pieces), at_once)]
        return joined(groups, dim)
    starts = list(itertools.accumulate((x.shape[dim] for x in pieces), initial=0))

    def element(at: Position) -> Scalar:
        *earlier, chosen = (x[replaced(at, dim, at[dim] - start)] for x, start in zip(pieces, starts, strict=False))
        for value, end in reversed(list(zip(earlier, starts[1:], strict=False))):
            chosen = ops.where(ops.less(at[dim], end), value, chosen)
        return chosen

    return Value(replaced(pieces[0].shape, dim, starts[-1]), pieces[0].dtype, element)
