"""Captures a method, and traces it again for the small sizes at which that capture is wrong.

All of it happens while compiling. So later edits to the model reach no variant, and a saved file holds them all.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.capture import Captured, capture, functional
from pumice.frontend.decisions import is_decomposition, watching
from pumice.frontend.examples import Example, example_at
from pumice.frontend.operators import aten
from pumice.frontend.shapes import (
    SYMBOLIC,
    Point,
    Shapes,
    environment,
    expression,
    extents,
    recorded_guards,
)
from pumice.frontend.small_sizes import Doubt, SmallSizes
from pumice.frontend.tracing import Trace, Tracer
from pumice.frontend.trees import with_signature

_MOST_TRACES = 12  # For one method. Sizes that would need more are refused.
_VIEWS_OF_ALL = (aten.alias.default, aten.contiguous.default, aten.slice.Tensor, aten.expand.default)


def capture_with_variants(
    name: str, trace: Trace, decompositions: Mapping[Any, Callable[..., Any]], *, at_least_two: bool
) -> Captured:
    return _Method(name, trace, decompositions, at_least_two).captured()


class _Method:
    def __init__(self, name: str, trace: Trace, table: Mapping[Any, Callable[..., Any]], at_least_two: bool) -> None:
        self._name, self._first, self._table = name, trace, table
        self._least: Iterable[int] = itertools.repeat(2) if at_least_two else ()
        self._traces: dict[object, Trace | None] = {}

    @functools.cached_property
    def _tracer(self) -> Tracer:
        return self._first.tracer or Tracer(self._first.program.module())

    def captured(self) -> Captured:
        general, sizes, waiting = self._capture(self._name, self._first, None)
        if self._first.tracer:
            general = replace(general, arguments=with_signature(general.arguments, self._tracer.module.forward))
        variants: list[Captured] = []
        served, taken = [sizes], set()
        for example in waiting:  # It grows, as variants have doubts of their own.
            if (
                any(x.allows(example.leaves) for x in served)
                or not (trace := self._trace(example))
                or id(trace) in taken
            ):
                continue
            taken.add(id(trace))
            try:
                variant, sizes, more = self._capture(f"{self._name}[{len(variants) + 1}]", trace, general)
            except LoweringError:
                continue
            variants.append(variant)
            served.append(sizes)
            waiting += more
        return replace(general, variants=tuple(variants))

    def _trace(self, example: Example) -> Trace | None:
        key = tuple(extents(example.leaves)), repr(example.dynamic_shapes)
        if key not in self._traces and len(self._traces) < _MOST_TRACES:
            self._traces[key] = self._tracer.again(example)
        return self._traces.get(key)

    def _capture(self, name: str, trace: Trace, general: Captured | None) -> tuple[Captured, SmallSizes, list[Example]]:
        """Also gives the sizes that it serves, and examples of those that it does not."""
        program, guards = trace.program, recorded_guards(trace.program)
        known = environment(program)
        count = len(known.guards) if known else 0
        with watching(is_decomposition) as decomposing:
            decomposed = functional(program, self._table)
        method = capture(name, program, decomposed, like=general)
        if known:  # The others that decomposing adds only choose among views, and are no business of the source's.
            del known.guards[count:]
        # Only in a module can the model's own guards be told from the tracer's.
        firm = () if self._first.tracer else Shapes.of(decomposed, guards).guards
        guards += (x.relation for x in decomposing)
        shapes = Shapes.of(decomposed, guards, self._least)
        if general is None:
            self._least = shapes.least
        sizes = SmallSizes(shapes, firm)

        def examples(doubt: Doubt) -> list[Example]:
            fixed = {symbol: low for symbol, (low, high) in doubt.box.items() if low == high}
            if len(fixed) < len(doubt.box) or not doubt.points:
                return []
            # The variants for these may assume more than 2 of the other sizes, and so not find that 1 is special too.
            ones = {symbol: 1 for symbol in doubt.points[0] if shapes.bounds(symbol)[0] <= 1} | fixed
            cases = [*((point, fixed) for point in doubt.points), (ones, ones)]
            module, nesting = self._tracer.module, program.call_spec.in_spec
            return [example_at(module, nesting, shapes, {**shapes.example, **x}, static) for x, static in cases]

        def is_harmless(doubt: Doubt) -> bool:
            other = next(map(self._trace, examples(doubt)), None)
            fixed = {symbol: low for symbol, (low, _) in doubt.box.items()}
            return other is not None and _is_a_case_of(other, program, shapes, fixed)

        sizes.check_decisions(trace.decisions if self._first.tracer else (), is_harmless)
        sizes.check_decisions(decomposing, lambda _: False)
        sizes.check_operators(program.graph_module, method.module)
        assumed = {"guards": sizes.guards, "exclusions": tuple(sizes.doubts), "example": shapes.example}
        method = replace(method, ranges=shapes.ranges, **assumed)  # type: ignore[arg-type]
        return method, sizes, [example for doubt in sizes.doubts for example in examples(doubt)]


def _is_a_case_of(trace: Trace, general: ExportedProgram, shapes: Shapes, fixed: Point) -> bool:
    """Whether a trace is only the general graph with some sizes fixed, for all values of the others."""
    own = Shapes.of(trace.program, recorded_guards(trace.program))
    values = {symbol: sympy.Integer(value) for symbol, value in fixed.items()}
    pairs = [
        (expression(a), expression(b).xreplace(values))
        for a, b in zip(extents(own.inputs), extents(shapes.inputs), strict=True)
    ]
    renamed = {a: b for a, b in pairs if a.is_Symbol}
    if any(a.xreplace(renamed) != b for a, b in pairs):
        return False
    assumed = {guard.xreplace(values) for guard in shapes.guards}
    ranges = {symbol: private.ValueRanges(*shapes.bounds(symbol)) for symbol in shapes.example}
    for guard in (x.xreplace(renamed) for x in own.guards):
        if guard not in assumed and private.bound_sympy(guard, ranges).lower != sympy.true:
            return False
    sizes = SmallSizes(own, ())
    sizes.check_decisions(trace.decisions, lambda _: False)
    constants = trace.program.constants
    return (
        not sizes.doubts
        and _steps(trace.program.graph_module, renamed) == _steps(general.graph_module, values)
        and constants.keys() == general.constants.keys()
        and all(
            x is general.constants[name] or torch.equal(x, general.constants[name]) for name, x in constants.items()
        )
        and trace.program.call_spec == general.call_spec
    )


def _steps(module: fx.GraphModule, values: Mapping[Any, Any]) -> list[str]:
    """What a graph does to tensors, with sizes written out, and without the views that change nothing."""

    def shape(node: Any) -> list[Any]:
        return [expression(n).xreplace(values) for n in node.meta["val"].shape]

    steps: list[str] = []
    known: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        example = node.meta.get("val")
        if isinstance(example, (int, float, *SYMBOLIC)):
            known[node] = expression(example).xreplace(values)
        elif node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            known[node] = _steps(found, values) if isinstance(found, fx.GraphModule) else id(found)
        elif node.target in _VIEWS_OF_ALL and shape(node) == shape(node.args[0]):
            known[node] = known[node.args[0]]
        elif node.target is not aten._assert_scalar.default or known.get(node.args[0], True) != sympy.true:
            known[node] = f"step {len(steps)}"
            steps.append(f"{node.target}{fx.map_arg((node.args, node.kwargs), known.get)!r}")
    return steps
