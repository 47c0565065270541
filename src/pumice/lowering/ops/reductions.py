"""Sums, extremes, moments and norms."""

import math
from collections.abc import Sequence
from functools import partial

from pumice.ir import ops
from pumice.ir.scalar import Operand, ReduceKind, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import Dims, averaged, best_position, chosen_dims, count, mapped, reduced
from pumice.lowering.core.builder import require, result, settle
from pumice.lowering.core.moments import moments
from pumice.lowering.core.registry import aten, lowers, lowers_complex, prims
from pumice.lowering.core.value import Complex, Position, Value
from pumice.plan.dtypes import DType


def _shaped(x: Value) -> Value:
    """With or without the reduced axes, as `keepdim` asked."""
    return x.reshape(result().shape)


def summands(x: Value) -> Value:
    """In the result's dtype, but Booleans are counted in 32 bits, which no tensor is long enough to overflow."""
    dtype = result().dtype
    return x.to(DType.I32 if x.dtype is DType.BOOL and dtype is DType.I64 else dtype)


@lowers(aten.sum.default, aten.sum.dim_IntList, linear=True)
def sum_(x: Value, dims: Dims = None, *_: object) -> Value:
    return _shaped(reduced("add", summands(x), chosen_dims(x, dims)))


@lowers(prims.sum.default, linear=True)
def primitive_sum(x: Value, dims: Sequence[int]) -> Value:
    return sum_(x, dims) if dims else x


@lowers(aten.mean.default, aten.mean.dim, linear=True)
def mean(x: Value, dims: Dims = None, *_: object) -> Value:
    return _shaped(averaged(x.to(result().dtype), chosen_dims(x, dims)))


@lowers(aten.prod.default, aten.prod.dim_int)
def prod(x: Value, dims: Dims = None, *_: object) -> Value:
    return _shaped(reduced("mul", summands(x), chosen_dims(x, dims)))


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Value, dims: Dims = None, *_: object) -> Value:
    return _truth("max", x, dims)


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_(x: Value, dims: Dims = None, *_: object) -> Value:
    return _truth("min", x, dims)


def _truth(kind: ReduceKind, x: Value, dims: Dims) -> Value:
    # Here alone, an empty list names no axis.
    chosen = [] if isinstance(dims, Sequence) and not dims else chosen_dims(x, dims)
    return _shaped(reduced(kind, x.to(DType.BOOL), chosen))


def _nonempty_dims(x: Value, dims: Dims) -> list[int]:
    chosen = chosen_dims(x, dims)
    require(1, count(x, chosen), "an empty axis has no largest or smallest element")
    return chosen


@lowers(aten.amax.default, aten.max.default)
def amax(x: Value, dims: Dims = None, *_: object) -> Value:
    return _shaped(reduced("max", x, _nonempty_dims(x, dims)))


@lowers(aten.amin.default, aten.min.default)
def amin(x: Value, dims: Dims = None, *_: object) -> Value:
    return _shaped(reduced("min", x, _nonempty_dims(x, dims)))


@lowers(aten.argmax.default)
def argmax(x: Value, dim: int | None, *_: object) -> Value:
    return _shaped(best_position(x, _nonempty_dims(x, dim), largest=True))


@lowers(aten.argmin.default)
def argmin(x: Value, dim: int | None, *_: object) -> Value:
    return _shaped(best_position(x, _nonempty_dims(x, dim), largest=False))


@lowers(aten.max.dim)
def max_with_position(x: Value, dim: int, _keepdim: bool) -> tuple[Value, Value]:
    return amax(x, dim), argmax(x, dim)


@lowers(aten.min.dim)
def min_with_position(x: Value, dim: int, _keepdim: bool) -> tuple[Value, Value]:
    return amin(x, dim), argmin(x, dim)


@lowers(aten.var_mean.correction)
def var_mean(x: Value, dims: Dims, *, correction: Operand | None) -> tuple[Value, Value]:
    chosen = chosen_dims(x, dims)
    centre, squares = moments(x, chosen)
    lost = ops.scalar(1 if correction is None else correction, squares.dtype)
    freedom = ops.maximum(ops.scalar(count(x, chosen), squares.dtype) - lost, 0)
    return _shaped(mapped(lambda total: total / freedom, squares)), _shaped(centre)


@lowers(aten.std_mean.correction)
def std_mean(x: Value, dims: Dims, *, correction: Operand | None) -> tuple[Value, Value]:
    variance, centre = var_mean(x, dims, correction=correction)
    return mapped(fn.sqrt, variance), centre


@lowers(aten.var.correction)
def var(x: Value, dims: Dims, *, correction: Operand | None) -> Value:
    return var_mean(x, dims, correction=correction)[0]


@lowers(aten.std.correction)
def std(x: Value, dims: Dims, *, correction: Operand | None) -> Value:
    return std_mean(x, dims, correction=correction)[0]


@lowers_complex(aten.var.correction)
def complex_var(z: Complex, dims: Dims, *, correction: Operand | None) -> Value:
    return mapped(lambda a, b: a + b, *(var(part, dims, correction=correction) for part in (z.real, z.imag)))


@lowers_complex(aten.std.correction)
def complex_std(z: Complex, dims: Dims, *, correction: Operand | None) -> Value:
    return mapped(fn.sqrt, complex_var(z, dims, correction=correction))


def norm(x: Value, order: Operand, dims: Sequence[int]) -> Value:
    x = x.widened()
    if isinstance(order, int | float):
        return _norm(x, order, dims)
    p = ops.scalar(order, x.dtype)
    found = _power_norm(x, p, dims)
    for special in (0, math.inf, -math.inf):
        found = mapped(partial(ops.where, ops.eq(p, special)), _norm(x, special, dims), found)
    return found


def _norm(x: Value, order: float, dims: Sequence[int]) -> Value:
    sizes = mapped(fn.absolute, x)
    if order == 0:
        return reduced("add", x.to(DType.BOOL).to(x.dtype), dims)
    if order == 1:
        return reduced("add", sizes, dims)
    if order == 2:
        return mapped(fn.sqrt, reduced("add", mapped(lambda v: v * v, x), dims))
    if math.isinf(order):
        return mapped(lambda v: ops.maximum(v, 0), reduced("max" if order > 0 else "min", sizes, dims))
    return _power_norm(x, order, dims)


def _power_norm(x: Value, order: float | Scalar, dims: Sequence[int]) -> Value:
    total = reduced("add", mapped(lambda v: fn.power(fn.absolute(v), order), x), dims)
    return mapped(lambda v: fn.power(v, 1 / order), total)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(x: Value, order: Operand, dims: Dims, _keepdim: bool) -> Value:
    return _shaped(norm(x.to(result().dtype), order, chosen_dims(x, dims)))


@lowers_complex(aten.linalg_vector_norm.default)
def complex_vector_norm(z: Complex, order: Operand, dims: Dims, keepdim: bool) -> Value:
    return vector_norm(mapped(fn.hypot, z.real, z.imag), order, dims, keepdim)


@lowers(aten.dist.default)
def dist(a: Value, b: Value, order: Operand) -> Value:
    dtype = result().dtype
    difference = mapped(lambda p, q: p - q, a.to(dtype), b.to(dtype))
    return _shaped(norm(difference, order, range(difference.rank)))


@lowers(aten._cdist_forward.default)
def cdist(a: Value, b: Value, order: float, _mode: object) -> Value:
    a, b = a.reshape((*a.shape[:-1], 1, a.shape[-1])), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    differences = mapped(lambda p, q: p - q, a.widened(), b.widened())
    return _shaped(norm(differences, order, [differences.rank - 1]))


@lowers(aten._pdist_forward.default)
def pdist(x: Value, order: float) -> Value:
    """The distances between rows, in the order of a matrix's upper triangle."""
    rows, depth = x.shape
    (pairs,) = result().shape
    x = x.widened()

    def pairs_before(row: Operand) -> Scalar:
        i = ops.scalar(row, DType.I32)
        return (i * (2 * rows - 1) - i * i) >> 1

    def first_row(at: Position) -> Scalar:
        return ops.reduce("add", (rows,), lambda i: ops.cast(pairs_before(i[0] + 1) <= at[0], DType.I32))

    firsts = settle(Value((pairs,), DType.I32, first_row))

    def difference(at: Position) -> Scalar:
        pair, k = at
        first = firsts[pair,]
        second = first + 1 + pair - pairs_before(first)
        return x[ops.to_index(first, rows), k] - x[ops.to_index(second, rows), k]

    return _shaped(norm(Value((pairs, depth), x.dtype, difference), order, [1]))


@lowers(aten.logsumexp.default)
def logsumexp(x: Value, dims: Dims, _keepdim: bool) -> Value:
    x, chosen = x.to(result().dtype).widened(), chosen_dims(x, dims)
    shift = settle(mapped(lambda m: ops.where(fn.absolute(m) < math.inf, m, 0), reduced("max", x, chosen)))
    total = reduced("add", mapped(lambda v, m: fn.exp(v - m), x, shift), chosen)
    return _shaped(mapped(lambda v, m: fn.log(v) + m, total, shift))


@lowers(aten._log_softmax.default)
def log_softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    x, dims = x.widened(), chosen_dims(x, dim)
    shifted = mapped(lambda v, m: v - m, x, settle(reduced("max", x, dims)))
    total = reduced("add", mapped(fn.exp, shifted), dims)
    return mapped(lambda v, rest: v - rest, shifted, settle(mapped(fn.log, total)))
