"""The sizes that an exported program was traced for: its symbols, their ranges, and what it assumed of them."""

import ast
import collections
import functools
import math
import operator
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Point: TypeAlias = Mapping[Any, int]
"""A value for each of some SymPy symbols."""

Box: TypeAlias = Mapping[Any, tuple[int, int]]
"""The least and greatest value of each of some symbols."""

UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class Guard:
    """A SymPy relation that a graph assumes."""

    relation: Any
    within: Box | None = None  # If given, it is assumed only while all its symbols are in here.


@dataclass(frozen=True)
class Exclusion:
    """A graph is wrong where all these symbols are in the box."""

    box: Box
    reason: str


@dataclass(frozen=True)
class Shapes:
    inputs: tuple[Any, ...]  # Each leaf of the arguments, as it was traced.
    ranges: Mapping[Any, tuple[int | None, int | None]]
    example: Point  # Of the symbols that the arguments decide.
    guards: tuple[Any, ...]

    @staticmethod
    def of(program: ExportedProgram, guards: Sequence[Any], least: Iterable[int | None] = ()) -> "Shapes":
        """Export reports a least size of 2 where it only means that it did not trace 0 and 1, and itself accepts 1.

        `least` says otherwise, for each of the arguments' extents in turn.
        """
        inputs = _inputs(program)
        lows: dict[Any, int] = {}
        for size, low in zip(map(expression, extents(inputs)), least, strict=False):
            if low is not None:
                lows[size] = max(lows.get(size, 0), min(low, 2))
        ranges = {}
        for symbol, bounds in program.range_constraints.items():
            low, high = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
            ranges[symbol] = (lows.get(symbol, 1) if low == 2 else low), high
        ranges |= {symbol: (0, ranges[symbol][1]) for symbol in boxes_kept(program.graph) if symbol in ranges}
        return Shapes.traced(inputs, guards, ranges)

    @staticmethod
    def traced(inputs: tuple[Any, ...], guards: Sequence[Any], ranges: Mapping[Any, Any]) -> "Shapes":
        sizes = [size for size in extents(inputs) if isinstance(size, torch.SymInt)]
        if not sizes:
            return Shapes(inputs, ranges, {}, ())
        example = _solve(sizes, [size.node.hint for size in sizes])
        relations = (part for guard in guards for part in sympy.And.make_args(sizes[0].node.shape_env.replace(guard)))
        # The others are about strides, which arguments do not bring with them.
        about_sizes = (x for x in relations if x.free_symbols and x.free_symbols <= example.keys())
        return Shapes(inputs, ranges, example, tuple(dict.fromkeys(about_sizes)))

    def bounds(self, symbol: Any) -> tuple[int, int]:
        low, high = self.ranges.get(symbol, (0, None))
        return -UNBOUNDED if low is None else low, UNBOUNDED if high is None else high

    @property
    def least(self) -> list[int]:
        """As `of` takes it."""
        return [self.bounds(expression(size))[0] for size in extents(self.inputs)]

    def solve(self, leaves: Sequence[Any]) -> Point | None:
        """The symbols' values for these arguments, if they have the traced shapes."""
        traced, given = list(extents(self.inputs)), list(extents(leaves))
        point = _solve(traced, given)
        fits = all(evaluate(expression(size), point) == found for size, found in zip(traced, given, strict=True))
        return point if fits else None

    def in_range(self, point: Point) -> bool:
        return contains({symbol: self.bounds(symbol) for symbol in point}, point)


def extents(leaves: Sequence[Any]) -> Iterator[Any]:
    """Every size and integer among some arguments."""
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor | torch.SymInt | int) and not isinstance(leaf, bool):
            yield from leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,)


def boxes_kept(graph: fx.Graph) -> set[Any]:
    """The sizes of what `nms` gives. Whoever traced it with torchvision's own rule took them to be two or more."""
    calls = (node for node in graph.nodes if str(node.target) == "torchvision.nms.default")
    return {expression(node.meta["val"].shape[0]) for node in calls}


def takes_as_integer(user: fx.Node, number: fx.Node) -> bool:
    """Whether an operator is given a number as a size, a position or the like, and not as a value to compute with."""
    if not isinstance(user.target, private.OpOverload):
        return False
    parameters = private.schema(user.target).arguments
    given = dict(zip((p.name for p in parameters), user.args, strict=False)) | user.kwargs
    places = [p for p in parameters if any(x is number for x in pytree.tree_leaves(given.get(p.name)))]
    return any("int" in str(p.type) for p in places)


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def contains(box: Box, point: Point) -> bool:
    return all(symbol in point and low <= point[symbol] <= high for symbol, (low, high) in box.items())


def evaluate(expr: Any, point: Point) -> Any:
    """As Python would work it out, or NaN where Python would raise."""
    return _evaluate(expr, tuple(map(point.__getitem__, symbols_of(expr))))


@functools.lru_cache(1 << 12)
def symbols_of(expr: Any) -> tuple[Any, ...]:
    return tuple(sorted(expr.free_symbols, key=str))


@functools.lru_cache(1 << 14)
def _evaluate(expr: Any, values: tuple[int, ...]) -> Any:
    try:
        return private.sympy_interp(_in_python(), dict(zip(symbols_of(expr), values, strict=True)), expr)
    except (ArithmeticError, ValueError):
        return math.nan


@functools.cache
def _in_python() -> type:
    """PyTorch's own evaluator leaves a quotient to SymPy, whose numbers are not Python's."""
    return type("InPython", (private.PythonReferenceAnalysis,), {"int_truediv": staticmethod(operator.truediv)})


def _solve(sizes: Sequence[Any], values: Sequence[int]) -> dict[Any, int]:
    """Each symbol is read from a size that is a multiple of it, plus a constant."""
    point: dict[Any, int] = {}
    for size, value in sorted(zip(map(expression, sizes), values, strict=True), key=lambda x: not x[0].is_Symbol):
        shift, rest = size.as_coeff_Add()
        scale, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol:
            point.setdefault(symbol, (value - int(shift)) // int(scale))
    return point


def _inputs(program: ExportedProgram) -> tuple[Any, ...]:
    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return tuple(node.meta.get("val") for spec, node in specs if spec.kind is InputKind.USER_INPUT)


def environment(program: ExportedProgram) -> Any:
    """PyTorch's record of a program's symbols, if its arguments have any."""
    return next((x.node.shape_env for x in extents(_inputs(program)) if isinstance(x, torch.SymInt)), None)


def recorded_guards(program: ExportedProgram) -> list[Any]:
    """What export assumed of the sizes, beyond their ranges."""
    if (known := environment(program)) is None:
        return []
    guards = [guard.expr for guard in known.guards]
    if not known.var_to_sources:  # It comes from a file.
        names = {"L": _arguments_by_name(program), **_FUNCTIONS}
        guards += (_parsed(code, names) for code in private.guards_code(program))
    return guards


def _arguments_by_name(program: ExportedProgram) -> Mapping[str, Any]:
    leaves, signature = _inputs(program), program.module_call_graph[0].signature
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    names: dict[str, Any] = collections.defaultdict(lambda: kwargs, flat_args=leaves)  # **kwargs may have any name.
    starred: dict[str, dict[int, Any]] = {}
    for name, value in zip((signature and signature.forward_arg_names) or (), args, strict=False):
        names[name] = value
        if numbered := re.fullmatch(r"(.+)_(\d+)", name):
            starred.setdefault(numbered[1], {})[int(numbered[2])] = value
    names.update(starred | names | kwargs)
    return names


_FUNCTIONS = {
    "torch": torch,
    "inf": math.inf,
    "math": types.SimpleNamespace(**vars(math) | {"sqrt": torch.sym_sqrt}),
    "float": torch.sym_float,
    "max": lambda *x: functools.reduce(torch.sym_max, x),
    "min": lambda *x: functools.reduce(torch.sym_min, x),
    "And": lambda *x: functools.reduce(operator.and_, x),
    "Or": lambda *x: functools.reduce(operator.or_, x),
    "Not": torch.sym_not,
}


class _Symbolic(ast.NodeTransformer):
    """Python's `and`, `or` and `not` would ask for the example's answer, so they become calls."""

    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.BoolOp(op, operands):
                return ast.Call(ast.Name(type(op).__name__), operands, [])
            case ast.UnaryOp(ast.Not(), operand):
                return ast.Call(ast.Name("Not"), [operand], [])
        return node


def _parsed(code: str, names: dict[str, Any]) -> Any:
    try:
        # PyTorch runs this same text whenever the program is decomposed or called.
        return expression(eval(ast.unparse(_Symbolic().visit(ast.parse(code, mode="eval"))), names))
    except Exception as error:
        raise LoweringError(
            f"the model was exported for sizes with {code}, which Pumice cannot check ({error!r}). Compile the module "
            "itself, or export it with those sizes static."
        ) from error
