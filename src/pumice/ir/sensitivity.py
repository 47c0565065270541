"""Finds the tensors in which a half's rounding would not stay a small error."""

from collections.abc import Callable, Iterable, Iterator

from pumice.ir.graph import Graph, Loops, Tensor
from pumice.ir.index import Expr
from pumice.ir.scalar import Apply, Const, Load, Scalar, walk

_FARTHEST = 6  # Operators to look back through. Further on lies a residual stream, and so the whole model.
_ARITHMETIC = ("add", "sub", "mul", "mad", "div", "neg", "abs", "min", "max", "sqrt", "pow", "cast", "select")
_STEPPED = ("floor", "ceil", "round", "trunc", "fmod", "sin", "cos")


def read_in_steps(step: Scalar) -> Iterator[Scalar]:
    """What this step takes as a position, a whole number or an angle, where the absolute error is what counts."""
    yield from (x.value for i in step.indices if isinstance(i, Expr) for x in i.lookups)
    if isinstance(step, Apply) and step.arguments[0].dtype.is_float:
        whole = step.op == "cast" and step.dtype.is_integer
        matched = step.op == "eq" and not any(isinstance(x, Const) for x in step.arguments)
        yield from step.arguments if whole or matched or step.op in _STEPPED else ()


def spectra(graph: Graph) -> set[Tensor]:
    """What goes into a logarithm or a sum of squares. Its smallest values count as much as its largest."""

    def is_square(value: Scalar) -> bool:
        if isinstance(value, Load) and isinstance(writer := graph.writer.get(value.tensor), Loops):
            value = writer.stores[0].value
        return isinstance(value, Apply) and value.op == "mul" and value.arguments[0] is value.arguments[1]

    def taken(step: Scalar) -> Iterable[Scalar]:
        if not isinstance(step, Apply):
            return ()
        power = step.op == "add" and all(map(is_square, step.arguments))
        return step.arguments if power or step.op.startswith("log") else ()

    return feeding(graph, taken)


def feeding(graph: Graph, taken: Callable[[Scalar], Iterable[Scalar]]) -> set[Tensor]:
    """The tensors that are only a little pointwise arithmetic away from what some step takes."""
    distance: dict[Tensor, int] = {}
    for node in reversed(graph.nodes):
        found = [(x, 0) for step in walk(*node.expressions) for x in taken(step)]
        if isinstance(node, Loops):
            found += [(x.value, distance[x.tensor] + 1) for x in node.stores if x.tensor in distance]
        for value, far in found:
            for tensor in _terms(value) if far <= _FARTHEST else ():
                distance[tensor] = min(far, distance.get(tensor, far))
    return set(distance)


def _terms(value: Scalar) -> Iterator[Tensor]:
    waiting, seen = [value], {value}
    while waiting:
        step = waiting.pop()
        if isinstance(step, Load):
            yield step.tensor
        elif isinstance(step, Apply) and step.op in _ARITHMETIC:
            fresh = [x for x in step.arguments if x.dtype.is_float and x not in seen]
            seen.update(fresh)
            waiting += fresh
