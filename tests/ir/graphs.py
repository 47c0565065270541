"""Small graphs, written by hand."""

from pumice.ir import ops
from pumice.ir.graph import RESULT, Check, Loops, MatMul, Role, Store, Tensor
from pumice.ir.index import Var, variables
from pumice.plan.dtypes import DType


def tensor(name, role=Role.TEMPORARY, shape=(8,), dtype=DType.F32, **fields):
    return Tensor(name, shape, dtype, role, **fields)


X, OUT, STATE = tensor("x", Role.INPUT), tensor("out", Role.OUTPUT), tensor("state", Role.STATE)
A, B, C, NEW_STATE = tensor("a"), tensor("b"), tensor("c"), tensor("new", Role.STATE, part_of=STATE)


def loop(result, value, extent=8, at=lambda i: i, guard=lambda i: ops.TRUE, base=None, **fields):
    i = Var(extent)
    return Loops(axes=(i,), stores=(Store(result, (at(i),), value(i), guard(i), base),), **fields)


def copy(result, source, **options):
    return loop(result, lambda i: source[i,], **options)


def index_check():
    i = Var(8)
    return Check(axes=(i,), failed=X[i,] < 0.0, value=X[i,], message="")


def product(value=RESULT, guard=lambda m, n: ops.TRUE, left=lambda m, n, k: X[2 * m + k,], **fields):
    """(4 x 2) times (2 x 2), into OUT."""
    batch, m, n, k = variables((1, 4, 2, 2))
    store = Store(OUT, (2 * m + n,), value, guard(m, n))
    return MatMul(axes=(batch, m, n), k=k, a=left(m, n, k), b=X[2 * n + k,], stores=(store,), **fields)
