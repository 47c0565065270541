"""The gradients of resizing, and of padding that repeats an edge. Each input gathers from the outputs that read it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import clamp
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate, replaced
from pumice.lowering.ops import resize
from pumice.lowering.ops.grouped_reductions import over_ranges
from pumice.lowering.ops.resize import Axis, Filter
from pumice.lowering.ops.searching import bisect
from pumice.plan.dtypes import DType


def _along_each_axis(
    gradient: Value, align_corners: bool, scales: Sequence[Any], undo: Callable[[Value, int, Axis], Value]
) -> Value:
    gradient = gradient.widened()
    for dim, axis in enumerate(resize.axes_between(result().shape, gradient.shape, align_corners, scales), 2):
        gradient = settle(undo(gradient, dim, axis))
    return gradient


def _transposed(gradient: Value, dim: int, axis: Axis, window: Filter) -> Value:
    """A later output's window never starts earlier, so those that cover an input are a range."""
    taps = window.weights.shape[1]

    def edge(at: Position) -> Scalar:
        """How many windows end by this input, and how many start by it."""
        return bisect(axis.count, lambda output: ops.less(window.first(output) + taps * (1 - at[1]), at[0] + 1))

    edges = settle(Value((axis.size, 2), DType.I32, edge), pinned=True)

    def element(at: Position) -> Scalar:
        start, end = edges[at[dim], 0], edges[at[dim], 1]

        def step(number: Index, total: tuple[Scalar, ...]) -> list[Scalar]:
            output = ops.to_index(start + number, axis.count)
            weight = window.weights[output, clamp(at[dim] - window.first(output), 0, taps - 1)]
            return [total[0] + ops.where(ops.eq(weight, 0), 0, gradient[replaced(at, dim, output)] * weight)]

        return ops.fold(axis.count, [ops.const(0, gradient.dtype)], step, ops.to_index(end - start, axis.count + 1))[0]

    return Value(replaced(gradient.shape, dim, axis.size), gradient.dtype, element)


def _nearest(gradient: Value, dim: int, axis: Axis, offset: float) -> Value:
    if not offset and axis.count in (axis.size, 2 * axis.size):  # PyTorch then ignores a scale factor.
        axis = Axis(axis.size, axis.count)
    if copies := resize.whole_ratio(axis, offset):

        def element(at: Position) -> Scalar:
            return ops.reduce("add", (copies,), lambda copy: gradient[replaced(at, dim, at[dim] * copies + copy[0])])

        return Value(replaced(gradient.shape, dim, axis.size), gradient.dtype, element)
    ones = generate((axis.count, 1), gradient.dtype, lambda _: 1)
    source = functools.partial(resize.nearest_source, axis, offset=offset, dtype=gradient.dtype)
    return _transposed(gradient, dim, axis, Filter(source, ones))


@lowers(aten.upsample_nearest1d_backward, aten.upsample_nearest2d_backward, aten.upsample_nearest3d_backward)
def nearest_backward(gradient: Value, _output_size: object, _input_size: object, *scales: Any) -> Value:
    return _along_each_axis(gradient, False, scales, functools.partial(_nearest, offset=0.0))


@lowers(*(getattr(aten, f"_upsample_nearest_exact{axes}d_backward") for axes in "123"))
def nearest_exact_backward(gradient: Value, _output_size: object, _input_size: object, *scales: Any) -> Value:
    return _along_each_axis(gradient, False, scales, functools.partial(_nearest, offset=0.5))


def _register(name: str, make: Callable[[Axis, DType], Filter], *, skips_equal_sizes: bool = True) -> None:
    def undo(gradient: Value, dim: int, axis: Axis) -> Value:
        if axis.size == axis.count and (skips_equal_sizes or axis.factor in (None, 1)):
            return gradient
        return _transposed(gradient, dim, axis, make(axis, gradient.dtype))

    @lowers(getattr(aten, f"{name}_backward"))
    def backward(gradient: Value, _output_size: object, _input_size: object, corners: bool, *scales: Any) -> Value:
        return _along_each_axis(gradient, corners, scales, undo)


for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    _register(_name, functools.partial(resize.interpolation_filter, cubic=False))
_register("upsample_bicubic2d", functools.partial(resize.interpolation_filter, cubic=True), skips_equal_sizes=False)
for _name, _make in resize.ANTIALIASING.items():
    _register(_name, _make)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward, linear=True)
def replication_pad_backward(gradient: Value, x: Value, pad: Sequence[Index]) -> Value:
    def summed(gradient: Value, dim: int, before: Index) -> Value:
        size, count = x.shape[dim], gradient.shape[dim]

        def edge(at: Position) -> Scalar:
            inner = ops.where(ops.less(at[dim], size), clamp(at[dim] + before, 0, count), count)
            return ops.where(ops.less(0, at[dim]), inner, 0)

        return over_ranges("add", gradient, dim, Value(replaced((1,) * x.rank, dim, size + 1), DType.I32, edge))

    for dim, before in zip(reversed(range(x.rank)), pad[::2], strict=False):
        gradient = settle(summed(gradient, dim, before))
    return gradient
