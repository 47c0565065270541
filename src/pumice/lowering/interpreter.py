"""Walks an ATen graph, lowering each operator or leaving it to the host."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.origins import names_operator, origin_of, stays_fp32
from pumice.frontend.quantization.quantizer import QuantizedUse
from pumice.ir import ops
from pumice.ir.graph import Check, Condition
from pumice.ir.index import Expr, symbols
from pumice.ir.index_ranges import hint, known_le
from pumice.ir.scalar import Scalar
from pumice.lowering.boundary import Boundary
from pumice.lowering.core.builder import Builder, Placed, Spec, check, current, settle
from pumice.lowering.core.extents import single
from pumice.lowering.core.registry import COMPLEX_LOWERINGS, LOWERINGS, aten
from pumice.lowering.core.sizes import Sizes
from pumice.lowering.core.value import Complex, Declined, Value, dtype_of, real_dtype, real_or_complex
from pumice.lowering.fresh_sizes import bind_shape, bind_slice, has_shape_from_data, is_presumed
from pumice.lowering.items import Items
from pumice.lowering.ops import higher_order
from pumice.lowering.ops.control_flow import Site
from pumice.lowering.ops.packed_weights import unpacked
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature
from pumice.weights.recipes import Recipe, literal

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_IGNORED = (
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
    "_make_token",
    "_sink_tokens",
)


class Interpreter:
    def __init__(self, builder: Builder, sizes: Sizes, boundary: Boundary) -> None:
        self._builder, self._sizes, self._boundary = builder, sizes, boundary
        self._items = Items(sizes)
        self.values: dict[fx.Node, Any] = {}
        self._constants: Mapping[fx.Node, Any] = {}  # Those of the bodies of branches and loops too.

    def run(self, module: fx.GraphModule, constants: Mapping[fx.Node, Any]) -> None:
        """Gives every node a value. Those of the placeholders must be there already, or among the constants."""
        self._constants = constants
        for node in module.graph.nodes:
            if isinstance(constants.get(node), QuantizedUse):
                self.values[node] = unpacked(constants[node])
            elif node in constants:
                self.values[node] = pytree.tree_map_only(Recipe, _constant_if_possible, constants[node])
            elif node.op == "get_attr":
                found = operator.attrgetter(str(node.target))(module)
                self.values[node] = real_or_complex(literal(found)) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                self._builder.origin = origin_of(node)
                self.values[node] = self._call(node)

    def _call(self, node: fx.Node) -> Any:
        target, example = node.target, node.meta.get("val")
        arguments: Any = fx.map_arg((node.args, node.kwargs), self.values.get)
        args, kwargs = arguments
        if target is operator.getitem:
            return self._handed(node, args[0][args[1]])
        if target is aten.copy_.default:  # Functionalization leaves this at the end of a body, for an input.
            self.values[node.all_input_nodes[0]] = args[1]
            return args[1]
        if isinstance(target, private.HigherOrderOperator):
            try:
                with self._boundary.attempt():
                    site = Site(node, self._sizes, self.values, self._run_body)
                    return higher_order.lower(site, target, args, kwargs)
            except Declined as declined:
                return self._leave_to_host(node, args, kwargs, str(declined))
        if isinstance(target, private.OpOverload) and target.overloadpacket.__name__ in _IGNORED:
            return None
        nodes = len(self._builder.nodes)
        try:
            if target is aten._assert_scalar.default:
                return None if is_presumed(node) else self._assert(self._sizes.truth(node.args[0], args[0]), args[1])
            # In a forward pass that AOTAutograd has cut out, an item that is saved does not say that it is new.
            is_item = target is aten._local_scalar_dense.default and self._sizes.is_fresh(example)
            if isinstance(example, _NUMBERS) and not (is_item or node.meta.get("unbacked_bindings")):
                lowered = self._items.number(node, args)
            else:
                with self._boundary.attempt():
                    lowered = self._lower(node, args, kwargs)
        except Declined as declined:
            return self._leave_to_host(node, args, kwargs, str(declined))
        for number, added in enumerate(self._builder.nodes[nodes:], start=nodes):
            if isinstance(added, Check):
                context = f", in {self._builder.origin}".replace("{", "(").replace("}", ")")
                self._builder.nodes[number] = added.replace(message=added.message + context)
        return lowered

    def _leave_to_host(self, node: fx.Node, args: Any, kwargs: Any, reason: str) -> Any:
        options = self._builder.options
        if options.fallback == "error" and not self._is_forced_to_host():
            cure = "Give it to pumice.register" if reason.endswith("a custom operator") else "Replace it"
            raise LoweringError(
                f'{self._builder.origin} {reason}, so it cannot run on the GPU. {cure}, or pass fallback="host" '
                "to run it in PyTorch."
            )
        try:
            return self._boundary.host_call(node, args, kwargs, reason)
        except Declined as declined:
            raise LoweringError(f"{self._builder.origin} {reason}. Nor can the host run it: it {declined}.") from None

    def _is_forced_to_host(self) -> bool:
        return any(names_operator(choice, self._builder.origin.op) for choice in self._builder.options.host_ops)

    def _lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        builder, example = self._builder, node.meta.get("val")
        if self._is_forced_to_host():
            raise Declined("is named in host_ops")
        examples = list(example) if isinstance(example, tuple | list) else [example]
        tensors = [
            x
            for x in pytree.tree_leaves(([x.meta.get("val") for x in node.all_input_nodes], examples))
            if isinstance(x, torch.Tensor)
        ]
        if any(x.layout is not torch.strided for x in tensors):
            raise Declined("uses a sparse tensor")
        dtypes = {dtype_of(x.dtype) for x in tensors}
        if dtypes & {DType.F64, DType.C128}:
            if not builder.target.has(Feature.FLOAT64):
                raise Declined(f"uses float64, which {builder.target.name} does not have")
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._in_float64)
        if node.target is aten._local_scalar_dense.default:
            return self._items.read(node, args[0])
        if node.target in (aten.slice.Tensor, aten.slice_copy.Tensor):
            bind_slice(node, args, self._sizes)
        from_data = has_shape_from_data(node)
        builder.results = tuple(self._spec(x, may_be_unknown=from_data) for x in examples)
        builder.used = used = {user.args[1] for user in node.users if user.target is operator.getitem}
        builder.views = lambda: list(self._views(node.args[0]))
        builder.keep_fp32 = stays_fp32(node, builder.options.keep_fp32)
        lowered = _dispatch(node.target, args, kwargs, complex_=any(dtype.is_complex for dtype in dtypes))
        several = isinstance(example, tuple | list)
        wanted = [x if i in used else None for i, x in enumerate(lowered)] if several else [lowered]
        if several and any(lowered[i] is None for i in used if isinstance(i, int)):
            raise Declined("has a result that kernels do not compute")
        if from_data:
            for value, traced in zip(wanted, examples, strict=False):
                bind_shape(value, traced, self._sizes)
            builder.results = tuple(self._spec(x, may_be_unknown=True) for x in examples)
        finished = [self._finish(x, spec) for x, spec in zip(wanted, builder.results, strict=False)]
        return finished if several else finished[0]

    def _in_float64(self, node: fx.Node) -> Any:
        """An argument of a float64 operator. A float that depends on sizes is worked out again, in that precision."""
        example = node.meta.get("val")
        return self._sizes.real(example, DType.F64) if isinstance(example, torch.SymFloat) else self.values.get(node)

    def _views(self, node: Any) -> Iterator[Placed]:
        dtype = node.meta["val"].dtype
        while True:
            if isinstance(example := node.meta.get("val"), torch.Tensor) and example.dtype is dtype:
                strides = tuple(map(self._sizes.index, example.stride()))
                yield Placed(self.values[node], strides, self._sizes.index(example.storage_offset()))
            source = node.args[0] if node.target is operator.getitem else node
            if not getattr(source.target, "is_view", False) or self.values.get(source.args[0]) is None:
                return
            node = source.args[0]

    def _spec(self, example: Any, *, may_be_unknown: bool) -> Spec | None:
        if not isinstance(example, torch.Tensor) or (may_be_unknown and any(map(self._sizes.is_fresh, example.shape))):
            return None
        return Spec(self._sizes.shape(example), dtype_of(example.dtype))

    def _finish(self, lowered: Any, spec: Spec | None) -> Any:
        if lowered is None or spec is None:
            return lowered
        if isinstance(lowered, Complex):
            part = Spec(spec.shape, real_dtype(spec.dtype))
            return Complex(self._finish(lowered.real, part), self._finish(lowered.imag, part))
        # A size from data has no example, so the hints of two that the model asserts to be equal may differ.
        comparable = not any(symbols(n).intersection(self._builder.measured) for n in lowered.shape + spec.shape)
        if comparable and list(map(hint, lowered.shape)) != list(map(hint, spec.shape)):
            raise LoweringError(
                f"{self._builder.origin} was lowered to the shape {lowered.shape}, not {spec.shape}. That is a bug in "
                "Pumice: please report it, and meanwhile name the operator in host_ops."
            )
        value = Value(spec.shape, lowered.dtype, lowered.__getitem__, lowered.data).to(spec.dtype)
        return settle(value)

    def _assert(self, holds: Any, message: str) -> None:
        if isinstance(holds, Expr) and not holds.is_size:
            holds = ops.less(0, holds)
        if isinstance(holds, Expr | int):
            if not known_le(1, holds):
                self._builder.conditions.append(Condition(holds - 1, message))
        else:
            check(Value((), DType.BOOL, lambda _: holds), operator.invert, message.replace("{", "(").replace("}", ")"))

    def _handed(self, node: fx.Node, value: Any) -> Any:
        """What enters or leaves a body. It may have other symbols here, and a loop holds an integer in a tensor."""
        example = node.meta.get("val")
        if isinstance(example, int | torch.SymInt) and isinstance(value, Value):
            return self._items.read(node, value)
        if self._sizes.is_fresh(example) and isinstance(value, Scalar):
            return self._items.read(node, single(value))
        pairs = [(example, value)]
        if isinstance(example, torch.Tensor) and isinstance(value, Value | Complex):
            pairs = list(zip(example.shape, value.shape, strict=True))
        for traced, own in pairs:
            if self._sizes.is_fresh(traced) and isinstance(own, int | Expr):
                self._sizes.bind(traced, own)
        return value

    def _run_body(self, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        origin = self._builder.origin
        with self._boundary.scope(), self._sizes.scope():
            for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
                self.values[node] = self._handed(node, argument)
            self.run(module, self._constants)
        self._builder.origin = origin
        return [*fx.map_arg(pytree.tree_leaves(module.graph.output_node().args[0]), self.values.get)]


def _constant_if_possible(data: Recipe) -> Any:
    """A constant that kernels cannot hold stays a recipe. Its readers are declined for its dtype."""
    try:
        return real_or_complex(data)
    except Declined:
        return data


def _dispatch(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, complex_: bool) -> Any:
    if complex_ and target in COMPLEX_LOWERINGS:
        return COMPLEX_LOWERINGS[target](target, args, kwargs)
    lowering = LOWERINGS.get(target) or LOWERINGS.get(str(target))
    if lowering is None:
        known = getattr(target, "namespace", "aten") in ("aten", "prims")
        raise Declined("has no GPU lowering" if known else "is a custom operator")
    if not complex_:
        return lowering(target, args, kwargs)
    if not lowering.linear:
        raise Declined("has no GPU lowering for complex tensors")
    return _by_parts(functools.partial(lowering, target), args, kwargs)


def _by_parts(lower: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    builder = current()
    specs = builder.results
    builder.results = tuple(spec and Spec(spec.shape, real_dtype(spec.dtype)) for spec in specs)

    def part(x: Any, name: str) -> Any:
        if isinstance(x, Complex):
            return getattr(x, name)
        if isinstance(x, Value) and x.dtype.is_float and name == "imag":
            return Value(x.shape, x.dtype, lambda _: ops.const(0, x.dtype))
        return x

    real, imag = (
        lower(*pytree.tree_map(functools.partial(part, name=name), (args, kwargs))) for name in ("real", "imag")
    )
    builder.results = specs
    return Complex(real, imag) if isinstance(real, Value) else list(map(Complex, real, imag))
