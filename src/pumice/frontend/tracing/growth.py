"""Chooses the example to trace. Export makes a size of 0 or 1 static, so it needs larger ones than a user may give.

A dimension that is declared dynamic must grow. An automatic one may be a batch, which can, or a single channel, which
cannot, and those of several tensors may be able to only together. Only tracing tells, and a wrong guess fails early.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from torch.export import Dim, ExportedProgram

from pumice.frontend.aten.shapes import Shapes, extents, recorded_guards
from pumice.frontend.tracing.examples import Example, axes_of
from pumice.frontend.tracing.paths import moving_with

T = TypeVar("T")
Attempted: TypeAlias = Callable[[Example], tuple[T, ExportedProgram] | None]
"""Traces an example, and gives the result if that takes the user's example too."""

_ENLARGED = (3, 2)  # At 2, the slice x[1:] would be traced as a size of 1 in its turn.
_MOST_GROUPS = 10
_MOST_DOUBLINGS = 3


class Growth:
    def __init__(self, given: Example, module: torch.nn.Module) -> None:
        self._given, self._sizes, self._dims = given, list(extents(given.leaves)), given.declarations(module)
        self._small = {i for i, size in enumerate(self._sizes) if _grown(size, self._dims[i], _ENLARGED[0]) != size}
        self._required = frozenset(i for i in self._small if not _is_automatic(self._dims[i]))
        self.has_choices, self.is_required = bool(self._small), bool(self._required)

    def widest(self, attempted: Attempted[T], *, thorough: bool) -> T | None:
        """The trace in which the most dimensions vary."""
        grown, best = self._required, None
        tried = {grown}
        for number, group in enumerate(self._groups()[: _MOST_GROUPS if thorough else 2]):
            if grown | group not in tried:
                tried.add(grown | group)
                if found := self._first(attempted, grown | group, _ENLARGED if number < 2 else _ENLARGED[:1]):
                    grown, best = grown | group, found
        best = best or (self._first(attempted, grown, _ENLARGED) if grown else None)
        example, traced = best or (self._given, attempted(self._given))
        if traced is None:
            return None
        for _ in range(_MOST_DOUBLINGS):
            sizes = list(extents(example.leaves))
            doubled = {i: 2 * sizes[i] for i in _too_small(traced[1]) if _is_automatic(self._dims[i])}
            if not doubled or not (larger := attempted(example := example.resized(doubled))):
                break
            traced = larger
        return traced[0]

    def _groups(self) -> list[frozenset[int]]:
        """Those that may have to grow together: all, those of one axis, and each alone."""
        axes = axes_of(self._given.leaves)
        free = {i: axis for i in sorted(self._small - self._required) if (axis := axes[i])}
        numbers = [*sorted({first for first, _ in free.values()}), *sorted({last for _, last in free.values()})[::-1]]
        by_axis = (frozenset(i for i, axis in free.items() if number in axis) for number in numbers)
        return list(dict.fromkeys([frozenset(free), *by_axis, *(frozenset([i]) for i in free)]))

    def _first(
        self, attempted: Attempted[T], grown: frozenset[int], choices: tuple[int, ...]
    ) -> tuple[Example, tuple[T, ExportedProgram]] | None:
        for least in choices:
            example = self._given.resized({i: _grown(self._sizes[i], self._dims[i], least) for i in grown})
            if traced := attempted(example):
                return example, traced
        return None


def _too_small(program: ExportedProgram) -> Iterator[int]:
    """The extents from which the model derives a size of 1, as five halvings do from 32. The trace assumes that."""
    inputs = Shapes.of(program, ()).inputs
    for guard in filter(_says_small, recorded_guards(program)):
        for symbol in guard.free_symbols:
            yield from moving_with(symbol, inputs)


def _says_small(guard: Any) -> bool:
    if isinstance(guard, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return bool(guard.gts == (2 if isinstance(guard, sympy.Lt | sympy.Gt) else 1))
    return isinstance(guard, sympy.Eq) and guard.rhs in (0, 1) and "Mod" not in str(guard)


def _is_automatic(dim: Any) -> bool:
    return getattr(dim, "type", None) is Dim.AUTO.type


def _grown(size: int, dim: Any, least: int) -> int:
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda value: value)
    if not hasattr(dim, "max") or getattr(dim, "type", None) is Dim.STATIC.type or size not in (derive(0), derive(1)):
        return size
    grown: int = derive(least if root.max is None else int(min(least, root.max)))
    return grown
