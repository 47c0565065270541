"""Offsets as numbers whose digits are parts of loop variables, as reshapes and permutations make them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.ir.algebra import unflatten
from pumice.ir.index import Atom, Div, Index, Mod, Shape, Var, polynomial, terms, total
from pumice.ir.index_ranges import hint
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Scalar


@dataclass(frozen=True)
class _Digit:
    """axis // unit % extent"""

    axis: Var
    unit: Index
    extent: Index


def invert(position: Index, axes: Sequence[Var], value: Index) -> dict[Var | Scalar, Index | Scalar] | None:
    """The axes at which `position` equals `value`, if it is a number written with each of their digits once."""
    scales: dict[Atom, Index] = {}
    for atoms, coefficient in terms(position):
        varying = [atom for atom in atoms if not atom.is_size]
        if len(varying) != 1:
            return None
        scales[varying[0]] = scales.get(varying[0], 0) + polynomial({atoms[:-1]: coefficient})
    by_scale = {scale: _digit(atom) for atom, scale in scales.items()}
    digits: list[_Digit] = []
    scale: Index = 1
    while (digit := by_scale.pop(scale, None)) is not None:
        digits.insert(0, digit)
        scale *= digit.extent
    if len(digits) != len(scales) or not all(_tiles(axis, digits) for axis in axes):
        return None
    values = unflatten(value, [digit.extent for digit in digits])
    rewrite = Rewriter()
    return {
        axis: rewrite.index(
            total(x * digit.unit for x, digit in zip(values, digits, strict=True) if digit.axis is axis)
        )
        for axis in axes
    }


def _digit(atom: Index) -> _Digit | None:
    match atom:
        case Var():
            return _Digit(atom, 1, atom.extent)
        case Div(left=Var() as axis, right=unit) if axis.extent % unit == 0:
            return _Digit(axis, unit, axis.extent // unit)
        case Mod(left=inner, right=extent) if whole := _digit(inner):
            return _Digit(whole.axis, whole.unit, extent) if whole.extent % extent == 0 else None
    return None


def _tiles(axis: Var, digits: Sequence[_Digit]) -> bool:
    own = [digit for digit in digits if digit.axis is axis]
    by_unit = {digit.unit: digit for digit in own}
    unit: Index = 1
    for _ in own:
        if unit not in by_unit:
            return False
        unit *= by_unit.pop(unit).extent
    return unit == axis.extent


def shape_of(var: Var, offset: Index) -> Shape:
    """The shape that the offset takes the variable to be a flat position in. It has one axis if there is no other."""
    found = (_digit(atom) for atoms, _ in terms(offset) for atom in atoms)
    ends = (end for x in found if x and x.axis is var for end in (x.unit, x.unit * x.extent))
    pairs = list(itertools.pairwise(sorted(dict.fromkeys((var.extent, *ends, 1)), key=lambda x: -hint(x))))
    nested = pairs and pairs[0][0] == var.extent and pairs[-1][1] == 1 and all(a % b == 0 for a, b in pairs)
    return tuple(a // b for a, b in pairs) if nested else (var.extent,)
