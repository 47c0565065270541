"""Sorting integer keys along an axis. Ties keep their order.

One pass merges many sorted runs at once: each element counts, by binary search in every other run, the elements that go
before it, and writes itself there. The first pass has runs of one element, and for a short axis it is the only one.
Where keys are many, workgroups make long runs in shared memory first: see `runs.py`. If only the first k keys are
wanted, each run drops the rest, and of many elements only the most promising blocks are sorted.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import Loops, Store
from pumice.ir.index import INT32_MAX, Index, Var, product
from pumice.ir.index_ranges import at_most, clamp, hint, known_le, longest, maximum, minimum
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import positions
from pumice.lowering.core.builder import current, settle
from pumice.lowering.core.value import Position, Value, generate, replaced, stored
from pumice.lowering.ops.runs import Parts, can_compare, merged_pairs, sorted_runs
from pumice.lowering.ops.scans import pairs_are_cheap
from pumice.lowering.ops.searching import bisect
from pumice.lowering.ops.views import narrowed
from pumice.plan.dtypes import DType

_FIRST_FAN_IN = 128
_FAN_IN = 32  # With the first, three passes sort a vocabulary of 130,000.
_MOST_PASSES = 4  # The last merges all that is left, so an unbounded axis costs no more dispatches than this.
_LARGE = 1 << 15  # From so many elements on, the searches take longer than the dispatches.
_HUGE = 1 << 18  # And from so many on, they fill the device.
_LARGE_FAN_IN = 9
_SHORTEST_RUN = 48  # That a workgroup sorts sooner than each key is compared with all the others.
_SELECTIVE = 32

Comparison: TypeAlias = Callable[[Scalar, Scalar, Scalar], Scalar]
"""Whether one key goes before another. The third operand is the answer if they are equal."""


class Sorted(NamedTuple):
    keys: Value
    order: Value  # Where each key was, as int32.


def sort_keys(keys: Value, dim: int, keep: int = INT32_MAX) -> Sorted:
    """No more than the first `keep` are given."""
    return Sorted(*_sorted(keys, dim, keep, placed=True))


def keys_in_order(keys: Value, dim: int, keep: int = INT32_MAX) -> Value:
    """As `sort_keys`, where nothing asks where they were."""
    return _sorted(keys, dim, keep, placed=False)[0]


def order_by(length: Index, is_before: Comparison) -> Value:
    """The positions up to a length, sorted by what they stand for."""
    places = generate((length,), DType.I32, lambda at: at[0])
    return places if longest(length) <= 1 else _in_passes((places,), 0, INT32_MAX, is_before=is_before)[0]


def is_large(keys: Value, dim: int) -> bool:
    return isinstance(keys.shape[dim], int) and hint(keys.numel) >= _LARGE


def _is_less(a: Scalar, b: Scalar, or_equal: Scalar) -> Scalar:
    return ops.where(or_equal, a <= b, a < b)


def _unsorted(keys: Value, dim: int, placed: bool) -> Parts:
    return (keys, positions(keys, [dim]))[: 1 + placed]


def _sorted(keys: Value, dim: int, keep: int, *, placed: bool) -> Parts:
    length, parts = longest(keys.shape[dim]), _unsorted(keys, dim, placed)
    if length <= 1 or keys.numel == 0 or keep == 0:
        return parts
    if is_large(keys, dim) and length >= max(_SELECTIVE * keep, _FIRST_FAN_IN) and hint(keys.numel) >= _HUGE:
        return _from_best_blocks(keys, dim, keep, placed=placed)
    if is_large(keys, dim) and length >= _SHORTEST_RUN:
        return _along_rows(keys, dim, keep, placed=placed)
    return _in_passes(parts, dim, keep)


def _along_rows(keys: Value, dim: int, keep: int, *, placed: bool) -> Parts:
    """Neighbouring threads then read, and search, the same run."""
    order = [*(other for other in range(keys.rank) if other != dim), dim]
    moved = keys.permute(order)
    *others, length = moved.shape
    if product(keys.shape[dim + 1 :]) != 1:  # The copy is flat, so that no other layout is chosen for it.
        moved = settle(moved.reshape((moved.numel,)), pinned=True)
    rows = moved.reshape((product(others), length))
    parts, run = sorted_runs(rows, keep, placed=placed) if can_compare(keys) else (_unsorted(rows, 1, placed), 1)
    while 1 < run < hint(parts[0].shape[1]) and hint(parts[0].numel) >= _HUGE:
        parts, run = merged_pairs(parts, run, keep)
    if parts[0].shape[1] != run:
        parts = _in_passes(parts, 1, keep, run)
    back = [order.index(axis) for axis in range(keys.rank)]
    return tuple(part.reshape((*others, part.shape[1])).permute(back) for part in parts)


def _in_passes(parts: Parts, dim: int, keep: int, run: int = 1, is_before: Comparison = _is_less) -> Parts:
    """From sorted runs of this length."""
    keys = parts[0]
    runs, large = -(-longest(keys.shape[dim]) // run), is_large(keys, dim)

    def fan_in() -> int:
        if run == 1:
            return _FIRST_FAN_IN
        return _LARGE_FAN_IN if is_large(parts[0], dim) else _FAN_IN

    for _ in range(runs.bit_length() if large else _MOST_PASSES - 1):
        if runs <= (merged := fan_in()) or (run == 1 and pairs_are_cheap(keys, dim)):
            break
        parts = _merged(parts, dim, run, merged, keep, is_before)
        runs, run = -(-runs // merged), min(run * merged, keep)
    return _merged(parts, dim, run, None, keep, is_before)


def _from_best_blocks(keys: Value, dim: int, keep: int, *, placed: bool) -> Parts:
    """The first few keys all lie in as many blocks: those whose own least keys come first."""
    length = hint(keys.shape[dim])
    block = max(1 << math.isqrt(length // keep).bit_length() - 1, 8)
    blocks, last = ceil_div(length, block), ops.identity("min", keys.dtype)

    def key(at: Position, i: Index) -> Scalar:
        return ops.where(ops.less(i, length), keys[replaced(at, dim, i)], last)

    def least(at: Position) -> Scalar:
        return ops.reduce("min", (block,), lambda i: key(at, at[dim] * block + i[0]))

    best = sort_keys(settle(Value(replaced(keys.shape, dim, blocks), keys.dtype, least), pinned=True), dim, keep).order
    chosen = narrowed(best, dim, 0, keep)
    if placed:  # In their order, so that ties keep theirs.
        chosen = keys_in_order(chosen, dim)

    def position(at: Position, i: Index) -> Index:
        return ops.to_index(chosen[replaced(at, dim, i // block)], blocks) * block + i % block

    def places(order: Value) -> Value:
        return generate(order.shape, DType.I32, lambda at: position(at, ops.to_index(order[at], keep * block)))

    candidates = Value(replaced(keys.shape, dim, keep * block), keys.dtype, lambda at: key(at, position(at, at[dim])))
    found, *order = _sorted(settle(candidates, pinned=True), dim, keep, placed=placed)
    return found, *map(places, order)


def _merged(parts: Parts, dim: int, run: int, fan_in: int | None, keep: int, is_before: Comparison) -> Parts:
    """Merges each `fan_in` runs into one, or else all of them. Only the last run may be short."""
    keys, total = parts[0], parts[0].shape[dim]
    axes = tuple(0 if extent == 1 else Var(extent) for extent in keys.shape)
    own, key = axes[dim], keys[axes]
    group: Index
    span: Index
    if fan_in is None:
        group, span, width = 0, total, ceil_div(total, run)
    else:
        group, span, width = own // (run * fan_in), run * fan_in, minimum(fan_in, ceil_div(total, run))

    def precedes(start: Index, i: Index) -> Scalar:
        return is_before(keys[replaced(axes, dim, start + i)], key, ops.less(start, own))

    def ahead_in(number: Position) -> Scalar:
        start = group * span + number[0] * run
        if run == 1:
            return ops.cast(ops.less(start, total) & precedes(start, 0), DType.I32)
        start += run * at_most(own - own % run, start)  # In its own run, it knows its place.
        return bisect(run, functools.partial(precedes, start), clamp(total - start, 0, run))

    others = width if run == 1 else maximum(width - 1, 0)
    if run > 1 and isinstance(others, int) and 1 < others < _LARGE_FAN_IN and is_before is _is_less:
        search = ahead_in((number := Var(others),))  # Copies of one loop run together, and so wait for memory once.
        rank = functools.reduce(operator.add, (substitute(search, {number: i}) for i in range(others)))
    else:
        rank = ops.reduce("add", (others,), ahead_in)
    rank += own % run
    kept = minimum(span, keep)
    guard: Scalar
    if known_le(span, keep):
        remaining, guard = total, ops.TRUE
    else:
        remaining, guard = kept if fan_in is None else total // span * kept + minimum(total % span, kept), rank < keep
    place = replaced(axes, dim, group * kept + ops.to_index(rank, kept))
    stores = []
    for name, part in zip(Sorted._fields, parts, strict=False):
        tensor = current().temporary(replaced(keys.shape, dim, remaining), part.dtype, f"_{name}")
        stores.append(Store(tensor, tensor[place].index, part[axes], guard))
    current().add(Loops, axes=tuple(axis for axis in axes if isinstance(axis, Var)), stores=tuple(stores), pinned=True)
    return tuple(stored(store.tensor) for store in stores)
