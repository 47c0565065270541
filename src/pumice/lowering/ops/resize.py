"""Resizing. Coordinates are worked out as PyTorch does, rounding for rounding, so that the same pixels are picked."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.index import Index, Shape
from pumice.ir.index_ranges import clamp, interval, maximum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import current, result, settle
from pumice.lowering.core.functions import absolute, floor, sin
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window
from pumice.lowering.core.value import Position, Value, generate, replaced
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature

T = TypeVar("T")

_SMALL_IMAGE = 128  # Up to this height plus width, PyTorch's nearest kernel ignores a scale factor near 1 or 2.
_CHECKED_SIZE = 1 << 16


@dataclass(frozen=True)
class Axis:
    """`size` inputs become `count` outputs. A scale factor, if there is one, places them instead of that ratio."""

    size: Index
    count: Index
    factor: float | None = None
    align_corners: bool = False

    def pitch(self, dtype: DType) -> Scalar:
        """The distance between outputs, in inputs."""
        if self.factor and not self.align_corners:
            return ops.const(1 / self.factor, dtype)
        size, count = (n - self.align_corners for n in (self.size, self.count))
        if isinstance(size, int) and isinstance(count, int):
            return ops.const(size / count if count else 0, dtype)
        return ops.where(ops.less(0, count), ops.scalar(size, dtype) / ops.scalar(count, dtype), 0)

    def coordinate(self, i: Index, dtype: DType) -> Scalar:
        place = ops.scalar(i, dtype)
        return self.pitch(dtype) * place if self.align_corners else self.pitch(dtype) * (place + 0.5) - 0.5

    def cell(self, coordinate: Scalar) -> tuple[Scalar, Scalar]:
        """The input at or before a coordinate, and how far past it that is."""
        first = ops.minimum(ops.cast(floor(coordinate), DType.I32), self.size - 1)
        return first, ops.minimum(coordinate - ops.cast(first, coordinate.dtype), 1.0)


def axes_between(given: Shape, made: Shape, align_corners: bool, scales: Sequence[Any]) -> list[Axis]:
    """`scales` is a factor for each axis or, from an operator's `vec` form, one list of them."""
    if len(scales) == 1 and not isinstance(scales[0], float):
        scales = scales[0] or [None] * (len(given) - 2)
    factors = (factor if isinstance(factor, float | int) and factor > 0 else None for factor in scales)
    return [Axis(*axis, align_corners) for axis in zip(given[2:], made[2:], factors, strict=True)]


def _axes(x: Value, align_corners: bool, scales: Sequence[Any]) -> list[Axis]:
    return axes_between(x.shape, result().shape, align_corners, scales)


def nearest_source(axis: Axis, i: Index, offset: float, dtype: DType) -> Index:
    if copies := whole_ratio(axis, offset):
        return i // copies
    return ops.to_index((ops.scalar(i, dtype) + offset) * axis.pitch(dtype), axis.size)


def _nearest(x: Value, axes: Sequence[Axis], offset: float) -> Value:
    source = functools.partial(nearest_source, offset=offset, dtype=DType.F64 if x.dtype is DType.F64 else DType.F32)
    return x.reindex(result().shape, lambda at: (*at[:2], *map(source, axes, at[2:])))


def whole_ratio(axis: Axis, offset: float) -> int | None:
    """How many outputs each input becomes, where integer division picks what float32 would. Then it is a view."""
    ratio = axis.count // axis.size
    if not isinstance(ratio, int) or axis.count != axis.size * ratio or axis.factor not in (None, ratio):
        return None
    if ratio & (ratio - 1) == 0:
        return ratio
    outputs = np.arange(min(interval(axis.count)[1], _CHECKED_SIZE))
    picked = np.floor((outputs + offset).astype(np.float32) * np.float32(1 / ratio))
    return ratio if len(outputs) < _CHECKED_SIZE and np.array_equal(picked, outputs // ratio) else None


@lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def nearest(x: Value, _size: object, *scales: Any) -> Value:
    axes = _axes(x, False, scales)
    if len(axes) == 2 and interval(axes[0].count + axes[1].count)[1] <= _SMALL_IMAGE:
        axes = [Axis(a.size, a.count) if a.count in (a.size, 2 * a.size) else a for a in axes]
    return _nearest(x, axes, 0.0)


@lowers(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)
def nearest_exact(x: Value, _size: object, *scales: Any) -> Value:
    return _nearest(x, _axes(x, False, scales), 0.5)


def linear_weights(t: Scalar) -> list[Scalar]:
    return [1.0 - t, t]


def cubic_weights(t: Scalar) -> list[Scalar]:
    """Of the four inputs around a point that lies `t` past the second."""
    a = -0.75
    return [_cubic_outer(t + 1.0, a), _cubic_inner(t, a), _cubic_inner(1.0 - t, a), _cubic_outer(2.0 - t, a)]


def cubic_slopes(t: Scalar) -> list[Scalar]:
    """The derivatives of `cubic_weights`."""
    a = -0.75

    def inner(x: Scalar) -> Scalar:
        return (3 * (a + 2) * x - 2 * (a + 3)) * x

    def outer(x: Scalar) -> Scalar:
        return (3 * a * x - 10 * a) * x + 8 * a

    return [outer(t + 1.0), inner(t), -inner(1.0 - t), -outer(2.0 - t)]


def _cubic_inner(x: Scalar, a: float) -> Scalar:
    return ((a + 2) * x - (a + 3)) * x * x + 1.0


def _cubic_outer(x: Scalar, a: float) -> Scalar:
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a


def blended(taps: Sequence[Sequence[tuple[T, Scalar]]], read: Callable[[tuple[T, ...]], Scalar]) -> Scalar:
    """The weighted sum over a grid of inputs, given each axis's inputs and weights. The last axis is summed first."""

    def along(chosen: tuple[T, ...]) -> Scalar:
        if len(chosen) == len(taps):
            return read(chosen)
        return functools.reduce(operator.add, (along((*chosen, i)) * weight for i, weight in taps[len(chosen)]))

    return along(())


def _neighbours(axis: Axis, i: Index, dtype: DType, *, cubic: bool) -> list[tuple[Index, Scalar]]:
    """The inputs that an output lies among, and their weights."""
    if axis.size == axis.count and (not cubic or axis.factor in (None, 1)):
        return [(i, ops.const(1, dtype))]
    coordinate = axis.coordinate(i, dtype)
    if not cubic:
        unchanged = ops.eq(axis.size, axis.count) if axis.factor and axis.factor < 2 else ops.FALSE
        coordinate = ops.where(unchanged, i, ops.maximum(coordinate, 0.0))
    first, t = axis.cell(coordinate)
    weights = enumerate(cubic_weights(t), -1) if cubic else enumerate(linear_weights(t))
    return [(ops.to_index(first + tap, axis.size), weight) for tap, weight in weights]


def _interpolated(x: Value, axes: Sequence[Axis], *, cubic: bool) -> Value:
    if x.dtype is DType.U8:
        return _filtered(x, axes, functools.partial(interpolation_filter, cubic=cubic))
    x = x.widened()

    def element(at: Position) -> Scalar:
        taps = [_neighbours(axis, i, x.dtype, cubic=cubic) for axis, i in zip(axes, at[2:], strict=True)]
        return blended(taps, lambda place: x[at[:2] + place])

    return Value(result().shape, x.dtype, element)


@lowers(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(x: Value, _size: object, align_corners: bool, *scales: Any) -> Value:
    return _interpolated(x, _axes(x, align_corners, scales), cubic=False)


@lowers(aten.upsample_bicubic2d)
def bicubic(x: Value, _size: object, align_corners: bool, *scales: Any) -> Value:
    return _interpolated(x, _axes(x, align_corners, scales), cubic=True)


@dataclass(frozen=True)
class Filter:
    """Output i is the sum over taps of weights[i, tap] * input[first(i) + tap]. Past the input, weights are zero."""

    first: Callable[[Index], Index]
    weights: Value


def interpolation_filter(axis: Axis, dtype: DType, *, cubic: bool) -> Filter:
    """Taps that fall off an edge are merged into the one on it, before any rounding."""
    neighbours = functools.partial(_neighbours, axis, dtype=dtype, cubic=cubic)

    def weight(at: Position) -> Scalar:
        found = neighbours(at[0])
        shares = (ops.where(ops.eq(i, found[0][0] + at[1]), share, 0) for i, share in found)
        return functools.reduce(operator.add, shares)

    return Filter(lambda i: neighbours(i)[0][0], settle(generate((axis.count, 4 if cubic else 2), dtype, weight)))


def _antialiasing_filter(axis: Axis, dtype: DType, *, radius: int, curve: Callable[[Scalar], Scalar]) -> Filter:
    """When shrinking, the curve is stretched to cover every input."""
    stretch = ops.maximum(axis.pitch(dtype), 1.0)
    if axis.factor and not axis.align_corners:
        reach: Index = math.ceil(radius / axis.factor)
    else:
        reach = ceil_div(radius * (axis.size - axis.align_corners), maximum(axis.count - axis.align_corners, 1))

    def centre(i: Index) -> Scalar:
        return axis.pitch(dtype) * (ops.scalar(i, dtype) + 0.5)

    def first(i: Index) -> Index:
        return ops.to_index(centre(i) - stretch * radius + 0.5, axis.size + 1)

    def weight(at: Position) -> Scalar:
        source, end = first(at[0]) + at[1], ops.to_index(centre(at[0]) + stretch * radius + 0.5, axis.size + 1)
        distance = absolute((ops.scalar(source, dtype) - centre(at[0]) + 0.5) * (1.0 / stretch))
        return ops.where(ops.less(source, end) & (distance < radius), curve(distance), 0)

    shape = (axis.count, 2 * maximum(reach, radius) + 1)
    raw = settle(generate(shape, dtype, weight))
    sums = settle(generate(shape[:1], dtype, lambda i: ops.reduce("add", shape[1:], lambda tap: raw[i + tap])))
    weights = generate(shape, dtype, lambda at: ops.where(ops.eq(sums[at[:1]], 0), 0, raw[at] / sums[at[:1]]))
    return Filter(first, settle(weights, pinned=True))


def _filtered(x: Value, axes: Sequence[Axis], make: Callable[[Axis, DType], Filter]) -> Value:
    """One pass for each axis that changes, the last axis first."""
    dtype = ops.computed_in(x.dtype)
    if x.dtype is DType.U8:
        # PyTorch rounds float64 weights to fixed point. From float32 ones, a rare pixel is one level off.
        dtype = DType.F64 if current().target.has(Feature.FLOAT64) else DType.F32
    for dim, axis in reversed(list(enumerate(axes, 2))):
        if axis.size != axis.count:
            x = settle(_filtered_along(x, dim, make(axis, dtype)))
    return x


def _filtered_along(x: Value, dim: int, window: Filter) -> Value:
    count, taps = window.weights.shape
    shape = replaced(x.shape, dim, count)

    def summed(weights: Value, at: Position) -> Scalar:
        def term(tap: Position) -> Scalar:
            weight = weights[at[dim], *tap]
            source = replaced(at, dim, clamp(window.first(at[dim]) + tap[0], 0, x.shape[dim] - 1))
            # Spare taps must not turn an infinite neighbour into NaN.
            return ops.where(ops.eq(weight, 0), 0, ops.cast(x[source], weight.dtype) * weight)

        return over_window("add", (taps,), term)

    if x.dtype is not DType.U8:
        return Value(shape, window.weights.dtype, functools.partial(summed, window.weights))
    fixed, bits = _fixed_point(window.weights)

    def level(at: Position) -> Scalar:
        rounded = (summed(fixed, at) + (ops.const(1, DType.I32) << (bits[()] - 1))) >> bits[()]
        return ops.minimum(ops.maximum(rounded, 0), 255)

    return generate(shape, DType.U8, level)


def _fixed_point(weights: Value) -> tuple[Value, Value]:
    """As Pillow and PyTorch scale them: by as many bits, up to 22, as keep the largest weight in an int16."""
    largest = settle(generate((), weights.dtype, lambda _: ops.reduce("max", weights.shape, weights.at)))
    fits = (ops.cast(largest[()] * 2.0**bits + 0.5 < 2.0**15, DType.I32) for bits in range(1, 23))
    count = functools.reduce(operator.add, fits)
    bits = settle(generate((), DType.I32, lambda _: count), pinned=True)

    def rounded(at: Position) -> Scalar:
        scaled = weights[at] * ops.cast(ops.const(1, DType.I32) << bits[()], weights.dtype)
        return ops.where(scaled < 0, scaled - 0.5, scaled + 0.5)

    return settle(generate(weights.shape, DType.I32, rounded), pinned=True), bits


def _sinc(x: Scalar) -> Scalar:
    return ops.where(ops.eq(x, 0), 1, sin(x * math.pi) / (x * math.pi))


_CURVES: dict[str, tuple[int, Callable[[Scalar], Scalar]]] = {
    "_upsample_bilinear2d_aa": (1, lambda x: 1.0 - x),
    "_upsample_bicubic2d_aa": (2, lambda x: ops.where(x < 1, _cubic_inner(x, -0.5), _cubic_outer(x, -0.5))),
    "_upsample_lanczos2d_aa": (3, lambda x: _sinc(x) * _sinc(x / 3.0)),
}
ANTIALIASING = {
    name: functools.partial(_antialiasing_filter, radius=radius, curve=curve)
    for name, (radius, curve) in _CURVES.items()
    if hasattr(torch.ops.aten, name)  # Lanczos is newer than the oldest PyTorch that Pumice supports.
}


def _register_antialiased(name: str) -> None:
    @lowers(getattr(aten, name))
    def antialiased(x: Value, _size: object, align_corners: bool, *scales: Any) -> Value:
        return _filtered(x, _axes(x, align_corners, scales), ANTIALIASING[name])


for _name in ANTIALIASING:
    _register_antialiased(_name)
