"""PyTorch's symbolic numbers as indices and scalars."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.ir import ops
from pumice.ir.index import INT32_MAX, Index, Symbol, is_size, product, total
from pumice.ir.index_ranges import at_most, known_le, maximum, minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.value import Declined
from pumice.plan.dtypes import DType

QUOTIENTS, REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")
_ROUNDINGS = ("TruncToInt", "FloorToInt", "floor", "CeilToInt", "ceiling")
_SAMPLED_SIZES = 4096
_INT64_MAX = 2**63 - 1


class Sizes:
    """Translates the expressions of one exported program, given each symbol's range.

    A symbol that is first met in a tensor's shape fits 32 bits. Any other, such as an integer argument, may need 64.
    """

    def __init__(
        self, ranges: Mapping[Any, tuple[int | None, int | None]], fixed: Mapping[str, int], factors: Mapping[Any, int]
    ) -> None:
        """An extent with a known factor is that many times a symbol of its own, which halving it then cancels."""
        self._ranges, self._factors = ranges, factors
        self._fixed = fixed
        self._symbols: dict[Any, Index] = {}
        self._reals: dict[Any, Scalar] = {}
        self._bodies, self._suffix = itertools.count(), ""

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The numbers that a body takes from data end with it. If it is lowered again, they get other names."""
        before = dict(self._symbols), dict(self._reals), self._suffix
        self._suffix = f".{next(self._bodies)}"
        try:
            yield
        finally:
            self._symbols, self._reals, self._suffix = before

    def index(self, number: Any, most: int = _INT64_MAX) -> Index:
        """An integer, or a Boolean as 0 or 1."""
        if isinstance(number, int):
            return int(number)
        self._meet(number.node.expr, number.node.shape_env, most)
        return self._translate(number.node.expr)

    def number(self, number: Any) -> Index | float | Scalar:
        """What a lowering is given for a Python number that may depend on sizes."""
        if isinstance(number, torch.SymFloat):
            return self.real(number)
        if isinstance(number, torch.SymBool):
            return ops.less(0, self.index(number))
        return number if isinstance(number, int | float) else self.index(number)

    def truth(self, node: Any, lowered: Any) -> Index | Scalar:
        """A Boolean of the graph as an index, if the host can work it out, or else as it was lowered."""
        try:
            return self.index(node.meta["val"] if isinstance(node, torch.fx.Node) else node)
        except Declined:
            found: Scalar = lowered
            return found

    def relation(self, expr: Any) -> Index | None:
        """A relation between sizes as 0 or 1, if it is one between sizes that have been met."""
        try:
            known = all(symbol in self._symbols and is_size(self._symbols[symbol]) for symbol in expr.free_symbols)
            return self._translate(expr) if known else None
        except Declined:
            return None

    def unknown_in(self, number: Any) -> Index:
        """The symbol that an integer or Boolean from the host stands for."""
        whole = self.index(number)
        return self.symbols(number.node.expr)[0] if isinstance(number, torch.SymBool) else whole

    def bind(self, number: Any, index: Index) -> Index:
        self._symbols[number.node.expr] = index
        return index

    def symbol_for(self, name: str, number: Any) -> Symbol:
        """A new name for an integer that the host works out."""
        low, high = bounds_of(number.node.shape_env.bound_sympy(number.node.expr))
        return _bounded(name, low, high, number.node.hint or 0, _INT64_MAX)

    def fix_layout(self, example: torch.Tensor) -> None:
        """An input arrives without its strides and offset, so those that no size decides stay the example's."""
        for number in (*example.stride(), example.storage_offset()):
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                self._symbols.setdefault(number.node.expr, number.node.hint)

    def bind_real(self, number: Any, value: Scalar) -> None:
        self._reals[number.node.expr] = value

    def bind_data(self, expr: Any, value: Scalar) -> None:
        """A number that only kernels have. Floats can be made of it, but no size."""
        self._reals[expr] = value

    def data(self, expr: Any) -> Scalar | None:
        return self._reals.get(expr)

    def is_fresh(self, number: Any) -> bool:
        """Whether it has a symbol that nothing has given a value yet."""
        return isinstance(number, SYMBOLIC) and self._is_fresh(number.node.expr)

    def _is_fresh(self, expr: Any) -> bool:
        if expr in self._symbols or expr in self._reals:
            return False
        return bool(expr.is_Symbol) or any(map(self._is_fresh, expr.args))

    def symbols(self, expr: Any) -> list[Index]:
        return [self._symbols[symbol] for symbol in sorted(expr.free_symbols, key=str)]

    def shape(self, tensor: torch.Tensor) -> tuple[Index, ...]:
        return tuple(self.index(extent, INT32_MAX) for extent in tensor.shape)

    def _meet(self, expr: Any, environment: Any, most: int) -> None:
        """Gives an index to each symbol that is new, unless it is inside something that the host supplies whole."""
        if expr in self._symbols or expr in self._reals:
            return
        if expr.is_Symbol:
            self._symbols[expr] = self._symbol(expr, environment, most)
        for operand in expr.args:
            self._meet(operand, environment, most)

    def _symbol(self, symbol: Any, environment: Any, most: int) -> Index:
        factor = self._factors.get(symbol, 1) if most == INT32_MAX else 1
        name = symbol.name if factor == 1 else f"{symbol.name}/{factor}"
        if name in self._fixed:
            return factor * self._fixed[name]
        if not symbol.is_integer:
            raise Declined("depends on a number that only the host has")
        low, high = self._ranges.get(symbol) or bounds_of(environment.var_to_range[symbol])
        if low is not None and low == high:
            return low
        examples = (
            environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
        )
        name += "" if symbol in examples else self._suffix
        low, high = low and -(-low // factor), high and high // factor
        return factor * _bounded(name, low, high, int(examples.get(symbol, 256)) // factor, most)

    def _translate(self, expr: Any) -> Index:
        if expr.is_Integer or expr in (sympy.true, sympy.false):
            return int(expr) if expr.is_Integer else int(bool(expr))
        if expr in self._symbols:
            return self._symbols[expr]
        if expr.is_Symbol:
            raise Declined("depends on a number that only the host has")
        name = type(expr).__name__
        if name in _ROUNDINGS:
            return self._rounded(expr, up="eil" in name)
        if name == "Piecewise":
            *cases, (chosen, _) = ([*map(self._translate, case.args)] for case in expr.args)
            return functools.reduce(lambda other, case: case[0] * case[1] + other * (1 - case[1]), cases[::-1], chosen)
        operands = [self._translate(operand) for operand in expr.args]
        match name, operands:
            case "Add", _:
                return total(operands)
            case "Mul" | "And", _:
                return product(operands)
            case "Max" | "Or", _:
                return functools.reduce(maximum, operands)
            case "Min", _:
                return functools.reduce(minimum, operands)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return product([base] * power)
            case _, [a, b] if name in QUOTIENTS and (known_le(0, b) or known_le(b, 0)):
                return a // b if known_le(0, b) else -a // -b
            case _, [a, b] if name in REMAINDERS and known_le(0, b):
                return a % b
            case "Abs", [a]:
                return maximum(a, -a)
            case "Identity", [a]:
                return a
            case "Not", [a]:
                return 1 - a
            case "Equality" | "Unequality", [a, b]:
                equal = at_most(a, b) * at_most(b, a)
                return equal if name == "Equality" else 1 - equal
            case "LessThan" | "StrictLessThan", [a, b]:
                return at_most(a + int(name != "LessThan"), b)
            case "GreaterThan" | "StrictGreaterThan", [a, b]:
                return at_most(b + int(name != "GreaterThan"), a)
        raise Declined(f"has a size, {expr}, that is not integer arithmetic")

    def _rounded(self, expr: Any, *, up: bool) -> Index:
        """A size scaled by a float, as in resampling. The float becomes a fraction that rounds the same way."""
        numerator, denominator = self._ratio(expr.args[0])
        if not known_le(0, denominator) or (type(expr).__name__ == "TruncToInt" and not known_le(0, numerator)):
            raise Declined(f"has a size, {expr}, that is not integer arithmetic")
        return -(-numerator // denominator) if up else numerator // denominator

    def _ratio(self, expr: Any) -> tuple[Index, Index]:
        if expr.is_Number:
            fraction = _as_fraction(float(expr))
            return fraction.numerator, fraction.denominator
        name = type(expr).__name__
        if name not in ("ToFloat", "Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
            return self._translate(expr), 1
        (a, b), *others = map(self._ratio, expr.args)
        for c, d in others:
            a, b = (a * c, b * d) if name == "Mul" else (a * d + c * b, b * d) if name == "Add" else (a * d, b * c)
        return a, b

    def real(self, number: Any, dtype: DType = DType.F32) -> Scalar:
        """A float that depends on sizes, worked out on the device."""
        self._meet(number.node.expr, number.node.shape_env, _INT64_MAX)
        return self._real(number.node.expr, dtype)

    def _real(self, expr: Any, dtype: DType) -> Scalar:
        if expr in self._reals:
            return ops.cast(self._reals[expr], dtype)
        if expr.is_Number or expr.is_integer:
            return ops.scalar(float(expr) if expr.is_Number else self._translate(expr), dtype)
        name, operands = type(expr).__name__, [self._real(operand, dtype) for operand in expr.args]
        if name in ("Add", "Mul", "Max", "Min"):
            return functools.reduce(functools.partial(ops.apply, name.lower()), operands)
        if name == "ToFloat":
            return operands[0]
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            return operands[0] / operands[1]
        if name in ("Abs", "FloatPow", "Pow", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log", "OpaqueUnaryFn_exp"):
            return ops.apply(name.rpartition("_")[2].removeprefix("Float").lower(), *operands)
        raise Declined(f"uses a number, {expr}, that kernels cannot work out")


def bounds_of(value_range: Any) -> tuple[int | None, int | None]:
    low, high = (int(x) if isinstance(x, sympy.Integer) else None for x in (value_range.lower, value_range.upper))
    return low, high


def _bounded(name: str, low: int | None, high: int | None, example: int, most: int) -> Symbol:
    low, high = -most if low is None else max(low, -most), most if high is None else min(high, most)
    return Symbol(name, low, high, min(max(example, low), high))


@functools.lru_cache(256)
def _as_fraction(scale: float) -> Fraction:
    fraction = Fraction(scale).limit_denominator(1 << 20)
    if any(math.floor(size * scale) != math.floor(size * fraction) for size in range(_SAMPLED_SIZES)):
        raise Declined(f"scales a dynamic size by {scale}, whose rounding integers cannot follow")
    return fraction
