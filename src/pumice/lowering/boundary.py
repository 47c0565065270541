"""Where values cross between the host and the device: arguments, results, and operators left to the host."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.supplied import Number, Seed
from pumice.frontend.aten.trees import argument_tree
from pumice.ir import ops
from pumice.ir.graph import HostCall, HostForm, Role, Tensor
from pumice.ir.index import Expr, Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import Builder, write
from pumice.lowering.core.random_bits import draw_from
from pumice.lowering.core.sizes import Sizes
from pumice.lowering.core.value import Complex, Declined, Value, dtype_of, generate, real_dtype, stored
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature
from pumice.weights.recipes import Recipe

_ON_DEVICE = (Value, Complex, Scalar, Expr)


class Boundary:
    def __init__(self, builder: Builder, sizes: Sizes) -> None:
        self._builder, self._sizes = builder, sizes
        self._on_host: dict[object, Tensor] = {}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If what is lowered inside is declined, it leaves nothing behind."""
        builder = self._builder
        nodes, conditions, sent = len(builder.nodes), len(builder.conditions), len(self._on_host)
        origin = builder.origin
        try:
            yield
        except Declined:
            del builder.nodes[nodes:], builder.conditions[conditions:]
            self._on_host = dict(itertools.islice(self._on_host.items(), sent))
            builder.origin = origin
            raise

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What the host gets in a branch or a loop, it does not have afterwards."""
        before = dict(self._on_host)
        yield
        self._on_host = before

    def receive(self, name: str, example: Any, *, wide: bool = False) -> tuple[Tensor, Any]:
        """Something that the host supplies, and its value for lowerings. A float is a float32 unless it is `wide`."""
        if isinstance(example, torch.Tensor):
            if example.layout is not torch.strided:
                raise Declined("gives a sparse tensor")
            form = HostForm(dtype_of(example.dtype), self._sizes.shape(example))
            tensor = _tensor(name, form, Role.INPUT)
            value: Any = split_complex(stored(tensor)) if form.dtype.is_complex else stored(tensor)
        elif isinstance(example, Seed):
            tensor = value = _tensor(name, HostForm(DType.I32, (example.words,)), Role.INPUT)
            draw_from(tensor)
        elif isinstance(example, Number):
            tensor, value = self._number(name, example)
        elif isinstance(example, float | torch.SymFloat):
            tensor, value = self._as_data(name, example, DType.F64 if wide else DType.F32)
        else:
            dtype = DType.BOOL if isinstance(example, bool | torch.SymBool) else DType.I64
            value = self._sizes.number(example)
            tensor = _tensor(name, HostForm(dtype, (), True, self._sizes.unknown_in(example)), Role.INPUT)
        self._on_host[value] = tensor
        return tensor, value

    def _number(self, name: str, number: Number) -> tuple[Tensor, Any]:
        if number.dtype is None:
            try:
                size = self._sizes.index(number.traced)
            except Declined:  # Such as a size times a float. The host has worked it out, so it only needs a name.
                size = self._sizes.bind(number.traced, self._sizes.symbol_for(name, number.traced))
            return _tensor(name, HostForm(DType.I64, (), True, size), Role.INPUT), size
        return self._as_data(name, number.traced, number.dtype)

    def _as_data(self, name: str, traced: Any, dtype: DType) -> tuple[Tensor, Scalar]:
        narrow = dtype is DType.F64 and not self._builder.target.has(Feature.FLOAT64)
        tensor = _tensor(name, HostForm(DType.F32 if narrow else dtype, (), number=True), Role.INPUT)
        if isinstance(traced, torch.SymFloat):
            self._sizes.bind_real(traced, tensor[()])
        return tensor, tensor[()]

    def send(self, name: str, value: Any) -> Tensor:
        """A value as the host will hold it. What came from the host, or is a size, makes no trip."""
        if value not in self._on_host:
            self._on_host[value] = self._copy_out(name, value)
        return self._on_host[value]

    def _copy_out(self, name: str, value: Any) -> Tensor:
        if isinstance(value, Expr) and not value.is_size:
            value = ops.scalar(value, DType.I64)
        if isinstance(value, Expr | int):
            dtype = DType.BOOL if isinstance(value, bool) else DType.I64
            return _tensor(name, HostForm(dtype, (), True, value + 0), Role.INPUT)
        if isinstance(value, Complex):
            form = HostForm(DType.C64 if value.real.dtype is DType.F32 else DType.C128, value.shape)
            value = join_complex(value)
        elif isinstance(value, Value):
            form = HostForm(value.dtype, value.shape)
        else:
            number = value if isinstance(value, Scalar) else ops.const(value, DType.F32)
            form, value = HostForm(number.dtype, (), number=True), generate((), number.dtype, lambda _: number)
        tensor = _tensor(name, form, Role.OUTPUT)
        write(tensor, value)
        return tensor

    def host_call(self, node: fx.Node, args: Any, kwargs: Any, reason: str) -> Any:
        leaves, spec = pytree.tree_flatten((tuple(args), dict(kwargs)))
        if any(isinstance(leaf, Recipe | torch.Tensor) for leaf in leaves):
            raise Declined("reads a constant that a program cannot store")
        literals = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, _ON_DEVICE)}
        inputs = [self._argument(f"{node.name}_{i}", leaf) for i, leaf in enumerate(leaves) if i not in literals]
        examples, results = pytree.tree_flatten(node.meta.get("val"))
        wide = any(getattr(x.meta.get("val"), "dtype", None) is torch.float64 for x in node.all_input_nodes)
        received = {i: self.receive(node.name, x, wide=wide) for i, x in enumerate(examples) if x is not None}
        outputs = tuple(tensor for tensor, _ in received.values())
        function = None
        if isinstance(node.target, private.HigherOrderOperator):  # A tree cannot hold its graphs and operators.
            function = _with_literals(node.target, spec, literals)
            spec, literals = pytree.tree_structure(((0,) * len(inputs), {})), {}
        call: dict[str, Any] = {"arguments": argument_tree(spec, literals), "inputs": tuple(inputs), "outputs": outputs}
        self._builder.add(HostCall, reason=reason, function=function, **call)
        return pytree.tree_unflatten([received[i][1] if i in received else None for i in range(len(examples))], results)

    def _argument(self, name: str, value: Any) -> Tensor:
        if isinstance(value, Value) and value.data is not None:
            constant = _tensor(name, HostForm(value.dtype, value.shape), Role.CONSTANT)
            return dataclasses.replace(constant, data=value.data)
        return self.send(name, value)


def _with_literals(target: Callable[..., Any], spec: pytree.TreeSpec, literals: dict[int, Any]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        given = iter(values)
        args, kwargs = spec.unflatten([literals[i] if i in literals else next(given) for i in range(spec.num_leaves)])
        with torch.no_grad():
            return target(*args, **kwargs)

    return call


def _tensor(name: str, form: HostForm, role: Role) -> Tensor:
    shape = (*form.shape, 2) if form.dtype.is_complex else form.shape
    return Tensor(name, shape, real_dtype(form.dtype), role, host=form)


def split_complex(pairs: Value) -> Complex:
    def part(number: Index) -> Value:
        return pairs.reindex(pairs.shape[:-1], lambda at: (*at, number))

    return Complex(part(0), part(1))


def join_complex(x: Complex) -> Value:
    return generate(
        (*x.shape, 2), x.real.dtype, lambda at: ops.where(ops.less(at[-1], 1), x.real[at[:-1]], x.imag[at[:-1]])
    )
