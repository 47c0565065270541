"""Running sums, products and extremes.

A short axis is one masked reduction for each element. A long one is cut into blocks, whose totals are scanned in turn.
"""

import math
from typing import Literal, TypeAlias

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint, interval, known_le
from pumice.ir.scalar import ReduceKind, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import combine, mapped, merit, positions
from pumice.lowering.core.builder import result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window
from pumice.lowering.core.value import Position, Value, normalize_dim, replaced
from pumice.lowering.ops.indexing import gathered, with_an_axis
from pumice.lowering.ops.reductions import summands

ScanKind: TypeAlias = ReduceKind | Literal["logaddexp"]

_BLOCK = 32
_NARROW_BLOCK, _MANY = 8, 1 << 21  # Each element reads its whole block, which for so many costs more than a level.
_WIDE_BLOCK = 128  # Two levels of these serve any length, so an unbounded axis does not cost a dozen dispatches.
_LONGEST_PAIRED = 4096
_SPARE_WORK = 1 << 22  # A GPU does this many steps in about the time that two more dispatches would take.


def is_little_work(length: Index, steps: int) -> bool:
    """Whether to do without a cleverer algorithm, if that takes so many steps in loops of this length."""
    longest = interval(length)[1]
    return longest <= _BLOCK or (longest <= _LONGEST_PAIRED and steps <= _SPARE_WORK)


def pairs_are_cheap(x: Value, dim: int) -> bool:
    """Whether each element can afford to look at all the others along an axis."""
    return is_little_work(x.shape[dim], hint(x.numel * x.shape[dim]))


def scanned(kind: ScanKind, x: Value, dim: int) -> Value:
    """Each element combined with all those before it, in the widened dtype."""
    if interval(x.shape[dim])[1] > _WIDE_BLOCK**3 and not isinstance(x.shape[dim], int):
        return _scanned(kind, x.widened(), dim, _WIDE_BLOCK, levels=2)
    return _scanned(kind, x.widened(), dim, _BLOCK, levels=6)


def _scanned(kind: ScanKind, x: Value, dim: int, widest: int, levels: int) -> Value:
    is_narrow = widest == _BLOCK and hint(x.numel) >= _MANY
    length, block = x.shape[dim], _NARROW_BLOCK if is_narrow else widest
    nothing = ops.const(-math.inf, x.dtype) if kind == "logaddexp" else ops.identity(kind, x.dtype)

    def span(at: Position, start: Index, width: Index, end: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            return ops.where(ops.less(start + k, end), x[replaced(at, dim, start + k)], nothing)

        if kind == "logaddexp":
            return ops.fold(width, [nothing], lambda k, total: [_join(kind, total[0], term(k))])[0]
        if is_narrow and known_le(width, block):  # Written out, a block's elements share their loads.
            return over_window(kind, (width,), lambda k: term(k[0]))
        return combine(kind, (width,), lambda k: term(k[0]), x.dtype)

    if levels == 0 or known_le(length, block) or (pairs_are_cheap(x, dim) and not is_narrow):
        return Value(x.shape, x.dtype, lambda at: span(at, 0, length, at[dim] + 1))
    blocks = replaced(x.shape, dim, ceil_div(length, block))
    totals = settle(Value(blocks, x.dtype, lambda at: span(at, at[dim] * block, block, length)), pinned=True)
    carries = settle(_scanned(kind, totals, dim, widest, levels - 1), pinned=True)

    def element(at: Position) -> Scalar:
        number = at[dim] // block
        carry = ops.where(ops.less(0, number), carries[replaced(at, dim, number - 1)], nothing)
        return _join(kind, carry, span(at, number * block, block, at[dim] + 1))

    return Value(x.shape, x.dtype, element)


def _join(kind: ScanKind, a: Scalar, b: Scalar) -> Scalar:
    return fn.log_add_exp(a, b) if kind == "logaddexp" else ops.apply(kind, a, b)


def _scan(kind: ScanKind, x: Value, dim: int) -> Value:
    return scanned(kind, with_an_axis(x), normalize_dim(dim, x.rank)).reshape(x.shape)


@lowers(aten.cumsum.default, linear=True)
def cumsum(x: Value, dim: int) -> Value:
    return _scan("add", summands(x), dim)


@lowers(aten.cumprod.default)
def cumprod(x: Value, dim: int) -> Value:
    return _scan("mul", summands(x), dim)


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Value, dim: int) -> Value:
    return _scan("logaddexp", x.to(result().dtype), dim)


@lowers(aten.cummax.default)
def cummax(x: Value, dim: int) -> tuple[Value, Value]:
    return _records(x, dim, largest=True)


@lowers(aten.cummin.default)
def cummin(x: Value, dim: int) -> tuple[Value, Value]:
    return _records(x, dim, largest=False)


def _records(x: Value, dim: int, *, largest: bool) -> tuple[Value, Value]:
    """The best element so far, and where it was last seen."""
    line, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    merits = mapped(lambda v: merit(v, largest=largest), line)
    best = settle(scanned("max", merits, dim))
    seen = mapped(lambda own, record, i: ops.where(ops.eq(own, record), i, 0), merits, best, positions(line, [dim]))
    where = settle(scanned("max", settle(seen), dim))
    return gathered(line, dim, where).reshape(x.shape), where.reshape(x.shape)
