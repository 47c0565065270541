"""Factorisations and solvers for batches of small matrices, with LAPACK's conventions.

Each column of an elimination is a pass over the whole batch, so the order of a matrix must be small and constant.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import best_position, first_where, mapped, reduced
from pumice.lowering.core.builder import check, result, settle
from pumice.lowering.core.registry import aten, decomposes, lowers
from pumice.lowering.core.value import Declined, Position, Value, broadcast_shapes, generate
from pumice.lowering.ops.products import transposed
from pumice.lowering.ops.views import joined, narrowed, tril, triu
from pumice.plan.dtypes import DType

_LARGEST_ORDER = 32

Entry = Callable[[Position, Index, Index], Scalar]


def columns_to_eliminate(a: Value) -> int:
    rows, columns = a.shape[-2:]
    if not isinstance(rows, int) or not isinstance(columns, int) or min(rows, columns) > _LARGEST_ORDER:
        raise Declined(f"has matrices whose size is dynamic, or over {_LARGEST_ORDER}")
    return min(rows, columns)


def matrices(shape: Sequence[Index], dtype: DType, entry: Entry) -> Value:
    """One step of an algorithm. It is stored, since the next reads each entry many times."""
    return settle(generate(shape, dtype, lambda at: entry(at[:-2], at[-2], at[-1])), pinned=True)


def identity(shape: Sequence[Index], dtype: DType) -> Value:
    return generate(shape, dtype, lambda at: ops.eq(at[-2], at[-1]))


def _diagonal(a: Value) -> Value:
    return a.reindex((*a.shape[:-2], columns_to_eliminate(a)), lambda at: (*at, at[-1]))


def _first_fault(faulty: Value) -> Value:
    """LAPACK's `info`: the number of the first faulty column, counted from 1, or else 0."""
    last = [faulty.rank - 1]
    info = mapped(lambda some, i: ops.where(some, i + 1, 0), reduced("max", faulty, last), first_where(faulty, last))
    return info.reshape(faulty.shape[:-1])


@lowers(aten._linalg_check_errors.default)
def check_errors(info: Value, name: str) -> tuple[()]:
    fault = "is not positive-definite" if "cholesky" in name else "is singular"
    check(info, lambda column: column > 0, f"a matrix given to {name} {fault}, at column {{value}}")
    return ()


def _raising(operator: Any, variant: Any) -> None:
    """PyTorch says these as their `_ex` variant and a separate check, which version 2.11 then drops as dead code."""

    @decomposes(operator)
    def checked(*args: Any, **kwargs: Any) -> Any:
        *results, _info = variant(*args, **kwargs, check_errors=True)
        return results[0] if len(results) == 1 else tuple(results)


_raising(aten.linalg_inv.default, aten.linalg_inv_ex.default)
_raising(aten.linalg_solve.default, aten.linalg_solve_ex.default)
_raising(aten.linalg_cholesky.default, aten.linalg_cholesky_ex.default)
_raising(aten.linalg_lu_factor.default, aten.linalg_lu_factor_ex.default)
_raising(aten.linalg_ldl_factor.default, aten.linalg_ldl_factor_ex.default)


def _substituted(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solves a @ x = b, reading one triangle of `a`."""
    order = columns_to_eliminate(a)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, x = a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])

    def step(x: Value, k: int) -> Value:
        def entry(at: Position, i: Index, j: Index) -> Scalar:
            solved = x[*at, k, j] if unit else x[*at, k, j] / a[*at, k, k]
            pending = ops.less(i, k) if upper else ops.less(k, i)
            return ops.where(
                pending, x[*at, i, j] - a[*at, i, k] * solved, ops.where(ops.eq(i, k), solved, x[*at, i, j])
            )

        return matrices(x.shape, x.dtype, entry)

    for k in reversed(range(order)) if upper else range(order):
        x = step(x, k)
    return x


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    if left:
        return _substituted(a, b, upper=upper, unit=unitriangular)
    return transposed(_substituted(transposed(a), transposed(b), upper=not upper, unit=unitriangular))


@lowers(aten.triangular_solve.default)
def triangular_solve(b: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> tuple[Value, Value]:
    x = _substituted(transposed(a) if transpose else a, b, upper=upper != transpose, unit=unit)
    return x, a.expand(result(1).shape)


def _cholesky_step(a: Value, k: int) -> Value:
    def entry(at: Position, i: Index, j: Index) -> Scalar:
        root = fn.sqrt(a[*at, k, k])
        left, right = a[*at, i, k] / root, a[*at, j, k] / root
        updated = ops.where(ops.eq(j, k), ops.where(ops.eq(i, k), root, left), a[*at, i, j] - left * right)
        return ops.where(ops.less(j, k), a[*at, i, j], updated)

    return matrices(a.shape, a.dtype, entry)


@lowers(aten.linalg_cholesky_ex.default)
def cholesky_with_info(a: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    a = transposed(a) if upper else a
    for k in range(columns_to_eliminate(a)):
        a = _cholesky_step(a, k)
    info = _checked(_first_fault(mapped(lambda v: ~(v > 0), _diagonal(a))), "cholesky", check_errors)
    return transposed(tril(a, 0)) if upper else tril(a, 0), info


def _checked(info: Value, name: str, wanted: bool) -> Value:
    if wanted:
        check_errors(info, name)
    return info


@lowers(aten.cholesky.default)
def cholesky(a: Value, upper: bool) -> Value:
    return cholesky_with_info(a, upper=upper, check_errors=True)[0]


@lowers(aten.cholesky_solve.default)
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = transposed(factor) if upper else factor
    return _substituted(transposed(lower), _substituted(lower, b, upper=False), upper=True)


@lowers(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    check_errors(_singular_at(factor), "the inverse of a factor")
    return cholesky_solve(identity(factor.shape, factor.dtype), factor, upper)


def _exchanged(i: Scalar, a: Index, b: Scalar) -> Scalar:
    return ops.where(ops.eq(i, a), b, ops.where(ops.eq(i, b), a, i))


def _lu_step(a: Value, k: int) -> tuple[Value, Value]:
    """Swaps the row with the largest entry in column `k` up, and eliminates with it. Gives that row's number too."""
    rows, down = a.shape[-2], a.rank - 2
    sizes = mapped(fn.absolute, narrowed(narrowed(a, down + 1, k, 1), down, k, rows - k))
    pivot = settle(mapped(lambda i: i + k, best_position(sizes, [down], largest=True)), pinned=True)

    def entry(at: Position, i: Index, j: Index) -> Scalar:
        chosen = pivot[*at, 0, 0]
        top, own = ops.to_index(chosen, rows), ops.to_index(_exchanged(ops.scalar(i, DType.I32), k, chosen), rows)
        factor = ops.where(ops.eq(a[*at, top, k], 0), a[*at, own, k], a[*at, own, k] / a[*at, top, k])
        eliminated = ops.where(ops.eq(j, k), factor, a[*at, own, j] - factor * a[*at, top, j])
        return ops.where(ops.less(k, i) & ~ops.less(j, k), eliminated, a[*at, own, j])

    return matrices(a.shape, a.dtype, entry), pivot.reshape((*a.shape[:-2], 1))


def _factored(a: Value) -> tuple[Value, Value]:
    """L and U in one matrix, and the row, counted from 1, that each was swapped with."""
    pivots = []
    for k in range(columns_to_eliminate(a)):
        a, pivot = _lu_step(a, k)
        pivots.append(pivot)
    swaps = joined(pivots, a.rank - 2) if pivots else generate((*a.shape[:-2], 0), DType.I32, lambda _: 0)
    return a, settle(mapped(lambda i: i + 1, swaps), pinned=True)


def _singular_at(lu: Value) -> Value:
    return _first_fault(mapped(lambda v: ops.eq(v, 0), _diagonal(lu)))


def _row_order(pivots: Value, rows: Index, *, inverse: bool = False) -> Value:
    """For each row, the one that the swaps bring there, as a column. The inverse says where each is taken."""
    swaps = pivots.shape[-1]

    def entry(at: Position, i: Index, _j: Index) -> Scalar:
        def undo(step: Index, row: tuple[Scalar, ...]) -> list[Scalar]:
            k = step if inverse else swaps - 1 - step
            return [_exchanged(row[0], k, pivots[*at, k] - 1)]

        return ops.fold(swaps, [ops.scalar(i, DType.I32)], undo)[0] if swaps != 0 else ops.scalar(i, DType.I32)

    return matrices((*pivots.shape[:-1], rows, 1), DType.I32, entry)


def _reordered(b: Value, order: Value) -> Value:
    shape = broadcast_shapes(b.shape, order.shape)
    b, order = b.expand(shape), order.expand(shape)
    return b.reindex(shape, lambda at: (*at[:-2], ops.to_index(order[at], shape[-2]), at[-1]))


def _check_pivots(pivots: Value, rows: Index) -> None:
    check(pivots, lambda i: (i < 1) | (i > rows), "pivot {value} is not between 1 and {bound}", rows)


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise Declined("does without pivoting")


@lowers(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Value, *, pivot: bool, check_errors: bool) -> tuple[Value, Value, Value]:
    _require_pivoting(pivot)
    lu, pivots = _factored(a)
    return lu, pivots, _checked(_singular_at(lu), "lu_factor", check_errors)


@lowers(aten.lu_unpack.default)
def lu_unpack(lu: Value, pivots: Value, unpack_data: bool = True, unpack_pivots: bool = True) -> list[Value]:
    permutation, lower, upper = (generate(result(n).shape, lu.dtype, lambda _: 0) for n in range(3))
    if unpack_pivots:
        _check_pivots(pivots, lu.shape[-2])
        order = _row_order(pivots, lu.shape[-2])
        permutation = generate(permutation.shape, lu.dtype, lambda at: ops.eq(order[*at[:-2], at[-1], 0], at[-2]))
    if unpack_data:
        below, above = tril(lu, -1), triu(lu, 0)
        lower = Value(lower.shape, lu.dtype, lambda at: ops.where(ops.eq(at[-2], at[-1]), 1, below[at]))
        upper = above.reindex(upper.shape, lambda at: at)
    return [permutation, lower, upper]


@lowers(aten.linalg_lu.default)
def plu(a: Value, *, pivot: bool) -> list[Value]:
    _require_pivoting(pivot)
    return lu_unpack(*_factored(a))


def _lu_solved(lu: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool = False) -> Value:
    if not left:
        return transposed(_lu_solved(lu, pivots, transposed(b), left=True, adjoint=not adjoint))
    order = _row_order(pivots, lu.shape[-1], inverse=adjoint)
    if adjoint:
        halfway = _substituted(transposed(lu), b, upper=False)
        return _reordered(_substituted(transposed(lu), halfway, upper=True, unit=True), order)
    return _substituted(lu, _substituted(lu, _reordered(b, order), upper=False, unit=True), upper=True)


@lowers(aten.linalg_lu_solve.default)
def lu_solve(lu: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    _check_pivots(pivots, lu.shape[-1])
    return _lu_solved(lu, pivots, b, left=left, adjoint=adjoint)


@lowers(aten._linalg_solve_ex.default)
def solve(a: Value, b: Value, *, left: bool, check_errors: bool) -> tuple[Value, None, None, Value]:
    lu, pivots = _factored(a)
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    x = _lu_solved(lu, pivots, b.reshape((*b.shape, 1)) if is_vector else b, left=left)
    return x.reshape(result().shape), None, None, _checked(_singular_at(lu), "solve", check_errors)


@lowers(aten.linalg_inv_ex.default)
def inverse(a: Value, *, check_errors: bool) -> tuple[Value, Value]:
    x, _, _, info = solve(a, identity(a.shape, a.dtype), left=True, check_errors=check_errors)
    return x, info


def _signed_diagonal(a: Value) -> Value:
    """Factors of the determinant."""
    lu, pivots = _factored(a)
    factors = _diagonal(lu)
    return Value(
        factors.shape, a.dtype, lambda at: ops.where(ops.eq(pivots[at], at[-1] + 1), factors[at], -factors[at])
    )


@lowers(aten._linalg_det.default)
def det(a: Value) -> tuple[Value, None, None]:
    return reduced("mul", _signed_diagonal(a), [a.rank - 2]).reshape(result().shape), None, None


@lowers(aten._linalg_slogdet.default)
def slogdet(a: Value) -> tuple[Value, Value, None, None]:
    factors, last = _signed_diagonal(a), [a.rank - 2]
    sign = reduced("mul", mapped(lambda v: ops.cast(v > 0, a.dtype) - ops.cast(v < 0, a.dtype), factors), last)
    size = reduced("add", mapped(lambda v: fn.log(fn.absolute(v)), factors), last)
    return sign.reshape(result().shape), size.reshape(result().shape), None, None
