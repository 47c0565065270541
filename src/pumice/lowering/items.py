"""Numbers that a model reads out of tensors, as `item()` does, and what Python works out from them.

Each is no more than its uses need. A mere value stays a scalar in kernels. One that says where to slice, as in
`cache.narrow(2, start.item(), n)`, is an index that is data. Only one that some shape depends on becomes a size.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.bodies import bodies_of
from pumice.frontend.aten.shapes import SYMBOLIC, expression, extents, takes_as_integer
from pumice.ir import ops
from pumice.ir.index import Index, Lookup
from pumice.ir.scalar import Const, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import check, current
from pumice.lowering.core.extents import measured_within, single
from pumice.lowering.core.registry import aten
from pumice.lowering.core.sizes import Sizes, bounds_of
from pumice.lowering.core.value import Declined, Value
from pumice.lowering.ops.pointwise import floored_quotient, floored_remainder
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature

_FARTHEST = 1 << 29  # Of a position. It leaves room to add sizes in 32 bits.
_SLICING = (aten.select.int, aten.slice.Tensor, aten.select_scatter.default, aten.slice_scatter.default)
_COUNTING = (aten.arange.start, aten.arange.start_step)


class _Use(IntEnum):
    VALUE = 0
    POSITION = 1
    SIZE = 2


class Items:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    def read(self, node: fx.Node, x: Any) -> Any:
        """The one element of a tensor."""
        if not isinstance(x, Value):
            raise Declined("reads a complex number back")
        example, element = node.meta["val"], x[(0,) * x.rank]
        value = ops.cast(element, DType.I64 if x.dtype.is_integer else ops.computed_in(x.dtype))
        if self._sizes.is_fresh(example):
            if not isinstance(example, torch.SymBool) and not example.node.expr.is_Symbol:
                raise Declined(f"reads a number, {example}, that is said in terms of later ones")
            return self._as_used(node, value)
        # The model has asserted what it equals, and PyTorch has put that in its place.
        number = self.number(node, ())
        check(single(value), lambda v: ~ops.eq(v, ops.scalar(number, v.dtype)), "{value} is not what the model asserts")
        return number

    def number(self, node: fx.Node, operands: Sequence[Any]) -> Any:
        """Any number that is no new item."""
        example = node.meta["val"]
        if not isinstance(example, SYMBOLIC):
            return self._sizes.number(example)
        expr = example.node.expr
        known = [x for x in map(self._sizes.data, expr.free_symbols) if x is not None]
        if isinstance(example, torch.SymFloat):
            return self._sizes.real(example, DType.F64 if any(x.dtype is DType.F64 for x in known) else DType.F32)
        try:
            return self._sizes.number(example)
        except Declined:
            value = self._sizes.data(expr)
            if value is None and (not known or node.target not in _OPERATORS):
                raise
        return self._as_used(node, _OPERATORS[node.target](*self._alike(node, operands)) if value is None else value)

    def _alike(self, node: fx.Node, operands: Sequence[Any]) -> list[Scalar]:
        """Python's floats have 64 bits, which a comparison or a rounding can tell."""
        examples = [x.meta["val"] if isinstance(x, fx.Node) else x for x in pytree.tree_leaves(node.args)]
        dtype = DType.I64
        if any(isinstance(x, float | torch.SymFloat) for x in examples):
            dtype = DType.F64 if current().target.has(Feature.FLOAT64) else DType.F32
        return [
            self._sizes.real(example, dtype) if isinstance(example, torch.SymFloat) else ops.scalar(x, dtype)
            for example, x in zip(examples, pytree.tree_leaves(operands), strict=True)
        ]

    def _as_used(self, node: fx.Node, value: Scalar) -> Index | Scalar:
        example = node.meta["val"]
        if not isinstance(example, torch.SymFloat):
            value = ops.cast(value, DType.I64 if isinstance(example, torch.SymInt) else DType.BOOL)
        if isinstance(example, torch.SymInt) and (use := _use_of(node, example.node.expr)) is not _Use.VALUE:
            bounds = bounds_of(example.node.shape_env.bound_sympy(example.node.expr))
            return self._sizes.bind(example, measured_within(value, *bounds) if use is _Use.SIZE else _position(value))
        # PyTorch says a Boolean that is read as an integer's being one.
        for expr in (example.node.expr, *(example.node.expr.free_symbols if self._sizes.is_fresh(example) else ())):
            self._sizes.bind_data(expr, value)
        return value


def _use_of(node: fx.Node, expr: Any) -> _Use:
    """The most that is asked of an integer, or of those that are worked out from it."""
    return max((_use_by(user, node, expr) for user in node.users), default=_Use.VALUE)


def _use_by(user: fx.Node, node: fx.Node, expr: Any) -> _Use:
    example = user.meta.get("val")
    if isinstance(user.target, private.HigherOrderOperator):
        inside = (x for _, shared in bodies_of(user) for x, outer in shared.items() if outer is node)
        return max((_use_of(x, expression(x.meta["val"])) for x in inside), default=_Use.VALUE)
    if isinstance(example, torch.SymInt):
        return _use_of(user, expr)
    shapes = extents([x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)])
    if any(isinstance(n, torch.SymInt) and n.node.expr.free_symbols & expr.free_symbols for n in shapes):
        return _Use.SIZE
    if user.target in (*_SLICING, *_COUNTING):
        return _Use.POSITION
    return _Use.SIZE if takes_as_integer(user, node) else _Use.VALUE


def _position(value: Scalar) -> Index:
    check(single(value), lambda i: (i < -_FARTHEST) | (i > _FARTHEST), "position {value} is out of range")
    return Lookup(fn.clamp(ops.cast(value, DType.I32), -_FARTHEST, _FARTHEST), -_FARTHEST, _FARTHEST)


def _dividing(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    def divided(a: Scalar, b: Scalar) -> Scalar:
        check(single(b), lambda x: ops.eq(x, 0), "an integer is divided by zero")
        return function(a, b)

    return divided


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    def rounded(x: Scalar) -> Scalar:
        if not x.dtype.is_float:
            return x
        check(single(x), lambda v: ~(ops.apply("abs", v) < 2.0**63), "a float is NaN, or too large for an integer")
        return ops.apply(name, x)

    return rounded


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(exponent, Const) or exponent.value < 1:
        raise Declined("raises an integer to a power that depends on data")
    return fn.whole_power(base, exponent.value)


_OPERATORS: dict[Any, Callable[..., Scalar]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.and_, operator.or_)},
    **{op: op for op in (operator.lt, operator.le, operator.gt, operator.ge, operator.xor)},
    operator.eq: ops.eq,
    operator.ne: lambda a, b: ~ops.eq(a, b),
    operator.pos: lambda x: x,
    operator.abs: functools.partial(ops.apply, "abs"),
    operator.floordiv: _dividing(floored_quotient),
    operator.mod: _dividing(floored_remainder),
    operator.pow: _power,
    torch.sym_max: ops.maximum,
    torch.sym_min: ops.minimum,
    torch.sym_sum: lambda *terms: functools.reduce(operator.add, terms),
    torch.sym_not: lambda x: ops.eq(x, 0),
    torch.sym_ite: lambda condition, a, b: ops.where(ops.cast(condition, DType.BOOL), a, b),
    torch.sym_int: _rounding("trunc"),
    **{op: _rounding(op.__name__) for op in (math.trunc, math.floor, math.ceil, round)},
}
"""Those of Python's that give an integer or a Boolean. Their operands are all of one dtype."""
