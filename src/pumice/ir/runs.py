"""Whether neighbouring positions of a flat tensor's load are neighbours in memory, so that one wide load serves."""

from pumice.ir.algebra import known_multiple
from pumice.ir.index import Var
from pumice.ir.packed import is_packed
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar, loads

ROW_RUN = 8
"""Halves in a wide load."""


def runs_along(load: Load, var: Var, length: int) -> bool:
    run = Var(var.extent)
    first, last = (Rewriter({var: length * run + i}).index(load.index[0]) for i in (0, length - 1))
    return last - first == length - 1 and known_multiple(first, 4)


def runs_along_rows(operand: Scalar, row: Var, k: Var) -> bool:
    """Whether a product's operand is the transpose of a plain matrix, as both are in a weight's gradient."""
    read = [x for x in loads(operand) if row in x.free and k in x.free]
    whole = bool(read) and known_multiple(row.extent, ROW_RUN) and not is_packed(operand)
    return whole and all(runs_along(x, row, ROW_RUN) for x in read)
