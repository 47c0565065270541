"""Captures a method, and traces it again for the small sizes at which that capture is wrong, and for other paths.

All of it happens while compiling. So later edits to the model reach no variant, and a saved file holds them all.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.shapes import (
    SYMBOLIC,
    Point,
    Shapes,
    contains,
    environment,
    expression,
    extents,
    recorded_guards,
)
from pumice.frontend.aten.trees import with_signature
from pumice.frontend.capture import Captured, capture, functional
from pumice.frontend.tracing.decisions import is_decomposition, watching
from pumice.frontend.tracing.examples import Example, example_at, example_with
from pumice.frontend.tracing.paths import other_paths
from pumice.frontend.tracing.small_sizes import Doubt, SmallSizes
from pumice.frontend.tracing.tracer import Trace, Tracer

_MOST_TRACES = 12  # For one method, and as many again for other paths. Sizes that would need more are refused.
_MOST_PATHS = 4  # Beside the example's own. Each is compiled in full.
_VIEWS_OF_ALL = (aten.alias.default, aten.contiguous.default, aten.slice.Tensor, aten.expand.default)


def capture_with_variants(name: str, trace: Trace, decompositions: Mapping[Any, Callable[..., Any]]) -> Captured:
    return _Method(name, trace, decompositions).captured()


class _Method:
    def __init__(self, name: str, trace: Trace, table: Mapping[Any, Callable[..., Any]]) -> None:
        self._name, self._first, self._table = name, trace, table
        self._least: Sequence[int | None] = trace.tracer.least if trace.tracer else ()
        self._traces: dict[object, Trace | None] = {}

    @functools.cached_property
    def _tracer(self) -> Tracer:
        return self._first.tracer or Tracer(self._first.program.module())

    def captured(self) -> Captured:
        general, sizes, waiting = self._capture(self._name, self._first, None)
        if self._first.tracer:
            general = replace(general, arguments=with_signature(general.arguments, self._tracer.module.forward))
            waiting += self._declared_examples(sizes)
            waiting += self._other_paths(self._first, sizes)
        variants: list[Captured] = []
        served, taken, paths = [sizes], set(), 0
        for example in waiting:  # It grows, as variants have doubts of their own.
            if (
                (example.is_other_path and paths == _MOST_PATHS)
                or any(x.allows(example.leaves) for x in served)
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
            paths += example.is_other_path
            waiting += [*more, *(self._other_paths(trace, sizes) if example.is_other_path else ())]
        return replace(general, variants=tuple(variants))

    def _other_paths(self, trace: Trace, sizes: SmallSizes) -> Iterator[Example]:
        tracer, nesting = self._tracer, trace.program.call_spec.in_spec
        if tracer.explores and tracer.given:
            for found in other_paths(sizes, trace.decisions, tracer.given.leaves):
                yield replace(example_with(tracer.module, nesting, sizes.shapes.inputs, found), is_other_path=True)

    def _declared_examples(self, sizes: SmallSizes) -> Iterator[Example]:
        """At the sizes of 0 and 1 that were asked for by name. A guard may exclude them, as `if n > 8` does."""
        shapes = sizes.shapes
        for size, low in zip(map(expression, extents(shapes.inputs)), self._tracer.least, strict=False):
            for small in ({size: value} for value in (1, 0) if size.is_Symbol and low is not None and low <= value):
                if not any(contains(doubt.box, small) for doubt in sizes.doubts):
                    yield from self._examples(
                        self._first.program, shapes, Doubt({size: (small[size],) * 2}, "", (small,))
                    )

    def _trace(self, example: Example) -> Trace | None:
        key = tuple(extents(example.leaves)), repr(example.dynamic_shapes)
        if key not in self._traces and len(self._traces) < _MOST_TRACES * (1 + self._tracer.explores):
            trace = self._tracer.again(example)
            self._traces[key] = (
                trace if trace and not any(map(_lacks_its_dimension, trace.program.graph.nodes)) else None
            )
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
        sizes = SmallSizes(shapes, (*trace.decisions, *decomposing), firm)

        # The Python code of an exported program is only its guards.
        self._check_decisions(trace if self._first.tracer else Trace(program), sizes)
        sizes.check_decisions(decomposing, lambda _: False)
        sizes.check_operators(program.graph_module, method.module)
        method = replace(
            method, ranges=shapes.ranges, guards=sizes.guards, exclusions=tuple(sizes.doubts), example=shapes.example
        )
        return method, sizes, [example for doubt in sizes.doubts for example in self._examples(program, shapes, doubt)]

    def _check_decisions(self, trace: Trace, sizes: SmallSizes) -> None:
        """Many a question about 1 makes no difference to the graph, and then needs no variant."""

        def is_harmless(doubt: Doubt) -> bool:
            other = next(map(self._trace, self._examples(trace.program, sizes.shapes, doubt)), None)
            if other is None:
                return False
            own = other.sizes(sizes.shapes.least)
            fixed = {symbol: low for symbol, (low, _) in doubt.box.items()}
            if not _is_a_case_of(other.program, own.shapes, trace.program, sizes.shapes, fixed):
                return False
            self._check_decisions(other, own)
            # Most models fail on empty tensors, which is no reason for a variant.
            examples = (x for inner in own.doubts for x in self._examples(other.program, own.shapes, inner)[:1])
            return all(x.points for x in own.doubts) and all(x.is_empty and not self._trace(x) for x in examples)

        sizes.check_decisions(trace.decisions, is_harmless)

    def _examples(self, program: ExportedProgram, shapes: Shapes, doubt: Doubt) -> list[Example]:
        if not doubt.points:
            return []
        fixed = {symbol: low for symbol, (low, _) in doubt.box.items()}
        # The variants for the points may assume more than 2 of the other sizes, and so not find that 1 is special too.
        ones = {symbol: 1 for symbol in doubt.points[0] if shapes.bounds(symbol)[0] <= 1} | fixed
        cases = [*((point, fixed) for point in doubt.points), (ones, ones)]
        module, nesting = self._tracer.module, program.call_spec.in_spec
        return [example_at(module, nesting, shapes, {**shapes.example, **point}, static) for point, static in cases]


def _lacks_its_dimension(node: fx.Node) -> bool:
    """After `squeeze`, an operator may name a dimension that is gone. Some notice only when they run."""
    if not isinstance(node.target, private.OpOverload):
        return False
    given = dict(zip((x.name for x in private.schema(node.target).arguments), node.args, strict=False)) | node.kwargs
    examples = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    rank = max([1, *(x.dim() for x in examples if isinstance(x, torch.Tensor))])
    return any(isinstance(dim, int) and not -rank <= dim < rank for dim in pytree.tree_leaves(given.get("dim")))


def _is_a_case_of(
    special: ExportedProgram, own: Shapes, general: ExportedProgram, shapes: Shapes, fixed: Point
) -> bool:
    """Whether a graph is only the general one with some sizes fixed, for all values of the others."""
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
    constants = general.constants
    return (
        _steps(special.graph_module, renamed) == _steps(general.graph_module, values)
        and special.call_spec == general.call_spec
        and special.constants.keys() == constants.keys()
        and all(x is constants[name] or torch.equal(x, constants[name]) for name, x in special.constants.items())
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
