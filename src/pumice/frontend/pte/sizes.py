"""Recovers a method's dynamic sizes.

The file marks a tensor as bounded, but says neither which of its sizes vary nor how they depend on each other. So
every size of a bounded input starts as a symbol of its own, and tracing at the upper limits finds what the operators
demand: a size that meets a weight is fixed, sizes that meet each other become one, and the rest is asserted.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pumice.frontend import private
from pumice.frontend.pte.model import TensorValue

Axis = tuple[int, int]
"""An input's number, and one of its axes."""


class DegenerateError(Exception):
    """A size is 0 or 1 for the traced inputs only, as padding is at full length. The tracer would fix it there."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes


def check_general(results: Sequence[Any], inputs: Sequence[Any]) -> None:
    for size in (size for x in results for size in (x.shape if isinstance(x, Tensor) else (x,))):
        if isinstance(size, SymInt) and size.node.hint in (0, 1):
            expression = size.node.expr
            if size.node.shape_env.bound_sympy(expression).upper > 1 and _shrinks(expression):
                raise DegenerateError([axis for axis, n in _sizes(inputs) if n.node.expr.has(*expression.free_symbols)])


def shorter_examples(limits: Mapping[Axis, int], axes: Sequence[Axis]) -> Iterator[dict[Axis, int]]:
    """Other sizes to trace at. The axes may have to be multiples of something, or to equal others of the same limit."""
    alike = [axis for axis, limit in limits.items() if limit in {limits[given] for given in axes}]
    for chosen in dict.fromkeys((tuple(axes), tuple(alike))):
        yield {axis: max(2, limits[axis] - 2) for axis in chosen}
        yield {axis: max(2, limits[axis] // 2) for axis in chosen}


def _sizes(inputs: Sequence[Any]) -> Iterator[tuple[Axis, SymInt]]:
    for number, x in enumerate(inputs):
        shape: Sequence[Any] = x.shape if isinstance(x, Tensor) else ()
        yield from (((number, axis), size) for axis, size in enumerate(shape) if isinstance(size, SymInt))


def free_sizes(bounded: TensorValue) -> dict[int, Any]:
    return {axis: Dim.AUTO(min=1, max=limit) for axis, limit in enumerate(bounded.sizes) if limit > 1}


def assert_relations(inputs: Sequence[Any]) -> None:
    """While tracing, assert the demands on sizes that bounds cannot express, such as being a multiple of 4."""
    symbols: dict[sympy.Symbol, SymInt] = {}
    names: dict[sympy.Symbol, sympy.Symbol] = {}
    for (number, axis), size in _sizes(inputs):
        if size.node.expr.is_Symbol and size.node.expr not in symbols:
            symbols[size.node.expr] = size
            names[size.node.expr] = sympy.Symbol(f"input{number}.shape[{axis}]")
    if not symbols:
        return
    shape_env = next(iter(symbols.values())).node.shape_env
    for relation in _relations(shape_env):
        for symbol in _fixed_by(relation):
            int(symbols[symbol])  # Taking its value is how the tracer learns that a size is fixed.
    for relation in _relations(shape_env):
        is_bound = len(relation.free_symbols) == 1 and not isinstance(relation, sympy.Eq)
        if not is_bound and not _avoids_one(relation) and shape_env.bound_sympy(relation).lower != sympy.true:
            holds = private.sympy_interp(private.PythonReferenceAnalysis, symbols, relation)
            stated = f"{relation.lhs.xreplace(names)} {relation.rel_op} {relation.rhs.xreplace(names)}"
            torch.ops.aten._assert_scalar.default(holds, f"the sizes of the inputs must satisfy {stated}")


def restore_bounds(program: ExportedProgram, limits: Mapping[Axis, int]) -> None:
    """Take back the bounds that come only from the tracer's assumption that no size, derived or not, is 0 or 1."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    inputs = [
        node.meta.get("val") for node, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT
    ]
    sizes = dict(_sizes(inputs))
    if not sizes:
        return
    shape_env = next(iter(sizes.values())).node.shape_env
    relations = [_allowing_one(relation) for relation in _relations(shape_env)]
    # What matters of the guards is in the bounds and assertions. The rest would refuse sizes that the file allows.
    shape_env.guards.clear()
    getattr(program, "_guards_code", []).clear()
    ranges = program.range_constraints
    lows = {}
    for symbol in [size for size in ranges if size.is_Symbol]:
        demands = [r for r in relations if r.free_symbols == {symbol} and not isinstance(r, sympy.Eq)]
        lows[symbol] = _least(symbol, demands, int(ranges[symbol].lower))
    for size, bounds in list(ranges.items()):
        if size.free_symbols <= lows.keys():
            high = min((limits[axis] for axis, n in sizes.items() if n.node.expr == size), default=bounds.upper)
            ranges[size] = private.ValueRanges(max(1, min(bounds.lower, size.xreplace(lows))), high)


def _relations(shape_env: ShapeEnv) -> list[Any]:
    """What tracing took to be true. That two sizes differ is left out: it only ever decides strides."""
    guards = [part for guard in shape_env.guards for part in sympy.And.make_args(shape_env.replace(guard.expr))]
    return [g for g in dict.fromkeys(guards) if isinstance(g, sympy.Eq | sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt)]


def _fixed_by(relation: Any) -> set[sympy.Symbol]:
    """The sizes that must stay at their limits to keep a count constant, as an image's for 14 x 14 patches."""
    if not isinstance(relation, sympy.Eq) or relation.lhs == 0 or relation.rhs == 0:
        return set()
    sides = sorted((relation.lhs / relation.rhs).as_numer_denom(), key=lambda side: bool(side.is_number))
    count, constant = sides
    return set(count.free_symbols) if constant.is_number and constant > 1 and not _shrinks(count) else set()


def _shrinks(count: sympy.Expr) -> bool:
    """Whether it might fall as a size rises."""
    return count.has(private.Mod, private.PythonMod) or any(
        term.as_coeff_Mul()[0].is_negative for term in count.atoms(sympy.Mul)
    )


def _avoids_one(relation: Any) -> bool:
    """Whether this says that a size is over 1, or orders strides, which is the same for products of sizes."""
    if isinstance(relation, sympy.Eq):
        return False
    return bool(relation.lts == 2) or isinstance(relation, sympy.Lt | sympy.Gt)


def _allowing_one(relation: Any) -> Any:
    if isinstance(relation, sympy.Eq) or relation.lts != (1 if isinstance(relation, sympy.Lt | sympy.Gt) else 2):
        return relation
    return sympy.Ge(relation.gts, 1, evaluate=False)


def _least(symbol: sympy.Symbol, demands: Sequence[Any], known: int) -> int:
    """The least size that meets the demands, all of which hold from ``known`` up."""

    def holds(size: int) -> bool:
        return all(demand.xreplace({symbol: sympy.Integer(size)}).doit() == sympy.true for demand in demands)

    return 1 + bisect_left(range(1, known), True, key=holds)
