"""Products that take as long as their weights take to read, and so run as a kernel that is made for that."""

from pumice.ir.algebra import ceil_div
from pumice.ir.forms import by_form
from pumice.ir.graph import MatMul, Role
from pumice.ir.index import Var
from pumice.ir.index_ranges import step, typical
from pumice.ir.packed import is_packed, on_one_line
from pumice.ir.rewrite import at_neighbours
from pumice.ir.scalar import Apply, Fold, Load, Reduce, Scalar, walk
from pumice.plan.dtypes import DType

UNIT = 16
"""Neighbours along the depth that share a scale in every format."""

_MANY_WEIGHTS = 1 << 20  # With fewer floats, a plain reduction is done before the rows have been prepared.


def streams_weights(node: MatMul) -> bool:
    """Whether its right operand is a large or a packed constant, which lies along the depth."""
    if node.precision is DType.I8 or not isinstance(node.k.extent, int) or _has_loops(node.a, node.b):
        return False
    if has_lines(node):
        return True
    weight = node.b.arguments[0] if isinstance(node.b, Apply) and node.b.op == "cast" else node.b
    if not isinstance(weight, Load) or weight.tensor.role is not Role.CONSTANT or node.k.extent % UNIT:
        return False
    return step(weight.index[-1], node.k) == 1 and typical(node.axes[2].extent) * node.k.extent >= _MANY_WEIGHTS


def few_rows(node: MatMul) -> int:
    """Up to how many rows that kernel is faster than tiles, which unpack their weights on the way to shared memory."""
    return (8 if has_lines(node) else 4) if streams_weights(node) else 0


@by_form
def has_lines(node: MatMul) -> bool:
    """Whether its right operand is packed, with one scale for each unit of the depth."""
    unit = Var(ceil_div(node.k.extent, UNIT))
    return is_packed(node.b) and bool(on_one_line(at_neighbours(node.b, node.k, unit * UNIT, UNIT)))


def statistic_of(node: MatMul) -> Reduce | None:
    """The sum along a row that its results are scaled by, if a norm has been folded into it."""
    sums = (x for x in walk(*(store.value for store in node.stores)) if isinstance(x, Reduce))
    own = (x for x in sums if (x.kind, x.dtype, x.var.extent) == ("add", DType.F32, node.k.extent))
    return next((x for x in own if x.free.issubset(node.axes[:2]) and not _has_loops(x.body)), None)


def takes_its_norm(node: MatMul) -> bool:
    """Whether that sum is the only loop in it."""
    statistic = statistic_of(node)
    return all(x is statistic for x in node.steps if isinstance(x, Reduce | Fold))


def _has_loops(*values: Scalar) -> bool:
    return any(isinstance(x, Reduce | Fold) for x in walk(*values))
