"""Sorting, top-k and order statistics. Ties keep their order, and NaN is greatest."""

from pumice.ir import ops
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.index_ranges import known_le, longest
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.along_dims import best_position, mapped, ordinal, reduced, short_ordinal
from pumice.lowering.core.builder import check, require, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate, normalize_dim, replaced
from pumice.lowering.ops.indexing import gathered, with_an_axis
from pumice.lowering.ops.merging import is_large, keys_in_order, sort_keys
from pumice.lowering.ops.searching import bisect
from pumice.lowering.ops.views import narrowed
from pumice.plan.dtypes import DType

_HALF_WORD = 1 << 16


def order(x: Value, dim: int, *, descending: bool = False, keep: int = INT32_MAX) -> Value:
    """The positions along an axis that put it in order."""
    if x.dtype.itemsize > 2 or not known_le(x.shape[dim], _HALF_WORD) or not is_large(x, dim):
        return sort_keys(mapped(lambda v: ordinal(v, descending=descending), x), dim, keep).order

    def word(at: Position) -> Scalar:
        """The key above its position. That halves what moves."""
        key = short_ordinal(x[at])
        return (~key if descending else key) * _HALF_WORD + at[dim]

    words = keys_in_order(Value(x.shape, DType.I32, word), dim, keep)
    return mapped(lambda v: v & (_HALF_WORD - 1), words)


def _picked(line: Value, dim: int, where: Value) -> tuple[Value, Value]:
    return gathered(line, dim, where).reshape(result().shape), where.reshape(result().shape)


@lowers(aten.sort.default)
def sort(x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    line, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    return _picked(line, dim, order(line, dim, descending=descending))


@lowers(aten.sort.stable)
def stable_sort(x: Value, *, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(x, dim, descending)


@lowers(aten.topk.default)
def topk(x: Value, k: Index, dim: int, largest: bool, _sorted: bool) -> tuple[Value, Value]:
    line, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    require(k, line.shape[dim], "top-k asks for more elements than there are")
    best = order(line, dim, descending=largest, keep=longest(k))
    return _picked(line, dim, narrowed(best, dim, 0, k if x.rank else 1))


@lowers(aten.kthvalue.default)
def kthvalue(x: Value, k: Index, dim: int, _keepdim: bool) -> tuple[Value, Value]:
    line, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    require(k, line.shape[dim], "kthvalue asks for more elements than there are")
    return _picked(line, dim, narrowed(order(line, dim, keep=longest(k)), dim, k - 1, 1))


def _numbers(line: Value, dim: int) -> Value:
    """How many elements along an axis are not NaN."""
    if not line.dtype.is_float:
        return generate(replaced(line.shape, dim, 1), DType.I32, lambda _: line.shape[dim])
    return settle(reduced("add", mapped(lambda v: ~ops.isnan(v), line).to(DType.I32), [dim]))


def _median(x: Value, dim: int | None, *, skip_nan: bool) -> tuple[Value, Value] | Value:
    """The lower of the two middle elements. A NaN that is not skipped wins, and the first sorts after the numbers."""
    line, axis = (x.reshape((x.numel,)), 0) if dim is None else (with_an_axis(x), normalize_dim(dim, x.rank))
    length = line.shape[axis]

    def middle(numbers: Scalar) -> Scalar:
        half = (numbers - 1) >> 1
        return (
            ops.where(numbers > 0, half, (length - 1) // 2) if skip_nan else ops.where(numbers < length, numbers, half)
        )

    where = gathered(order(line, axis), axis, mapped(middle, _numbers(line, axis)))
    values, indices = _picked(line, axis, where)
    if dim is not None:
        return values, indices
    return mapped(lambda v: ops.where(ops.less(0, length), v, ops.const(float("nan"), v.dtype)), values)


@lowers(aten.median.default, aten.median.dim)
def median(x: Value, dim: int | None = None, *_: object) -> tuple[Value, Value] | Value:
    return _median(x, dim, skip_nan=False)


@lowers(aten.nanmedian.default, aten.nanmedian.dim)
def nanmedian(x: Value, dim: int | None = None, *_: object) -> tuple[Value, Value] | Value:
    return _median(x, dim, skip_nan=True)


@lowers(aten.mode.default)
def mode(x: Value, dim: int, _keepdim: bool) -> tuple[Value, Value]:
    """The least of the commonest values, where it comes last."""
    line, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    keys, where = sort_keys(mapped(ordinal, line), dim)

    def equals_before(at: Position) -> Scalar:
        return at[dim] - bisect(line.shape[dim], lambda i: keys[replaced(at, dim, i)] < keys[at])

    repeats = settle(Value(line.shape, DType.I32, equals_before), pinned=True)
    return _picked(line, dim, gathered(where, dim, settle(best_position(repeats, [dim], largest=True))))


def _quantile(x: Value, q: Value | Operand, dim: int | None, interpolation: str, *, skip_nan: bool) -> Value:
    if dim is None or x.rank == 0:
        x, dim = x.reshape((x.numel,)), 0
    fractions = q.to(x.dtype) if isinstance(q, Value) else generate((), x.dtype, lambda _: q)
    check(mapped(lambda f: (f >= 0) & (f <= 1), fractions), lambda valid: ~valid, "a quantile is not between 0 and 1")
    fractions = fractions.reshape((fractions.numel, *[1] * x.rank))
    line, axis = x.reshape((1, *x.shape)), normalize_dim(dim, x.rank) + 1
    ascending, last = gathered(line, axis, order(line, axis)), line.shape[axis] - 1

    def rank(fraction: Scalar, numbers: Scalar) -> Scalar:
        among_numbers = fraction * ops.cast(ops.maximum(numbers - 1, 0), x.dtype)
        return among_numbers if skip_nan else ops.where(numbers <= last, last, among_numbers)

    ranks = mapped(rank, fractions, _numbers(line, axis))

    def neighbour(rounding: str) -> Value:
        return gathered(ascending, axis, mapped(lambda r: ops.apply(rounding, r), ranks))

    def between(low: Scalar, high: Scalar, place: Scalar) -> Scalar:
        weight = place - ops.apply("floor", place) if interpolation == "linear" else ops.const(0.5, x.dtype)
        return ops.where(weight < 0.5, low + weight * (high - low), high - (high - low) * (1 - weight))

    roundings = {"lower": "floor", "higher": "ceil", "nearest": "round"}
    if interpolation in roundings:
        return neighbour(roundings[interpolation]).reshape(result().shape)
    return mapped(between, neighbour("floor"), neighbour("ceil"), ranks).reshape(result().shape)


@lowers(aten.quantile.default, aten.quantile.scalar)
def quantile(x: Value, q: Value | Operand, dim: int | None, _keepdim: bool, *, interpolation: str) -> Value:
    return _quantile(x, q, dim, interpolation, skip_nan=False)


@lowers(aten.nanquantile.default, aten.nanquantile.scalar)
def nanquantile(x: Value, q: Value | Operand, dim: int | None, _keepdim: bool, *, interpolation: str) -> Value:
    return _quantile(x, q, dim, interpolation, skip_nan=True)
