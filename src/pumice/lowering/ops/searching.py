"""Binary search, and the operators that come down to one."""

from collections.abc import Callable, Sequence

import torch

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.index_ranges import longest
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.along_dims import mapped, reduced
from pumice.lowering.core.builder import check, checked_index, result, settle
from pumice.lowering.core.extents import measured_within
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, dtype_of, generate, torch_dtype
from pumice.lowering.ops.scans import scanned
from pumice.plan.dtypes import DType


def bisect(extent: Index, precedes: Callable[[Index], Scalar], length: Index | None = None) -> Scalar:
    """How many of the first `length` positions precede, given that those come first. `extent` is its bound."""
    bits = longest(extent).bit_length()

    def add_bit(number: Index, found: tuple[Scalar, ...]) -> list[Scalar]:
        more = found[0] + (ops.const(1 << bits - 1, DType.I32) >> number)
        holds = (more <= (extent if length is None else length)) & precedes(ops.to_index(more - 1, extent))
        return [ops.where(holds, more, found[0])]

    return ops.fold(bits, [ops.const(0, DType.I32)], add_bit)[0] if bits else ops.const(0, DType.I32)


def _by_halving(extent: Index, precedes: Callable[[Index], Scalar]) -> Scalar:
    """As `bisect`, with PyTorch's own probes. They decide the answer where a sequence has NaNs, or is not sorted."""
    if extent == 0:
        return ops.const(0, DType.I32)

    def halve(_round: Index, bounds: tuple[Scalar, ...]) -> Sequence[Scalar]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        above = (low < high) & precedes(ops.to_index(middle, extent))
        return ops.where(above, middle + 1, low), ops.where(above, high, middle)

    start = ops.const(0, DType.I32), ops.scalar(extent, DType.I32)
    return ops.fold(longest(extent).bit_length(), start, halve)[0]


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Value, needles: Value | Operand, *, right: bool, side: str | None = None, sorter: Value | None = None
) -> Value:
    dtype = _common_dtype(sequence, needles)
    wanted = needles.to(dtype) if isinstance(needles, Value) else generate((), dtype, lambda _: needles)
    length = sequence.shape[-1]
    if sorter is not None:
        unsorted, place = sequence, checked_index(sorter, length, wrap=False)
        sequence = unsorted.reindex(unsorted.shape, lambda at: (*at[:-1], place(at)))

    def element(at: Position) -> Scalar:
        def precedes(i: Index) -> Scalar:
            # Said this way round, NaN goes last.
            boundary = ops.cast(sequence[*at[: sequence.rank - 1], i], dtype)
            return ~(boundary > wanted[at] if right or side == "right" else boundary >= wanted[at])

        return _by_halving(length, precedes)

    return Value(wanted.shape, DType.I32, element)


def _common_dtype(sequence: Value, needles: Value | Operand) -> DType:
    def sample(x: Value) -> torch.Tensor:
        return torch.empty((1,) * x.rank, dtype=torch_dtype(x.dtype), device="meta")

    if isinstance(needles, Value):
        return dtype_of(torch.result_type(sample(sequence), sample(needles)))
    floating = needles.dtype.is_float if isinstance(needles, Scalar) else isinstance(needles, float)
    return dtype_of(torch.result_type(sample(sequence), 0.0 if floating else 0))


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(needles: Value | Operand, boundaries: Value, *, right: bool) -> Value:
    return searchsorted(boundaries, needles, right=right)


def running_count(counts: Value) -> Value:
    """The running sum of counts or Booleans, flattened."""
    return settle(scanned("add", counts.to(DType.I32).reshape((counts.numel,)), 0), pinned=True)


def _owners(counts: Value, total: Index) -> Value:
    """Each offset as many times as its count says, then the number of counts for ever."""
    ends = running_count(counts)
    return Value((total,), DType.I32, lambda at: bisect(ends.numel, lambda i: ends[i,] <= at[0]))


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Value, *, output_size: Index | None) -> Value:
    repeats, most = repeats.to(DType.I64), INT32_MAX if output_size is None else output_size
    check(repeats, lambda n: (n < 0) | (n > most), "{value} repeats do not fit a size from 0 to {bound}", most)
    total = settle(reduced("add", repeats, range(repeats.rank)))
    if output_size is None:
        return _owners(repeats, measured_within(total[(0,) * total.rank]))
    check(total, lambda n: ~ops.eq(n, output_size), "the repeats add up to {value}, not {bound}", output_size)
    return _owners(repeats, output_size)


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Value, *, size: Index, fill_value: int) -> Value:
    if x.numel == 0 or x.rank == 0:
        return generate(result().shape, DType.I64, lambda _: fill_value)
    offsets = settle(_owners(x.to(DType.BOOL), size))

    def element(at: Position) -> Scalar:
        offset, coordinate = offsets[at[:1]], ops.scalar(0, DType.I64)
        for dim, i in enumerate(unflatten(ops.to_index(offset, x.numel), x.shape)):
            coordinate = ops.where(ops.eq(at[1], dim), i, coordinate)
        return ops.where(offset < x.numel, coordinate, fill_value)

    return Value(result().shape, DType.I64, element)


def numbered(mask: Value) -> tuple[Value, Value]:
    """How many true elements come before each one that is true, and how many there are."""
    ends = running_count(mask)
    total = generate((), DType.I32, lambda _: ops.where(ops.less(0, ends.numel), ends[ends.numel - 1,], 0))
    return mapped(lambda end: end - 1, ends).reshape(mask.shape), total
