"""The symbols that PyTorch gives a result whose shape depends on data, tied to the sizes that its lowering found."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from pumice.frontend.aten.shapes import boxes_kept, expression
from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.index import Index, is_size, symbols
from pumice.ir.index_ranges import maximum
from pumice.lowering.core.builder import current, require_equal
from pumice.lowering.core.extents import measured
from pumice.lowering.core.sizes import Sizes
from pumice.lowering.core.value import Complex, Declined, Value, normalize_dim
from pumice.lowering.ops.views import slice_start
from pumice.plan.dtypes import DType

_SLICE_DEFAULTS: list[Any] = [0, None, None, 1]


def has_shape_from_data(node: fx.Node) -> bool:
    """PyTorch binds no symbol where it knows the size already, from a like call or from an assertion."""
    tagged = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
    return tagged or bool(node.meta.get("unbacked_bindings"))


def is_presumed(assertion: fx.Node) -> bool:
    """Whether it only says that `nms` keeps two boxes, which is neither true nor the model's."""
    test = assertion.args[0]
    expr = expression(test.meta["val"]) if isinstance(test, fx.Node) else None
    return isinstance(expr, sympy.Ge) and expr.rhs == 2 and expr.lhs in boxes_kept(assertion.graph)


def bind_slice(node: fx.Node, args: Sequence[Any], sizes: Sizes) -> None:
    """PyTorch makes a symbol of a slice's length where it cannot tell which end the bounds count from.

    Where it could, and the axis is as long as some data says, it may have taken that to be two or more.
    """
    x, dim, start, end, step = [*args, *_SLICE_DEFAULTS[len(args) - 1 :]]
    dim = normalize_dim(dim, len(x.shape))
    extent, traced = x.shape[dim], node.meta["val"].shape[dim]
    if not sizes.is_fresh(traced) and not symbols(extent).intersection(current().measured):
        return
    last = extent if end is None else slice_start(end, extent)
    length: Index = ceil_div(maximum(last - slice_start(start, extent), 0), step)
    if sizes.is_fresh(traced):
        sizes.bind(traced, length if is_size(length) else measured(ops.scalar(length, DType.I32), extent))
    else:
        require_equal(length, sizes.index(traced), f"{current().origin} was traced for a longer tensor")


def bind_shape(lowered: Value | Complex | None, example: Any, sizes: Sizes) -> None:
    """Where PyTorch has put something else in a symbol's place, the model has asserted that the two are equal."""
    if lowered is None:
        return
    if not isinstance(example, torch.Tensor):
        raise Declined("reads a value back")
    if len(lowered.shape) != example.dim():
        raise Declined("has another number of dimensions than PyTorch traced")
    for own, traced in zip(lowered.shape, example.shape, strict=True):
        if not sizes.is_fresh(traced):
            expected = sizes.index(traced)
            message = f"{current().origin} gives a size of {own}, but the model needs it to be {expected}"
            require_equal(own, expected, message)
        elif expression(traced).is_Symbol:
            sizes.bind(traced, own)
        else:
            raise Declined(f"has a size, {traced}, that depends on data which comes later")
