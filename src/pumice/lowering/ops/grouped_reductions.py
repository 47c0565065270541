"""Reductions over groups that data defines: ranges of an axis, or the elements sent to one bin.

The owner of each result gathers it in a fixed order, so there are no atomics and replays are bit-identical.
"""

import math
from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint, longest, maximum, minimum
from pumice.ir.scalar import Operand, ReduceKind, Scalar
from pumice.lowering.core.along_dims import combine, mapped, reduced
from pumice.lowering.core.builder import check, checked_index, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value, generate, normalize_dim, replaced
from pumice.lowering.ops.indexing import gathered
from pumice.lowering.ops.merging import Sorted, sort_keys
from pumice.lowering.ops.scans import is_little_work, scanned
from pumice.lowering.ops.searching import bisect, searchsorted
from pumice.lowering.ops.views import narrowed
from pumice.plan.dtypes import DType

KINDS: dict[str, ReduceKind] = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "mul"),
    **dict.fromkeys(("amax", "max"), "max"),
    **dict.fromkeys(("amin", "min"), "min"),
}

_BLOCK_BITS, _SMALL_BLOCK_BITS = 9, 4
_USUAL_WALK = 64  # Each step waits for memory, and few long ranges leave nothing else to do meanwhile.
_LONGEST_WALK = 8192
_MOST_LEVELS = 2  # Of each size. The large ones bring any length down to that.


def over_ranges(kind: ReduceKind, x: Value, dim: int, edges: Value, owners: Value | None = None) -> Value:
    """Reduces the elements between each edge and the next. The other axes of `edges` broadcast.

    A long range is its two ragged ends and the totals of the blocks between, so no thread has far to walk.
    `owners` may say which range each element is in.
    """
    levels, sizes = [x.widened()], _block_bits(x.shape[dim], edges.shape[dim] - 1)
    for bits in sizes:
        rare = len(levels) == 1 and bits == _BLOCK_BITS and edges.numel == edges.shape[dim]
        if rare:
            totals = _wanted_totals(kind, levels[0], dim, _blocks_inside(x.shape[dim], edges, owners))
        else:
            totals = _block_totals(kind, levels[-1], dim, 1 << bits)
        levels.append(settle(totals, pinned=True))
    nothing = ops.identity(kind, levels[0].dtype)

    def walk(level: Value, at: Position, start: Scalar, end: Scalar, limit: Index) -> Scalar:
        if level.shape[dim] == 0:
            return nothing
        first = ops.to_index(start, level.shape[dim])

        def step(k: Index, total: tuple[Scalar, ...]) -> list[Scalar]:
            return [ops.apply(kind, total[0], level[replaced(at, dim, first + k)])]

        average = minimum(limit, ceil_div(level.shape[dim], maximum(edges.shape[dim] - 1, 1)))  # No two ranges overlap.
        return ops.fold(limit, [nothing], step, ops.to_index(end - start, limit + 1), average)[0]

    def element(at: Position) -> Scalar:
        start, end = (ops.cast(edges[replaced(at, dim, at[dim] + side)], DType.I32) for side in (0, 1))
        total: Scalar = nothing
        for level, bits in zip(levels, sizes, strict=False):
            first, last = (start + ((1 << bits) - 1)) >> bits, end >> bits
            head = ops.minimum(first << bits, end)
            for low, high in ((start, head), (ops.maximum(last << bits, head), end)):
                total = ops.apply(kind, total, walk(level, at, low, high, 1 << bits))
            start, end = first, ops.maximum(first, last)
        return ops.apply(kind, total, walk(levels[-1], at, start, end, levels[-1].shape[dim]))

    return Value(replaced(x.shape, dim, edges.shape[dim] - 1), nothing.dtype, element)


def _block_bits(length: Index, ranges: Index) -> list[int]:
    """For each level. Small blocks shorten the average range, and then large ones the longest that there can be."""
    found: list[int] = []
    for bits, most, walk in (
        (_SMALL_BLOCK_BITS, hint(length) // max(hint(ranges), 1), _USUAL_WALK),
        (_BLOCK_BITS, longest(length), _LONGEST_WALK),
    ):
        for _ in range(_MOST_LEVELS):
            found += [bits] * (most > walk << sum(found))
    return found


def _block_totals(kind: ReduceKind, x: Value, dim: int, block: int) -> Value:
    """The last block may be short. Its total is then garbage, which no range takes in."""

    def element(at: Position) -> Scalar:
        return combine(kind, (block,), lambda k: x[replaced(at, dim, at[dim] * block + k[0])], x.dtype)

    return Value(replaced(x.shape, dim, ceil_div(x.shape[dim], block)), x.dtype, element)


def _blocks_inside(length: Index, edges: Value, owners: Value | None) -> Value:
    """Whether each large block lies inside one range."""
    block, count = 1 << _BLOCK_BITS, edges.numel
    shape, edges = (ceil_div(length, block),), edges.reshape((count,)).to(DType.I32)
    if owners is not None:
        line = owners.reshape((length,))
        return Value(shape, DType.BOOL, lambda at: ops.eq(line[at[0] * block,], line[at[0] * block + block - 1,]))

    def is_inside(at: Position) -> Scalar:
        after = bisect(count, lambda i: edges[i,] <= at[0] * block)
        return (after < count) & (edges[ops.to_index(after, count),] - block >= at[0] * block)

    return settle(Value(shape, DType.BOOL, is_inside), pinned=True)


def _wanted_totals(kind: ReduceKind, x: Value, dim: int, wanted: Value) -> Value:
    """Of some of the large blocks. Where ranges are short, few are wanted, and the rest is not read."""
    block = 1 << _BLOCK_BITS

    def element(at: Position) -> Scalar:
        def step(k: Index, total: tuple[Scalar, ...]) -> list[Scalar]:
            return [ops.apply(kind, total[0], x[replaced(at, dim, at[dim] * block + k)])]

        rounds = ops.to_index(ops.where(wanted[at[dim],], block, 0), block + 1)
        return ops.fold(block, [ops.identity(kind, x.dtype)], step, rounds, average=1)[0]

    return Value(replaced(x.shape, dim, wanted.numel), x.dtype, element)


def from_zero(ends: Value, dim: int) -> Value:
    """The edges of ranges that follow each other from the start."""
    shape = replaced(ends.shape, dim, ends.shape[dim] + 1)
    return Value(shape, ends.dtype, lambda at: ops.where(ops.less(0, at[dim]), ends[replaced(at, dim, at[dim] - 1)], 0))


def lengths_between(edges: Value, dim: int) -> Value:
    segments = edges.shape[dim] - 1
    return mapped(lambda end, start: end - start, narrowed(edges, dim, 1, segments), narrowed(edges, dim, 0, segments))


class Bins:
    """The positions along an axis, grouped by the bin that `slots` gives each. Bin `extent` is thrown away.

    Where there are few, each bin looks at them all. Otherwise they are sorted by bin, which makes each a range.
    `elements` is the size of what will be reduced, against which `slots` broadcasts.
    """

    def __init__(self, slots: Value, dim: int, extent: Index, elements: Index) -> None:
        self._slots, self._dim, self._extent = slots, dim, extent
        self._sorted: tuple[Sorted, Value] | None = None
        length = slots.shape[dim]
        if not is_little_work(length, hint(elements * extent)):
            found = sort_keys(slots, dim)

            def edge(at: Position) -> Scalar:
                return bisect(length, lambda i: found.keys[replaced(at, dim, i)] < at[dim])

            edges = Value(replaced(slots.shape, dim, extent + 1), DType.I32, edge)
            self._sorted = found, settle(edges, pinned=True)

    def reduced(self, kind: ReduceKind, values: Value) -> Value:
        dim, values = self._dim, values.widened()
        if self._sorted is not None:
            (keys, order), edges = self._sorted
            return over_ranges(kind, gathered(values, dim, order), dim, edges, keys)
        nothing = ops.identity(kind, values.dtype)

        def element(at: Position) -> Scalar:
            def term(i: Position) -> Scalar:
                source = replaced(at, dim, i[0])
                return ops.where(ops.eq(self._slots[source], at[dim]), values[source], nothing)

            return combine(kind, (values.shape[dim],), term, values.dtype)

        return Value(replaced(values.shape, dim, self._extent), values.dtype, element)

    def counts(self) -> Value:
        if self._sorted is not None:
            return lengths_between(self._sorted[1], self._dim)
        return self.reduced("add", generate(self._slots.shape, DType.I32, lambda _: 1))


def check_edges(edges: Value, dim: int, extent: Index) -> None:
    check(edges, lambda i: (i < 0) | (i > extent), "offset {value} is out of range for a size of {bound}", extent)
    check(
        lengths_between(edges, dim), lambda n: n < 0, "a segment has a length of {value}: its offsets must not decrease"
    )


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Value, None, None, None]:
    (bags, width), length = result().shape, indices.numel
    name = ("sum", "mean", "max")[mode]
    row, table = checked_index(indices, table.shape[0], wrap=False), table.widened()

    def edge(at: Position) -> Scalar:
        return ops.where(ops.less(at[0], offsets.numel), offsets[at[:1]], length)

    edges = Value((bags + 1, 1), offsets.dtype, edge)
    check_edges(edges, 0, length)
    check(narrowed(edges, 0, 0, minimum(bags, 1)), lambda i: i > 0, "the first offset is {value}, not 0")
    counted = generate((length, 1), DType.BOOL, lambda at: ~ops.eq(row(at[:1]), padding))
    rows = table.reindex((length, width), lambda at: (row(at[:1]), at[1]))
    if weights is not None:
        rows = mapped(lambda v, w: v * w, rows, weights.to(rows.dtype).reshape((length, 1)))
    rows = mapped(lambda use, v: ops.where(use, v, ops.identity(KINDS[name], v.dtype)), counted, rows)
    totals = over_ranges(KINDS[name], rows, 0, edges)
    if name != "sum":
        sizes = (
            lengths_between(edges, 0) if padding < 0 else settle(over_ranges("add", counted.to(DType.I32), 0, edges))
        )
        totals = mapped(lambda v, n: ops.where(n > 0, v / n if name == "mean" else v, 0), totals, sizes.to(rows.dtype))
    return totals, None, None, None


@lowers(aten.segment_reduce.default)
def segment_reduce(
    x: Value, name: str, *, lengths: Value | None, offsets: Value | None, axis: int, initial: Operand | None
) -> Value:
    dim = normalize_dim(axis, x.rank)
    if offsets is None:
        if lengths is None:
            raise Declined("has neither lengths nor offsets")
        offsets = from_zero(settle(scanned("add", lengths, dim)), dim)
    check_edges(offsets, dim, x.shape[dim])
    edges = offsets.reshape((*offsets.shape, *[1] * (x.rank - offsets.rank)))

    def finish(total: Scalar, size: Scalar) -> Scalar:
        if initial is not None:
            total = ops.apply(KINDS[name], total, ops.scalar(initial, total.dtype))
        if name != "mean":
            return total
        return ops.where(size > 0, total / ops.cast(size, total.dtype), math.nan if initial is None else total)

    return mapped(finish, over_ranges(KINDS[name], x, dim, edges), lengths_between(edges, dim))


def _limits(x: Value, given: Sequence[Operand] | None, margin: float) -> tuple[Value, Value]:
    """A histogram's range, which is the data's unless it is given, and is never a single point."""

    def limit(kind: ReduceKind, side: int) -> Value:
        if given:
            return generate((1,), x.dtype, lambda _: given[side])
        return settle(mapped(lambda v: ops.where(ops.less(0, x.numel), v, side), reduced(kind, x, [0])))

    least, greatest = limit("min", 0), limit("max", 1)
    finite = mapped(lambda a, b: (a > -math.inf) & (b < math.inf), least, greatest)
    check(finite, lambda valid: ~valid, "the range of a histogram's data is not finite")
    return (
        mapped(lambda a, b: ops.where(a < b, a, a - margin), least, greatest),
        mapped(lambda a, b: ops.where(a < b, b, b + margin), least, greatest),
    )


@lowers(aten.histc.default)
def histc(x: Value, bins: Index, low: Operand, high: Operand) -> Value:
    x = x.reshape((x.numel,)).to(DType.F64 if x.dtype is DType.F64 else DType.F32)

    def slot(v: Scalar, least: Scalar, greatest: Scalar) -> Scalar:
        number = ops.minimum(ops.cast((v - least) * bins / (greatest - least), DType.I32), bins - 1)
        return ops.where((v >= least) & (v <= greatest), number, bins)

    limits = _limits(x, None if low == high else (low, high), margin=1)
    return Bins(settle(mapped(slot, x, *limits)), 0, bins, x.numel).counts()


@lowers(aten.histogram.bin_ct)
def even_histogram(
    x: Value, bins: int, *, range: Sequence[float] | None, weight: Value | None, density: bool
) -> tuple[Value, Value]:
    def edge(i: Scalar, low: Scalar, high: Scalar) -> Scalar:
        step = (high - low) / bins
        return ops.where(i < (bins + 1) // 2, low + step * i, high - step * (bins - i))

    limits = _limits(x.reshape((x.numel,)), range, margin=0.5)
    edges = settle(mapped(edge, generate((bins + 1,), x.dtype, lambda at: at[0]), *limits), pinned=True)
    return histogram(x, edges, weight=weight, density=density)


@lowers(aten.histogram.bins_tensor)
def histogram(x: Value, edges: Value, *, weight: Value | None, density: bool) -> tuple[Value, Value]:
    x, bins = x.reshape((x.numel,)), edges.numel - 1

    def slot(v: Scalar, after: Scalar) -> Scalar:
        return ops.where((v >= edges[0,]) & (v <= edges[bins,]), ops.minimum(after, bins) - 1, bins)

    grouped = Bins(settle(mapped(slot, x, searchsorted(edges, x, right=True))), 0, bins, x.numel)
    totals = grouped.counts() if weight is None else grouped.reduced("add", weight.reshape(x.shape))
    if density:
        totals = settle(totals.to(x.dtype))
        whole = settle(reduced("add", totals, [0])).to(x.dtype)
        totals = mapped(lambda v, total, width: v / total / width, totals, whole, lengths_between(edges, 0))
    return totals, edges
