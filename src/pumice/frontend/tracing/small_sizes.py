"""Finds the small sizes at which a traced graph is wrong.

The tracer takes no size to be 0 or 1, of an argument or of anything derived from one. Most graphs hold there all the
same. To tell, each symbol's range is cut into bands in which the same sizes are 0 or 1, and at a few points of each
band the tracer's answers and every operator's shape are worked out again, on tensors that have no data.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.origins import origin_of
from pumice.frontend.aten.shapes import (
    SYMBOLIC,
    Box,
    Exclusion,
    Guard,
    Point,
    Shapes,
    contains,
    evaluate,
    expression,
    extents,
    symbols_of,
)
from pumice.frontend.tracing.decisions import Decision

_SEARCHED = 64  # How far to look for a point that the guards allow.
_SMALL_AT_ONCE = 3  # Of an operator's symbols. All of them together are tried too.
_TYPICAL = 8  # For a size that depends on data.
_FAILS = "fails"


@dataclass(frozen=True)
class Doubt(Exclusion):
    points: tuple[Point, ...] = ()  # Where tracing again may give a graph that is right.

    @staticmethod
    def of(box: Box, reason: str, points: Iterable[Point]) -> "Doubt":
        """A variant is for one value of each small symbol. Wider bands are refused."""
        return Doubt(box, reason, tuple(points) if all(low == high for low, high in box.values()) else ())


class SmallSizes:
    def __init__(self, shapes: Shapes, decisions: Sequence[Decision], firm: Collection[Any] = ()) -> None:
        """`decisions` are the model's. `firm` are guards that may be the model's too, whatever they look like."""
        self.shapes = shapes
        factors = {x: [] if x in firm else _factors(x, shapes.example) for x in shapes.guards}
        asked = {decision.symbols for decision in decisions}
        waived = {x for x in shapes.guards if x not in firm and x.free_symbols not in asked and _is_about_layout(x)}
        self._firm = [guard for guard in shapes.guards if not factors[guard] and guard not in waived]
        self._derived = list(dict.fromkeys(size for sizes in factors.values() for size in sizes))
        self._cut = functools.cache(self._cut_range)
        self._points = functools.cache(self._find_points)
        self.guards = tuple(
            Guard(x, None if x in self._firm else {symbol: self._cut(symbol)[0] for symbol in symbols_of(x)})
            for x in shapes.guards
        )
        self.doubts: list[Doubt] = []

    def allows(
        self,
        leaves: Sequence[Any],
    ) -> bool:
        """Whether the graph takes arguments of these shapes."""
        point = self.shapes.solve(leaves)
        if point is None or not self.shapes.in_range(point) or any(contains(doubt.box, point) for doubt in self.doubts):
            return False
        return all(evaluate(x.relation, point) is True for x in self.guards if contains(x.within or {}, point))

    def check_decisions(self, decisions: Iterable[Decision], is_harmless: Callable[[Doubt], bool]) -> None:
        example = self.shapes.example
        for decision in (x for x in decisions if x.symbols <= example.keys()):
            for box, points in self._open_boxes(decision.symbols):
                if not all(decision.holds(point, example) for point in points):
                    doubt = Doubt.of(box, f"{decision.source} treats it specially", points)
                    self.doubts += [] if is_harmless(doubt) else [doubt]

    def check_operators(self, source: fx.GraphModule, decomposed: fx.GraphModule) -> None:
        """Where an operator of the `source` fails, so does the model, and tracing again is of no use."""
        seen: set[object] = set()
        for module in (source, decomposed):
            for graph in (x.graph for x in module.modules() if isinstance(x, fx.GraphModule)):
                for node in filter(_may_depend_on_smallness, graph.nodes):
                    call = _Call(node)
                    if call.symbols and call.key not in seen:
                        seen.add(call.key)
                        self._check(call, failure_is_final=module is source)

    def _check(self, call: "_Call", *, failure_is_final: bool) -> None:
        known = call.symbols <= self.shapes.example.keys()
        for box, points in self._open_boxes(call.symbols):
            faults = [call.fault(point) for point in points]
            # Assertions may tie a size that depends on data to the others, and then a point fails that never occurs.
            if not any(faults) or (_FAILS in faults and not known and len(call.symbols) > 1):
                continue
            if call.fault({symbol: self._example(symbol) for symbol in call.symbols}):
                return  # It cannot be judged without data.
            hopeful = (x for x, fault in zip(points, faults, strict=True) if fault != _FAILS or not failure_is_final)
            where = origin_of(call.node)
            self.doubts.append(Doubt.of(box, f"{where} {next(filter(None, faults))}", hopeful if known else ()))

    def _open_boxes(self, symbols: frozenset[Any]) -> Iterator[tuple[Box, tuple[Point, ...]]]:
        """Each way for some of the symbols to be small, unless there is doubt of it already."""
        ordered = sorted(symbols, key=str)
        for count in range(1, len(ordered) + 1):
            for small in itertools.combinations(ordered, count):
                bands = [self._cut(symbol)[1] for symbol in small]
                if count <= _SMALL_AT_ONCE:
                    choices: Iterable[tuple[tuple[int, int], ...]] = itertools.product(*bands)
                elif count == len(ordered):
                    choices = zip(*bands, strict=False)
                else:
                    break
                for choice in choices:
                    box = dict(zip(small, choice, strict=True))
                    corner = {symbol: low for symbol, (low, _) in box.items()}
                    if not any(contains(doubt.box, corner) for doubt in self.doubts):
                        yield box, self._points(tuple(box.items()), symbols)

    def _find_points(
        self, small: tuple[tuple[Any, tuple[int, int]], ...], symbols: frozenset[Any]
    ) -> tuple[Point, ...]:
        """The other symbols as in the example, and then as small as they can be."""
        guards = [guard for guard in self._firm if guard.free_symbols <= symbols]
        points: list[Point] = []
        for start in (self._example, lambda symbol: max(self._cut(symbol)[0][0], 0)):
            box = {symbol: (start(symbol), self._cut(symbol)[0][1]) for symbol in symbols} | dict(small)
            walk = ({s: min(low + step, high) for s, (low, high) in box.items()} for step in range(_SEARCHED))
            point = next((x for x in walk if all(evaluate(guard, x) is True for guard in guards)), None)
            points += [point] if point and point not in points else []
        return tuple(points)

    def _example(self, symbol: Any) -> int:
        low, high = self.shapes.bounds(symbol)
        return self.shapes.example.get(symbol, min(max(_TYPICAL, low), high))

    def _cut_range(self, symbol: Any) -> tuple[tuple[int, int], list[tuple[int, int]]]:
        """The part of a symbol's range in which nothing is small, and the bands at its two ends, 1 before 0."""
        (low, high), example = self.shapes.bounds(symbol), self._example(symbol)
        sizes = [symbol, *(size for size in self._derived if symbol in size.free_symbols)]

        def smallness(value: int) -> tuple[int, ...]:
            return tuple(max(min(evaluate(size, {symbol: value}), 2), -1) for size in sizes)

        def bands(values: range) -> list[tuple[int, int]]:
            small = itertools.takewhile(lambda value: min(smallness(value)) < 2, values)
            runs = (list(run) for _, run in itertools.groupby(small, smallness))
            return [(min(run), max(run)) for run in runs]

        below, above = bands(range(max(low, 0), example)), bands(range(high, example, -1))
        return (below[-1][1] + 1 if below else low, above[-1][0] - 1 if above else high), below[::-1] + above


def _factors(guard: Any, example: Point) -> list[Any]:
    """If a guard only says that a product of sizes is not 0 or 1: those sizes, each a function of one symbol."""
    if not isinstance(guard, sympy.Ne) or guard.rhs not in (0, 1) or "Mod" in str(guard):
        return []
    sizes = [x for x in sympy.Mul.make_args(guard.lhs) if x.free_symbols]
    return sizes if all(len(x.free_symbols) == 1 and evaluate(x, example) >= 2 for x in sizes) else []


def _is_about_layout(guard: Any) -> bool:
    """Whether it has a form in which the tracer tells strides apart. Those fail where sizes of 1 make strides equal."""
    if isinstance(guard, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return bool(guard.lts == (1 if isinstance(guard, sympy.Lt | sympy.Gt) else 2))
    return isinstance(guard, sympy.Ne)


def _may_depend_on_smallness(node: fx.Node) -> bool:
    if node.op != "call_function" or node.meta.get("unbacked_bindings") or node.meta.get("val") is None:
        return False
    if isinstance(node.target, private.OpOverload):
        return torch.Tag.pointwise not in node.target.tags
    return isinstance(node.meta["val"], (int, float, *SYMBOLIC)) and all(
        isinstance(x.meta.get("val"), (int, float, *SYMBOLIC)) for x in node.all_input_nodes
    )


class _Call:
    """An operator with the shapes of its arguments, and what was predicted of its results."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self._given, self._nesting = pytree.tree_flatten(
            fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        )
        self._predicted = pytree.tree_leaves(node.meta["val"])
        described = [list(map(_described, leaves)) for leaves in (self._given, self._predicted)]
        self.key = node.target, *map(tuple, described)
        leaves = (*self._given, *self._predicted)
        numbers = (*extents(leaves), *(x for x in leaves if isinstance(x, SYMBOLIC)))
        self._sizes = list(dict.fromkeys(expression(x) for x in numbers if isinstance(x, SYMBOLIC)))
        symbols = frozenset(symbol for size in self._sizes for symbol in symbols_of(size))
        self.symbols = symbols if all(symbol.is_integer for symbol in symbols) else frozenset()
        self._faults: dict[object, str] = {}

    def fault(self, point: Point) -> str:
        """What is wrong with the prediction at this point, if anything."""
        key = tuple(evaluate(size, point) for size in self._sizes)
        if key not in self._faults:
            self._faults[key] = self._fault(point)
        return self._faults[key]

    def _fault(self, point: Point) -> str:
        def concrete(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return torch.empty([concrete(n) for n in x.shape], dtype=x.dtype, device="meta")
            if isinstance(x, SYMBOLIC):
                return evaluate(expression(x), point)
            return torch.device("meta") if isinstance(x, torch.device) else x

        target: Any = self.node.target
        try:
            args, kwargs = self._nesting.unflatten([concrete(x) for x in self._given])
            if isinstance(target, private.OpOverload) and any(
                x.name == "device" and x.kwarg_only for x in private.schema(target).arguments
            ):
                kwargs = {**kwargs, "device": torch.device("meta")}
            with warnings.catch_warnings(action="ignore"):
                found = pytree.tree_leaves(target(*args, **kwargs))
        except Exception:
            return _FAILS
        shapes = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in found]
        predicted = [[*map(concrete, x.shape)] if isinstance(x, torch.Tensor) else concrete(x) for x in self._predicted]
        return "" if shapes == predicted else "gives another shape than was traced"


def _described(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return tuple(map(_described, leaf.shape))
    return leaf.node.expr if isinstance(leaf, SYMBOLIC) else leaf if isinstance(leaf, int) else repr(leaf)
