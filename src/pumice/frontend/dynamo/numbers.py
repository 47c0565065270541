"""Python's arithmetic stays in Python, with its precision and its integers of any length.

The program is sent each outcome that a tensor operator reads, so a new value compiles nothing.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.shapes import takes_as_integer
from pumice.frontend.aten.supplied import Number
from pumice.plan.dtypes import DType

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WIDE = (torch.float64, torch.complex128)


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))


class HostNumbers:
    """Adds the device graph's numbers to the host's graph: before `call`, if the arguments decide them."""

    def __init__(
        self, device: fx.Graph, inputs: Mapping[fx.Node, fx.Node], call: fx.Node, fetch: Callable[[fx.Node], fx.Node]
    ) -> None:
        self._call, self._fetch, self._host = call, fetch, call.graph
        self._made: dict[object, Any] = dict(inputs.items())  # By the device's node, and by SymPy expression.
        self._readings: dict[Any, tuple[fx.Node, str, tuple[int, ...]]] = {}
        for number, *reading in _readings(device):
            if isinstance(number, _SYMBOLIC) and number.node.expr.is_Symbol:
                self._readings.setdefault(number.node.expr, tuple(reading))  # type: ignore[arg-type]

    def is_known(self, number: Any) -> bool:
        """Whether the arguments decide it."""
        return _symbols(number) <= self._readings.keys()

    def sources(self, number: Any) -> set[fx.Node]:
        """The inputs that a known number is made from."""
        return {self._readings[symbol][0] for symbol in _symbols(number)}

    def of(self, number: Any) -> Any:
        """A known number."""
        return self._evaluated(number.node.expr) if isinstance(number, _SYMBOLIC) else number

    def of_node(self, node: fx.Node) -> Any:
        """Follows the model's own steps where it can, since SymPy reorders those on floats."""
        if node not in self._made:
            number = node.meta["val"]
            if node.all_input_nodes and all(map(is_number, node.all_input_nodes)):
                self._made[node] = self.copy(node)
            else:
                self._made[node] = self.of(number) if self.is_known(number) else self._fetch(node)
        return self._made[node]

    def copy(self, node: fx.Node) -> fx.Node:
        """An operator on numbers."""
        operands = {x: self.of_node(x) for x in node.all_input_nodes}
        early = all(x < self._call for x in operands.values() if isinstance(x, fx.Node))
        with self._host.inserting_before(self._call) if early else contextlib.nullcontext():
            return self._host.node_copy(node, operands.__getitem__)

    def _evaluated(self, expr: Any) -> Any:
        if not expr.free_symbols:
            return int(expr) if expr.is_Integer else float(expr) if expr.is_number else bool(expr)
        if expr not in self._made:
            symbols = sorted(expr.free_symbols, key=str)
            operands = () if expr.is_Symbol else tuple(map(self._evaluated, symbols))
            with self._host.inserting_before(self._call):
                if expr.is_Symbol:
                    node, method, args = self._readings[expr]
                    made = self._host.call_method(method, (self._made[node], *args)) if method else self._made[node]
                else:
                    function = sympy.lambdify(symbols, expr, [{"math": math, "torch": torch}], private.PythonPrinter())
                    function.__module__ = __name__  # fx asks.
                    made = self._host.call_function(function, operands)
            self._made[expr] = made
        return self._made[expr]


def _readings(graph: fx.Graph) -> Iterator[tuple[Any, fx.Node, str, tuple[int, ...]]]:
    """Each number that can be read off an input, with that input and the method to call on it."""
    inputs = graph.find_nodes(op="placeholder")
    yield from ((node.meta["val"], node, "", ()) for node in inputs if is_number(node))
    for node in inputs:
        if isinstance(x := node.meta.get("val"), torch.Tensor) and x.layout is torch.strided:
            yield from ((extent, node, "size", (dim,)) for dim, extent in enumerate(x.shape))
            yield from ((stride, node, "stride", (dim,)) for dim, stride in enumerate(x.stride()))
            yield x.storage_offset(), node, "storage_offset", ()
            for user in node.users:  # Dynamo passes a float in a tensor.
                if user.target is aten._local_scalar_dense.default and not user.meta.get("unbacked_bindings"):
                    yield user.meta["val"], node, "item", ()


def _symbols(number: Any) -> set[Any]:
    return set(number.node.expr.free_symbols) if isinstance(number, _SYMBOLIC) else set()


def supply_numbers(device: fx.Graph, host: HostNumbers) -> dict[fx.Node, Any]:
    """Gives the device graph an input for each number that it needs of the host. Gives the host's value for each."""
    supplied: dict[fx.Node, Any] = {}
    made: dict[object, fx.Node] = {}

    def supply(key: object, number: Number, value: Callable[[], Any]) -> fx.Node:
        if key not in made:
            with device.inserting_before(next(node for node in device.nodes if node.op != "placeholder")):
                made[key] = device.placeholder(f"number{len(made)}")
            made[key].meta["val"], supplied[made[key]] = number, value()
        return made[key]

    def known_nodes() -> list[fx.Node]:
        return [node for node in device.nodes if is_number(node) and host.is_known(node.meta["val"])]

    for node in device.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if all(host.is_known(x.meta["val"]) for x in node.all_input_nodes):
            host.copy(node)
            device.erase_node(node)

    extents = {n.node.expr: n for node in device.nodes for n in _extents(node) if host.is_known(n)}
    dims = {n.node.expr for node in device.find_nodes(op="placeholder") if node.users for n in _extents(node)}
    shaping = {symbol for expr in extents for symbol in expr.free_symbols}
    known, positions = known_nodes(), {}
    for node in known:
        number = node.meta["val"]
        for user in [user for user in node.users if user not in known]:
            if not isinstance(number, _SYMBOLIC):
                continue
            if dtype := _dtype_as_data(node, user, is_size=_symbols(number) <= shaping):
                user.replace_input_with(node, supply((node, dtype), Number(number, dtype), partial(host.of_node, node)))
            else:
                positions[node] = number

    # The compiler knows sizes and positions by their expressions, and finds the inputs' extents for itself.
    nodes = {node.meta["val"].node.expr: node for node in known if isinstance(node.meta["val"], _SYMBOLIC)}
    for number in (*(n for node in device.nodes for n in _extents(node)), *positions.values()):
        for expr in sympy.postorder_traversal(number.node.expr):
            opaque = expr.is_integer and (expr.is_Symbol or expr.is_Function) and not expr.free_symbols <= dims
            if opaque and host.is_known(part := number.node.shape_env.create_symintnode(expr, hint=None)):
                value = partial(host.of_node, nodes[expr]) if expr in nodes else partial(host.of, part)
                supply(expr, Number(part, None), value)
    for node, number in positions.items():
        if node.op == "placeholder" or not _symbols(number) <= dims:
            node.replace_all_uses_with(supply(number.node.expr, Number(number, None), partial(host.of_node, node)))
    for node in reversed(known):
        if not node.users:
            device.erase_node(node)
    return supplied


def _tensors(nodes: Collection[fx.Node]) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves([node.meta.get("val") for node in nodes]) if isinstance(x, torch.Tensor)]


def _extents(node: fx.Node) -> list[Any]:
    return [n for x in _tensors([node]) for n in x.shape if isinstance(n, torch.SymInt)]


def _dtype_as_data(node: fx.Node, user: fx.Node, *, is_size: bool) -> DType | None:
    """What an operator reads a number as, unless it is a size or a position, which the compiler reasons about."""
    if isinstance(node.meta["val"], torch.SymFloat):
        wide = any(x.dtype in _WIDE for x in _tensors([user, *user.all_input_nodes]))
        whole = any(x.dtype in (torch.int32, torch.int64) for x in _tensors([user]))
        return DType.F64 if wide or whole else DType.F32
    if is_size:
        return None
    if isinstance(node.meta["val"], torch.SymBool):
        return DType.BOOL
    if not isinstance(user.target, private.OpOverload):
        return None
    return None if takes_as_integer(user, node) else DType.I64
