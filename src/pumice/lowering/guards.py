"""What a captured graph assumes of its sizes, as conditions that each call checks."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import sympy
import torch

from pumice.frontend import private
from pumice.frontend.aten.shapes import UNBOUNDED, Box, Exclusion, symbols_of
from pumice.frontend.capture import Captured
from pumice.ir.graph import Condition
from pumice.ir.index import Index, is_size, product
from pumice.ir.index_ranges import clamp, known_le, maximum
from pumice.lowering.core.sizes import QUOTIENTS, REMAINDERS, Sizes

_LARGEST_DENOMINATOR = 1 << 16


def assumptions(method: Captured, sizes: Sizes) -> Iterator[Condition]:
    for guard in method.guards:
        message = f"the model was exported for sizes with {guard.relation}"
        if (holds := sizes.relation(guard.relation)) is None:
            holds, message = _beyond_integers(guard.relation, method, sizes, message)
        holds *= _is_defined(guard.relation, sizes)
        if guard.within:
            holds = maximum(holds, 1 - _inside(guard.within, sizes))
        yield from _condition(holds, message)
    for exclusion in method.exclusions:
        with contextlib.suppress(KeyError):  # A size that depends on data, which nothing turned out to need.
            yield from _condition(1 - _inside(exclusion.box, sizes), _explained(exclusion))


def known_factors(method: Captured) -> dict[Any, int]:
    """What the guards say that each symbol is a multiple of."""
    factors: dict[Any, int] = {}
    for relation in (guard.relation for guard in method.guards if not guard.within):
        if isinstance(relation, sympy.Eq) and relation.rhs == 0 and type(relation.lhs).__name__.endswith("Mod"):
            symbol, factor = relation.lhs.args
            if symbol.is_Symbol and factor.is_Integer and factor > 1:
                factors[symbol] = math.lcm(factors.get(symbol, 1), int(factor))
    return factors


def input_strides(method: Captured) -> dict[int, tuple[Index, ...]]:
    """The strides that some arguments must have, by their number."""
    sizes, found = Sizes(method.ranges, {}, known_factors(method)), {}
    examples = [node.meta["val"] for node in method.inputs] if method.strided else []
    for example in (x for x in examples if isinstance(x, torch.Tensor)):
        sizes.shape(example)
    for number in (number for number, node in enumerate(method.inputs) if node in method.strided):
        sizes.fix_layout(examples[number])
        found[number] = tuple(map(sizes.index, examples[number].stride()))
    return found


def _is_defined(relation: Any, sizes: Sizes) -> Index:
    """0 where it would divide by zero. Indices are simplified as if they never did."""
    quotients = (x for x in sympy.preorder_traversal(relation) if type(x).__name__ in QUOTIENTS + REMAINDERS)
    divisors = (sizes.relation(x.args[1]) for x in quotients)
    return product(clamp(maximum(x, -x), 0, 1) for x in dict.fromkeys(divisors) if x is not None)


def _condition(holds: Index, message: str) -> Iterator[Condition]:
    if is_size(holds) and not known_le(1, holds):
        yield Condition(holds - 1, message)


def _explained(exclusion: Exclusion) -> str:
    return f"the program cannot take {_described(exclusion.box)}, where {exclusion.reason}"


def _described(box: Box) -> str:
    def part(symbol: Any, low: int, high: int) -> str:
        if low == high:
            return f"{symbol} = {low}"
        return f"{symbol} from {low}" + (f" to {high}" if high < UNBOUNDED else " up")

    return " with ".join(part(symbol, *bounds) for symbol, bounds in box.items())


def _inside(box: Box, sizes: Sizes) -> Index:
    """1 or 0. SymPy would settle some of these comparisons itself, as it takes every size to be positive."""
    sides = []
    for symbol, (low, high) in box.items():
        (size,) = sizes.symbols(symbol)
        sides += [size - low] * (low > -UNBOUNDED) + [high - size] * (high < UNBOUNDED)
    return product(clamp(side + 1, 0, 1) for side in sides)


def _beyond_integers(relation: Any, method: Captured, sizes: Sizes, message: str) -> tuple[Index, str]:
    """A plan has only integer arithmetic. So it checks something that implies the relation, and nearly is it."""
    box = _proved_around_example(relation, method)
    inside = _inside(box, sizes)
    exact = _in_integers(relation) if len(box) > 1 else None
    if exact is not None and (holds := sizes.relation(exact)) is not None:
        return maximum(holds, inside), message
    return inside, f"{message}, which is checked as {_described(box)}"


def _proved_around_example(relation: Any, method: Captured) -> Box:
    """The widest range of each symbol in turn over which interval arithmetic shows the relation to hold."""
    box = {symbol: (method.example[symbol],) * 2 for symbol in symbols_of(relation)}

    def fails(symbol: Any, step: int, distance: int) -> bool:
        ends = sorted((method.example[symbol], method.example[symbol] + step * distance))
        ranges = {s: private.ValueRanges(*(ends if s == symbol else bounds)) for s, bounds in box.items()}
        try:
            return bool(private.bound_sympy(relation, ranges).lower != sympy.true)
        except Exception:  # It raises all kinds, where a range leaves a function's domain.
            return True

    for symbol, (example, _) in box.items():
        low, high = method.ranges.get(symbol, (0, None))
        room = example - (-UNBOUNDED if low is None else low), (UNBOUNDED if high is None else high) - example
        down, up = (
            bisect.bisect_left(range(1, min(most, UNBOUNDED - 1) + 1), True, key=functools.partial(fails, symbol, step))
            for step, most in zip((-1, 1), room, strict=True)
        )
        box[symbol] = example - down, example + up
    return box


def _in_integers(relation: Any) -> Any:
    """An inequality of quotients, multiplied out. Rounding decides a tie, unless one quotient meets a constant."""
    if not isinstance(relation, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return None
    if choice := next((x for x in sympy.postorder_traversal(relation) if _chooses_a_float(x)), None):
        cases = [_in_integers(relation.xreplace({choice: x})) for x in choice.args]  # It is one of them.
        return None if any(x is None for x in cases) else sympy.And(*cases)
    try:
        (a, b), (c, d) = _ratio(relation.lts), _ratio(relation.gts)
    except ValueError:
        return None
    plain = all(x.is_Number or type(x).__name__ == "IntTrueDiv" for x in relation.args)
    ties_hold = plain and isinstance(relation, sympy.Le | sympy.Ge)
    return sympy.And(sympy.Le(a * d + int(not ties_hold), c * b, evaluate=False), *(x >= 1 for x in (b, d)))


def _chooses_a_float(expr: Any) -> bool:
    return type(expr).__name__ in ("Max", "Min") and not expr.is_integer


def _ratio(expr: Any) -> tuple[Any, Any]:
    if expr.is_integer:
        return expr, sympy.Integer(1)
    if expr.is_Number:
        fraction = Fraction(float(expr)).limit_denominator(_LARGEST_DENOMINATOR)
        if float(fraction) == float(expr):
            return sympy.Integer(fraction.numerator), sympy.Integer(fraction.denominator)
    elif (name := type(expr).__name__) in ("ToFloat", "Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
        (a, b), *others = map(_ratio, expr.args)
        for c, d in others:
            a, b = (a * c, b * d) if name == "Mul" else (a * d + c * b, b * d) if name == "Add" else (a * d, b * c)
        return a, b
    raise ValueError(expr)
