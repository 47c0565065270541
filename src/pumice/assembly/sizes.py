"""Index expressions as the plan's sizes."""

import functools

from pumice.ir.index import Binary, Div, Index, Max, Min, Mod, Symbol, terms
from pumice.ir.index_ranges import CACHE_SIZE
from pumice.plan.sizes import Size, SizeOp, SizeOperator

_OPERATORS: dict[type, SizeOperator] = {Div: "floordiv", Mod: "mod", Min: "min", Max: "max"}


@functools.lru_cache(CACHE_SIZE)
def plan_size(index: Index) -> Size:
    if isinstance(index, int):
        return int(index)
    if isinstance(index, Symbol):
        return index.name
    if isinstance(index, Binary):
        return _combined(_OPERATORS[type(index)], [plan_size(index.left), plan_size(index.right)])
    assert index.is_size, f"{index} is not a size"
    factors = ([*map(plan_size, atoms), *([c] if c != 1 or not atoms else [])] for atoms, c in terms(index))
    return _combined("add", [_combined("mul", term) for term in factors])


def _combined(op: SizeOperator, operands: list[Size]) -> Size:
    if op in ("min", "max"):
        operands = [x for a in operands for x in (a.operands if isinstance(a, SizeOp) and a.op == op else (a,))]
    return operands[0] if len(operands) == 1 else SizeOp(op, tuple(operands))
