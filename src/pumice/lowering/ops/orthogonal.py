"""QR factorisation of small matrices by Householder reflections, with LAPACK's signs."""

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import mapped, reduced
from pumice.lowering.core.builder import result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate
from pumice.lowering.ops.linalg import columns_to_eliminate, identity, matrices
from pumice.lowering.ops.products import transposed
from pumice.lowering.ops.views import joined, narrowed, triu


def _reflection(c: Value, column: Value, tau: Value, k: int) -> Value:
    """(1 - tau v v.T) @ c, where v is 1 at row `k`, zero above, and `column` below."""

    def element(at: Position) -> Scalar:
        *batch, i, j = at

        def v(row: Index) -> Scalar:
            return ops.where(ops.eq(row, k), 1, column[*batch, row, 0])

        along = ops.reduce("add", (c.shape[-2] - k,), lambda r: v(k + r[0]) * c[*batch, k + r[0], j])
        return ops.where(ops.less(i, k), c[at], c[at] - tau[*batch, 0] * v(i) * along)

    return Value(c.shape, c.dtype, element)


def _step(a: Value, k: int) -> tuple[Value, Value]:
    """Turns column `k` into an entry of R and a reflector, which it applies to the later columns."""
    down = a.rank - 2
    column = narrowed(a, down + 1, k, 1)
    head, tail = narrowed(column, down, k, 1), narrowed(column, down, k + 1, a.shape[down] - k - 1)
    # Scaled, so that the squares of large or tiny entries stay in range.
    scale = settle(reduced("max", mapped(fn.absolute, column), [down]))
    rest = reduced("add", mapped(lambda v, s: ops.where(ops.eq(v, 0), 0, (v / s) * (v / s)), tail, scale), [down])

    def diagonal(alpha: Scalar, squares: Scalar, s: Scalar) -> Scalar:
        length = s * fn.sqrt((alpha / s) * (alpha / s) + squares)
        return ops.where(ops.eq(squares, 0), alpha, ops.where(alpha < 0, length, -length))

    beta = settle(mapped(diagonal, head, rest, scale), pinned=True)
    tau = mapped(lambda x, b: ops.where(ops.eq(x, b), 0, (b - x) / b), head, beta).reshape((*a.shape[:-2], 1))
    reflector = mapped(lambda v, x, b: ops.where(ops.eq(x, b), v, v / (x - b)), column, head, beta)
    reflected = _reflection(a, reflector, tau, k)

    def entry(at: Position, i: Index, j: Index) -> Scalar:
        own = ops.where(ops.eq(i, k), beta[*at, 0, 0], reflector[*at, i, 0])
        new = ops.where(ops.eq(j, k), own, reflected[*at, i, j])
        return ops.where(ops.less(i, k) | ops.less(j, k), a[*at, i, j], new)

    return matrices(a.shape, a.dtype, entry), settle(tau)


@lowers(aten.geqrf.default)
def geqrf(a: Value) -> tuple[Value, Value]:
    taus = []
    for k in range(columns_to_eliminate(a)):
        a, tau = _step(a, k)
        taus.append(tau)
    return a, settle(joined(taus, a.rank - 2)) if taus else generate((*a.shape[:-2], 0), a.dtype, lambda _: 0)


def _reflected(c: Value, reflectors: Value, taus: Value, *, transpose: bool = False) -> Value:
    """Q @ c, or Q.T @ c."""
    count = columns_to_eliminate(narrowed(reflectors, reflectors.rank - 1, 0, taus.shape[-1]))
    for k in range(count) if transpose else reversed(range(count)):
        column, tau = narrowed(reflectors, reflectors.rank - 1, k, 1), narrowed(taus, taus.rank - 1, k, 1)
        c = settle(_reflection(c, column, tau, k), pinned=True)
    return c


@lowers(aten.linalg_householder_product.default)
def householder_product(reflectors: Value, taus: Value) -> Value:
    return _reflected(identity(result().shape, reflectors.dtype), reflectors, taus)


@lowers(aten.ormqr.default)
def ormqr(reflectors: Value, taus: Value, c: Value, left: bool, transpose: bool) -> Value:
    if left:
        return _reflected(c, reflectors, taus, transpose=transpose)
    return transposed(_reflected(transposed(c), reflectors, taus, transpose=not transpose))


@lowers(aten.linalg_qr.default)
def qr(a: Value, mode: str) -> tuple[Value, Value]:
    packed, taus = geqrf(a)
    q = generate(result().shape, a.dtype, lambda _: 0) if mode == "r" else householder_product(packed, taus)
    return q, triu(packed, 0).reindex(result(1).shape, lambda at: at)
