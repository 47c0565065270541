"""Pools of any rank. Plain, adaptive and fractional ones differ only in where each output's window lies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, flatten, unflatten
from pumice.ir.index import INT32_MAX, Index, product
from pumice.ir.index_ranges import maximum, minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import require, result
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window, per_axis
from pumice.lowering.core.value import Declined, Position, Value, generate
from pumice.plan.dtypes import DType


@dataclass(frozen=True)
class _Span:
    """One output's window along one axis: `taps` places from `start`, of which those in 0 .. stop - 1 count."""

    start: Index
    stop: Index
    taps: Index
    dilation: Index = 1


_Windows = Callable[[Position], list[_Span]]


def _tap(x: Value, at: Position, spans: Sequence[_Span], taps: Position) -> tuple[Position, Scalar, Scalar]:
    """Where a tap lies, whether it counts, and what is there."""
    place = tuple(span.start + tap * span.dilation for span, tap in zip(spans, taps, strict=True))
    counts = ops.all_of([ops.within(i, span.stop) for i, span in zip(place, spans, strict=True)])
    return place, counts, ops.cast(x[at[: -len(spans)] + place], ops.computed_in(x.dtype))


def _largest(x: Value, windows: _Windows) -> tuple[Value, Value]:
    lowest = ops.cast(ops.identity("max", x.dtype), ops.computed_in(x.dtype))

    def value(at: Position) -> Scalar:
        spans = windows(at)
        return over_window("max", [s.taps for s in spans], lambda t: ops.where(*_tap(x, at, spans, t)[1:], lowest))

    def offset(at: Position) -> Scalar:
        """Of the first of equals, or of the last NaN."""
        spans = windows(at)
        taps = [span.taps for span in spans]

        def step(tap: Index, state: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
            best, found = state
            place, counts, element = _tap(x, at, spans, unflatten(tap, taps))
            wins = counts & ((element > best) | ops.isnan(element) | (found < 0))
            return ops.where(wins, element, best), ops.where(wins, flatten(place, x.shape[-len(spans) :]), found)

        return ops.fold(product(taps), (lowest, ops.const(-1, DType.I32)), step)[1]

    return generate(result().shape, x.dtype, value), generate(result().shape, DType.I64, offset)


def _average(x: Value, windows: _Windows, divisor: Callable[[list[_Span]], Index]) -> Value:
    def element(at: Position) -> Scalar:
        spans = windows(at)
        total = over_window("add", [s.taps for s in spans], lambda t: ops.where(*_tap(x, at, spans, t)[1:], 0))
        return total / divisor(spans)

    return generate(result().shape, x.dtype, element)


def _covered(spans: Sequence[_Span]) -> Index:
    return product(minimum(span.start + span.taps, span.stop) - maximum(span.start, 0) for span in spans)


def _sliding(x: Value, axes: int, *settings: Sequence[Index] | Index) -> _Windows:
    kernel, stride, padding, dilation = (per_axis(values, axes) for values in settings)
    along = list(zip(x.shape[-axes:], kernel, stride or kernel, padding, dilation, strict=True))
    return lambda at: [_Span(i * s - p, n, k, d) for i, (n, k, s, p, d) in zip(at[-axes:], along, strict=True)]


def _adaptive(x: Value, axes: int) -> _Windows:
    along = [_shares(*sizes) for sizes in zip(x.shape[-axes:], result().shape[-axes:], strict=True)]
    return lambda at: [span(i) for span, i in zip(along, at[-axes:], strict=True)]


def _shares(size: Index, count: Index) -> Callable[[Index], _Span]:
    """Output i covers from floor(i * size / count) to ceil((i + 1) * size / count)."""
    if count in (0, 1):
        return lambda _: _Span(0, size, size)
    whole, rest = size // count, size % count
    if isinstance(rest, int) and isinstance(count, int):
        common = math.gcd(rest, count)
        if count * (rest // common) + count > INT32_MAX:
            raise Declined("has windows whose bounds need more than 32 bits")
        rest, count = rest // common, count // common
        taps = whole + ceil_div(rest + count - 1, count)
    else:
        require(count * count, INT32_MAX, "an adaptive pool of dynamic size has at most 46340 outputs along an axis")
        taps = whole + 2
    return lambda i: _Span(i * whole + i * rest // count, (i + 1) * whole + ceil_div((i + 1) * rest, count), taps)


def _fractional(x: Value, kernel: Sequence[Index], samples: Value, order: Sequence[int]) -> _Windows:
    """`order` says which of each plane's random samples shifts each axis."""
    axes, shape = len(order), result().shape
    samples = samples.to(ops.computed_in(x.dtype)).reshape((*x.shape[:-axes], axes))

    def rounded(value: Scalar) -> Scalar:
        return ops.cast(value, x.dtype)  # PyTorch places the windows in the input's own precision.

    def span(at: Position, axis: int, taps: Index) -> _Span:
        i, size, count = at[axis - axes], x.shape[axis - axes], shape[axis - axes]
        sample = rounded(samples[*at[:-axes], order[axis]])
        pitch = ops.scalar(size - taps, x.dtype) / ops.scalar(maximum(count - 1, 1), x.dtype)
        start = ops.cast((sample + i) * pitch, DType.I32) - ops.cast(sample * pitch, DType.I32)
        return _Span(ops.to_index(ops.where(ops.less(i, count - 1), start, size - taps), size), size, taps)

    return lambda at: [span(at, axis, taps) for axis, taps in enumerate(per_axis(kernel, axes))]


def _register(axes: int, plain_max: Any, plain_average: Any, adaptive_max: Any, adaptive_average: Any) -> None:
    @lowers(plain_max)
    def max_pool(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, _ceil: bool) -> tuple[Value, Value]:
        return _largest(x, _sliding(x, axes, kernel, stride, padding, dilation))

    @lowers(plain_average)
    def avg_pool(
        x: Value, kernel: Any, stride: Any, padding: Any, _ceil: bool, count_padding: bool, divisor: int | None
    ) -> Value:
        def padded(spans: list[_Span]) -> Index:
            """With ceil_mode a window can overhang even the padding, and that part never counts."""
            margins = zip(spans, per_axis(padding, axes), strict=True)
            return product(minimum(span.taps, span.stop + margin - span.start) for span, margin in margins)

        count = padded if count_padding else _covered
        return _average(x, _sliding(x, axes, kernel, stride, padding, 1), lambda spans: divisor or count(spans))

    @lowers(adaptive_max)
    def adaptive_max_pool(x: Value, _size: object) -> tuple[Value, Value]:
        return _largest(x, _adaptive(x, axes))

    @lowers(adaptive_average)
    def adaptive_avg_pool(x: Value, _size: object) -> Value:
        return _average(x, _adaptive(x, axes), _covered)


_register(2, aten.max_pool2d_with_indices, aten.avg_pool2d, aten.adaptive_max_pool2d, aten._adaptive_avg_pool2d)
_register(3, aten.max_pool3d_with_indices, aten.avg_pool3d, aten.adaptive_max_pool3d, aten._adaptive_avg_pool3d)


@lowers(aten.fractional_max_pool2d)
def fractional_max_pool2d(x: Value, kernel: Sequence[Index], _size: object, samples: Value) -> tuple[Value, Value]:
    return _largest(x, _fractional(x, kernel, samples, (1, 0)))


@lowers(aten.fractional_max_pool3d)
def fractional_max_pool3d(x: Value, kernel: Sequence[Index], _size: object, samples: Value) -> tuple[Value, Value]:
    return _largest(x, _fractional(x, kernel, samples, (0, 1, 2)))
