"""Sorting, top-k and order statistics.

One pass merges many sorted runs at once: each element counts, by binary search in every other run, the elements that go
before it, and writes itself there. The first pass has runs of one element, and for a short axis it is the only one.
Top-k drops all but the first k of each run as it goes, and of many elements it sorts only the most promising
blocks. Ties keep their order, and NaN is greatest.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import Loops, Store
from pumice.ir.index import INT32_MAX, Index, Var, product
from pumice.ir.index_ranges import at_most, clamp, hint, known_le, longest, maximum, minimum
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.along_dims import best_position, mapped, ordinal, positions, reduced, short_ordinal
from pumice.lowering.core.builder import check, current, require, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate, normalize_dim, replaced, stored
from pumice.lowering.ops.indexing import gathered, with_an_axis
from pumice.lowering.ops.scans import pairs_are_cheap
from pumice.lowering.ops.searching import bisect
from pumice.lowering.ops.views import narrowed
from pumice.plan.dtypes import DType

_FIRST_FAN_IN = 128
_FAN_IN = 32  # With the first, three passes sort a vocabulary of 130,000.
_MOST_PASSES = 4  # The last merges all that is left, so an unbounded axis costs no more dispatches than this.
_LARGE = 1 << 15  # From so many elements on, the searches take longer than the dispatches.
_LARGE_FAN_IN = 5
_SELECTIVE = 32
_HALF_WORD = 1 << 16

Comparison: TypeAlias = Callable[[Scalar, Scalar, Scalar], Scalar]
"""Whether one key goes before another. The third operand is the answer if they are equal."""


class Sorted(NamedTuple):
    keys: Value
    order: Value  # Where each key was, as int32.


def _is_less(a: Scalar, b: Scalar, or_equal: Scalar) -> Scalar:
    return ops.where(or_equal, a <= b, a < b)


def _is_less_distinct(a: Scalar, b: Scalar, _or_equal: Scalar) -> Scalar:
    return a < b


def sort_keys(keys: Value, dim: int, keep: int = INT32_MAX, is_before: Comparison = _is_less) -> Sorted:
    """Sorts integers, by their size unless told how. No more than the first `keep` are given."""
    runs = longest(keys.shape[dim])
    if runs <= 1 or keys.numel == 0 or keep == 0:
        return Sorted(keys, positions(keys, [dim]))
    selective = runs >= max(_SELECTIVE * keep, _FIRST_FAN_IN) and is_before in (_is_less, _is_less_distinct)
    if _is_large(keys, dim) and selective and hint(keys.numel) >= 8 * _LARGE:
        return _from_best_blocks(keys, dim, keep)
    return (_along_rows if _is_large(keys, dim) and runs > _FIRST_FAN_IN else _in_passes)(keys, dim, keep, is_before)


def _is_large(keys: Value, dim: int) -> bool:
    return isinstance(keys.shape[dim], int) and hint(keys.numel) >= _LARGE


def _in_passes(keys: Value, dim: int, keep: int, is_before: Comparison) -> Sorted:
    state, large = Sorted(keys, positions(keys, [dim])), _is_large(keys, dim)
    runs, run, fan_in = longest(keys.shape[dim]), 1, _FIRST_FAN_IN
    for _ in range(runs.bit_length() if large else _MOST_PASSES - 1):
        if runs <= fan_in or (run == 1 and pairs_are_cheap(keys, dim)):
            break
        state = _merged(state, dim, run, fan_in, keep, is_before)
        runs, run = -(-runs // fan_in), min(run * fan_in, keep)
        fan_in = _LARGE_FAN_IN if large and run < keep else _FAN_IN
    return _merged(state, dim, run, None, keep, is_before)


def _along_rows(keys: Value, dim: int, keep: int, is_before: Comparison) -> Sorted:
    """Each key is then worked out once, and neighbouring threads search the same run.

    The copy is flat, so that no other layout is chosen for it, and so that keys of any shape are sorted only once.
    """
    order = [*(other for other in range(keys.rank) if other != dim), dim]
    moved = keys.permute(order)
    *others, length = moved.shape
    rows = settle(moved.reshape((moved.numel,)), pinned=True).reshape((product(others), length))
    found = (part.reshape((*others, part.shape[1])) for part in _in_passes(rows, 1, keep, is_before))
    return Sorted(*(part.permute([order.index(axis) for axis in range(keys.rank)]) for part in found))


def _from_best_blocks(keys: Value, dim: int, keep: int) -> Sorted:
    """The first few keys all lie in as many blocks: those whose own least keys come first."""
    length = hint(keys.shape[dim])
    block = max(1 << math.isqrt(length // keep).bit_length() - 1, 8)
    blocks, last = ceil_div(length, block), ops.identity("min", keys.dtype)

    def key(at: Position, i: Index) -> Scalar:
        return ops.where(ops.less(i, length), keys[replaced(at, dim, i)], last)

    def least(at: Position) -> Scalar:
        return ops.reduce("min", (block,), lambda i: key(at, at[dim] * block + i[0]))

    best = sort_keys(settle(Value(replaced(keys.shape, dim, blocks), keys.dtype, least), pinned=True), dim, keep).order
    chosen = sort_keys(narrowed(best, dim, 0, keep), dim).keys  # In their order, so that ties keep theirs.

    def position(at: Position, i: Index) -> Index:
        return ops.to_index(chosen[replaced(at, dim, i // block)], blocks) * block + i % block

    candidates = Value(replaced(keys.shape, dim, keep * block), keys.dtype, lambda at: key(at, position(at, at[dim])))
    found = sort_keys(settle(candidates, pinned=True), dim, keep)
    order = generate(found.order.shape, DType.I32, lambda at: position(at, ops.to_index(found.order[at], keep * block)))
    return Sorted(found.keys, order)


def _merged(state: Sorted, dim: int, run: int, fan_in: int | None, keep: int, is_before: Comparison) -> Sorted:
    """Merges each `fan_in` runs into one, or else all of them. Only the last run may be short."""
    keys, total = state.keys, state.keys.shape[dim]
    axes = tuple(0 if extent == 1 else Var(extent) for extent in keys.shape)
    own, key = axes[dim], keys[axes]
    group: Index
    span: Index
    if fan_in is None:
        group, span, width = 0, total, ceil_div(total, run)
    else:
        group, span, width = own // (run * fan_in), run * fan_in, minimum(fan_in, ceil_div(total, run))

    def precedes(i: Index) -> Scalar:
        return is_before(keys[replaced(axes, dim, i)], key, ops.less(i, own))

    def ahead_in(number: Position) -> Scalar:
        start = group * span + number[0] * run
        if run == 1:
            return ops.cast(ops.less(start, total) & precedes(start), DType.I32)
        start += run * at_most(own - own % run, start)  # In its own run, it knows its place.
        return bisect(run, lambda i: precedes(start + i), clamp(total - start, 0, run))

    rank = ops.reduce("add", (width if run == 1 else maximum(width - 1, 0),), ahead_in) + own % run
    kept = minimum(span, keep)
    guard: Scalar
    if known_le(span, keep):
        remaining, guard = total, ops.TRUE
    else:
        remaining, guard = kept if fan_in is None else total // span * kept + minimum(total % span, kept), rank < keep
    place = replaced(axes, dim, group * kept + ops.to_index(rank, kept))
    stores = []
    for name, part in zip(state._fields, state, strict=True):
        tensor = current().temporary(replaced(keys.shape, dim, remaining), part.dtype)
        tensor = dataclasses.replace(tensor, name=f"{tensor.name}_{name}")
        stores.append(Store(tensor, tensor[place].index, part[axes], guard))
    current().add(Loops, axes=tuple(axis for axis in axes if isinstance(axis, Var)), stores=tuple(stores), pinned=True)
    return Sorted(*(stored(store.tensor) for store in stores))


def order(x: Value, dim: int, *, descending: bool = False, keep: int = INT32_MAX) -> Value:
    """The positions along an axis that put it in order."""
    if x.dtype.itemsize > 2 or not known_le(x.shape[dim], _HALF_WORD) or not _is_large(x, dim):
        return sort_keys(mapped(lambda v: ordinal(v, descending=descending), x), dim, keep).order

    def word(at: Position) -> Scalar:
        """The key above its position. That halves what moves, and leaves no ties."""
        key = short_ordinal(x[at])
        return (~key if descending else key) * _HALF_WORD + at[dim]

    words = sort_keys(Value(x.shape, DType.I32, word), dim, keep, _is_less_distinct).keys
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
