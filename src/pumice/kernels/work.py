"""How long a kernel keeps a device busy, as the flops of a product that would take as long.

Runtimes cut submissions by it. It need only be right to a factor of a few, and had better be too high than too low.
"""

import functools
from collections import Counter

from pumice.ir.graph import Loops, Node
from pumice.ir.index import Index, Var, product, total
from pumice.ir.index_ranges import hint
from pumice.ir.recurrence import Recurrence
from pumice.ir.scalar import Apply, Fold, Load, Reduce, Scalar, walk
from pumice.kernels.launch import Launch
from pumice.kernels.loops.schedules import nest_of
from pumice.plan.dtypes import DType

_OPERATION, _ACCESS, _GATHER = 4, 16, 64
_DOUBLE = 16  # Most GPUs have few float64 units.
_STEP = 100_000  # A recurrence's barriers, and its waits for memory, which nothing overlaps.
_MATRIX_UNITS = 4  # How much faster they are than plain arithmetic.


def work_of(node: Node, launch: Launch) -> Index:
    if isinstance(node, Recurrence):
        sequence, time, unit = (axis.extent for axis in node.axes)
        if node.wide:
            weights = node.gate.extent * unit * node.k.extent
            return (time + 1) * (_STEP + 4 * weights * (sequence + 2 * node.directions[0]))
        return sequence * time * work_of_step(hint(unit), hint(node.gate.extent))
    scalars = list(walk(*node.expressions))
    loops: dict[object, Reduce | Fold] = {name: x for x in scalars if isinstance(x, Reduce | Fold) for name in x.bound}
    axes = frozenset(node.axes)
    # The axes over which an inner loop is repeated even if it does not depend on them.
    outer = frozenset(nest_of(node).rows if isinstance(node, Loops) else ())

    @functools.cache
    def around(names: frozenset[object]) -> frozenset[Var]:
        """The variables of the loops inside which these names have values."""
        more = names.union(*({x.var, *x.free} for name in names if (x := loops.get(name)) is not None))
        return around(more) if more != names else frozenset(name for name in names if isinstance(name, Var))

    costs = Counter({axes: _ACCESS * len(node.stores)})
    for scalar in scalars:
        variables = around(scalar.free)
        costs[variables | outer if variables - axes else axes] += _cost(scalar)
    work = total(cost * product(x.rounds for x in variables) for variables, cost in costs.items())
    if isinstance(node, Loops):
        return work
    on_matrix_units = launch.name.startswith("matmul") and launch.subgroup_size
    return work + (launch.flops // _MATRIX_UNITS if on_matrix_units else launch.flops)


def work_of_step(units: int, gates: int) -> int:
    """Of a recurrence, for one sequence."""
    return _STEP + _ACCESS * gates * units * units


def _cost(scalar: Scalar) -> int:
    if isinstance(scalar, Load):
        return _GATHER if scalar.children else _ACCESS
    return _OPERATION * (_DOUBLE if scalar.dtype is DType.F64 else 1) if isinstance(scalar, Apply) else 0
