"""The product in a mixture of experts: consecutive groups of rows, each with a weight of its own."""

from collections.abc import Callable

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import mapped
from pumice.lowering.core.builder import contract, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value
from pumice.lowering.ops.grouped_reductions import check_edges, from_zero, lengths_between
from pumice.lowering.ops.searching import bisect, running_count
from pumice.plan.dtypes import DType

_ROWS_WORTH_A_TALL_TILE = 96  # For each expert. A tile has 64 rows from here on, and else 32.
_ROWS_WORTH_A_TILE = 4  # For each expert. With fewer, a tile is mostly padding, and each row reads its weight itself.


def _groups(ends: Value, count: Index) -> Value:
    """The group that each position lies in, or the number of groups if it is past them all."""
    found = Value((count,), DType.I32, lambda at: bisect(ends.numel, lambda i: ends[i,] <= at[0]))
    return settle(found, pinned=True)


# transformers has an operator of its own for the dtypes that PyTorch's does not take.
@lowers(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def grouped_product(x: Value, weights: Value, ends: Value | None, bias: Value | None = None, *_dtype: object) -> Value:
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise Declined("is not a product of groups of rows with a stack of weights")
    (rows, depth), (experts, _, columns) = x.shape, weights.shape
    ends, weights = ends.to(DType.I32), weights.laid_out((0, 2, 1))
    edges = from_zero(ends, 0)
    check_edges(edges, 0, rows)
    owners = _groups(ends, rows)

    def times(tiles: Index, height: int, first_row: Callable[[Position], Scalar], owner: Value) -> Value:
        def left(tile: Position, i: Position, k: Position) -> Scalar:
            return x[ops.to_index(first_row(tile) + i[0], rows), k[0]]

        def right(tile: Position, j: Position, k: Position) -> Scalar:
            return weights[ops.to_index(owner[tile], experts), k[0], j[0]]

        used = None if height == 1 else lambda tile: owner[tile] < experts
        return contract((tiles,), (height,), (columns,), (depth,), left, right, wanted=used)

    if hint(rows) < _ROWS_WORTH_A_TILE * hint(experts):
        y = times(rows, 1, lambda row: ops.scalar(row[0], DType.I32), owners).reshape((rows, columns))
    else:
        # Each group is padded to whole tiles, so that a tile has one weight.
        bits = 5 if hint(rows) < _ROWS_WORTH_A_TALL_TILE * hint(experts) else 6
        height = 1 << bits
        tile_ends = running_count(mapped(lambda n: (n + (height - 1)) >> bits, lengths_between(edges, 0)))
        tiles = rows // height + experts
        tile_owners = _groups(tile_ends, tiles)

        def padding_before(group: Scalar) -> Scalar:
            at = (ops.to_index(group, experts),)
            return from_zero(tile_ends, 0)[at] * height - edges[at]

        starts = settle(
            Value((tiles,), DType.I32, lambda at: at[0] * height - padding_before(tile_owners[at])), pinned=True
        )
        padded = times(tiles, height, starts.__getitem__, tile_owners).reshape((tiles * height, columns))
        y = padded.reindex(
            (rows, columns), lambda at: (ops.to_index(padding_before(owners[at[:1]]) + at[0], tiles * height), at[1])
        )
    return Value(y.shape, y.dtype, lambda at: ops.where(owners[at[:1]] < experts, y[at], 0))
