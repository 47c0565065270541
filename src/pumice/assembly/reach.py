"""How far an access can move through memory while a kernel runs over a box of positions."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pumice.ir.algebra import ceil_div
from pumice.ir.index import INT32_MAX, Div, Index, Max, Min, Var, product, symbols, terms, total
from pumice.ir.index_ranges import CACHE_SIZE, evaluate, extremes, maximum, minimum


def is_bounded(size: Index) -> bool:
    return all(symbol.high < INT32_MAX for symbol in symbols(size))


@functools.lru_cache(CACHE_SIZE)
def at_bounds(size: Index) -> int:
    """The value where every dynamic size is as large as it may be."""
    return evaluate(size, {symbol: symbol.high for symbol in symbols(size)})


def _scales(index: Index) -> dict[Index, Index]:
    """The size by which each factor that moves is multiplied. What does not move is under 1."""
    scales: dict[Index, Index] = {}
    for atoms, coefficient in terms(index):
        moving = product(x for x in atoms if not x.is_size)
        scales[moving] = scales.get(moving, 0) + product(x for x in atoms if x.is_size) * coefficient
    return scales


def ends_of(index: Index) -> tuple[Index, Index]:
    """Its least and greatest value. `extremes` would take the terms of (width - 2) * row one by one, and overshoot."""
    lows, highs = [], []
    for factor, scale in _scales(index).items():
        (low, high), up, down = extremes(factor), maximum(scale, 0), minimum(scale, 0)
        lows.append(scale if factor == 1 else low * up + high * down)
        highs.append(scale if factor == 1 else high * up + low * down)
    return total(lows), total(highs)


@dataclass(frozen=True)
class Reach:
    """Two values of an index differ by at most `fixed`, plus a slope for each step between them along each axis."""

    fixed: Index
    slopes: dict[Var, Index]

    @classmethod
    def of(cls, index: Index, axes: Collection[Var]) -> "Reach":
        """Any other variable may have any of its values."""
        parts = [(cls._of_factor(x, axes), maximum(scale, -scale)) for x, scale in _scales(index).items() if x != 1]
        slopes = {axis: total(part.slopes.get(axis, 0) * scale for part, scale in parts) for axis in axes}
        return cls(total(part.fixed * scale for part, scale in parts), {x: y for x, y in slopes.items() if y != 0})

    @classmethod
    def _of_factor(cls, factor: Index, axes: Collection[Var]) -> "Reach":
        if isinstance(factor, Var) and factor in axes:
            return cls(0, {factor: 1})
        if isinstance(factor, Div):
            whole = cls.of(factor.left, axes)
            slopes = {axis: ceil_div(slope, factor.right) for axis, slope in whole.slopes.items()}
            return cls(ceil_div(whole.fixed, factor.right), slopes)
        if isinstance(factor, Min | Max):
            return cls.largest(cls.of(x, axes) for x in factor.operands)
        low, high = extremes(factor)
        return cls(high - low, {})

    @classmethod
    def largest(cls, reaches: Iterable["Reach"]) -> "Reach":
        def larger(a: Reach, b: Reach) -> Reach:
            slopes = {x: maximum(a.slopes.get(x, 0), b.slopes.get(x, 0)) for x in a.slopes | b.slopes}
            return cls(maximum(a.fixed, b.fixed), slopes)

        return functools.reduce(larger, reaches)

    def along(self, axis: Var) -> Index:
        """From one end of it to the other."""
        return self.slopes.get(axis, 0) * (axis.extent - 1)

    def without(self, axes: Collection[Var]) -> Index:
        """With these standing still."""
        return self.fixed + total(self.along(axis) for axis in self.slopes if axis not in axes)
