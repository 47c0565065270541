"""Distinct values and how often each comes. Sorting brings equal ones together, and each run's first is selected."""

from pumice.ir import ops
from pumice.ir.index import INT32_MAX, Index, product
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import combine, mapped, ordinal, reduced
from pumice.lowering.core.builder import Spec, check, scatter, settle
from pumice.lowering.core.extents import measured_within
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value, generate, normalize_dim
from pumice.lowering.ops.grouped_reductions import Bins
from pumice.lowering.ops.indexing import with_an_axis
from pumice.lowering.ops.merging import order_by
from pumice.lowering.ops.selecting import Chosen
from pumice.lowering.ops.sorting import order
from pumice.plan.dtypes import DType

Runs = tuple[Value, Value | None, Value | None]
"""The distinct elements or slices; which of them each of the original's is; and how many there are of each."""


@lowers(aten._unique2.default)
def unique(x: Value, _sorted: bool, inverse: bool, counts: bool) -> Runs:
    return _of_elements(x, inverse, counts, sort=True)


@lowers(aten._unique.default)
def unique_without_counts(x: Value, _sorted: bool, inverse: bool) -> tuple[Value, Value | None]:
    return _of_elements(x, inverse, False, sort=True)[:2]


@lowers(aten.unique_dim.default)
def unique_slices(x: Value, dim: int, *_: bool) -> Runs:
    return _of_slices(x, dim, sort=True)


@lowers(aten.unique_consecutive.default)
def unique_consecutive(x: Value, inverse: bool, counts: bool, dim: int | None) -> Runs:
    return _of_elements(x, inverse, counts, sort=False) if dim is None else _of_slices(x, dim, sort=False)


def _of_elements(x: Value, inverse: bool, counts: bool, *, sort: bool) -> Runs:
    rows, numbers, lengths = _runs(x.reshape((x.numel, 1)), sort=sort)
    return rows.reshape(rows.shape[:1]), numbers.reshape(x.shape) if inverse else None, lengths if counts else None


def _of_slices(x: Value, dim: int, *, sort: bool) -> Runs:
    if x.rank == 0:
        raise Declined("takes slices of a tensor of no dimensions")
    dim = normalize_dim(dim, x.rank)
    others = [other for other in range(x.rank) if other != dim]
    shape = [x.shape[other] for other in others]
    rows, numbers, lengths = _runs(x.permute([dim, *others]).reshape((x.shape[dim], product(shape))), sort=sort)
    back = [*range(1, dim + 1), 0, *range(dim + 1, x.rank)]
    return rows.reshape((rows.shape[0], *shape)).permute(back), numbers, lengths


def _runs(rows: Value, *, sort: bool) -> tuple[Value, Value, Value]:
    """Of a matrix's rows. NaN equals nothing, not even itself."""
    length, width = rows.shape
    places = _row_order(rows) if sort else generate((length,), DType.I32, lambda at: at[0])

    def source(i: Index) -> Index:
        return ops.to_index(places[i,], length)

    def starts_a_run(at: Position) -> Scalar:
        def differs(column: Position) -> Scalar:
            return ~ops.eq(rows[source(at[0]), *column], rows[source(at[0] - 1), *column])

        return ops.less(at[0], 1) | combine("max", (width,), differs, DType.BOOL)

    starts = Chosen(settle(Value((length,), DType.BOOL, starts_a_run)))

    def run_length(at: Position) -> Scalar:
        end = ops.where(ops.less(at[0] + 1, starts.count), starts.offset(at[0] + 1), length)
        return end - starts.offset(at[0])

    numbers = mapped(lambda n: n - 1, starts.so_far)
    if sort:
        in_order = numbers
        numbers = scatter(Spec((length,), DType.I32), (length,), lambda at: ((source(*at),), in_order[at], ops.TRUE))
    firsts = rows.reindex((starts.count, width), lambda at: (source(starts.offset(at[0])), at[1]))
    return firsts, numbers, Value((starts.count,), DType.I32, run_length)


def _row_order(rows: Value) -> Value:
    """The first column in which two rows differ decides between them."""
    length, width = rows.shape
    if width == 1:
        return order(rows.reshape((length,)), 0)
    keys = settle(mapped(ordinal, rows), pinned=True)

    def is_before(a: Scalar, b: Scalar, or_equal: Scalar) -> Scalar:
        def verdict(column: Position) -> Scalar:
            first, second = (keys[ops.to_index(row, length), *column] for row in (a, b))
            return ops.where(ops.eq(first, second), INT32_MAX, ops.cast(first > second, DType.I32) + 2 * column[0])

        earliest = ops.reduce("min", (width,), verdict)
        return ops.where(ops.eq(earliest, INT32_MAX), or_equal, ops.eq(earliest & 1, 0))

    return order_by(length, is_before)


@lowers(aten.bincount.default)
def bincount(x: Value, weights: Value | None, least: Index) -> Value:
    x = with_an_axis(x).to(DType.I64)
    check(x, lambda v: v < 0, "bincount takes no negative value, but is given {value}")
    greatest = ops.minimum(settle(reduced("max", x, [0]))[0,], 2**63 - 2)
    bins = measured_within(ops.maximum(greatest + 1, least))
    grouped = Bins(x.to(DType.I32), 0, bins, x.numel)
    if weights is None:
        return grouped.counts()
    return grouped.reduced("add", weights if weights.dtype is DType.F32 else weights.to(DType.F64))
