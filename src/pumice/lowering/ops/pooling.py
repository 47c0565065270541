"""Pools of any rank, and their gradients. Plain, adaptive and fractional ones differ only in where windows lie."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, flatten, unflatten
from pumice.ir.index import INT32_MAX, Index, Shape, product
from pumice.ir.index_ranges import hint, known_le, maximum, minimum
from pumice.ir.scalar import ReduceKind, Scalar
from pumice.lowering.core.builder import current, require, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window, per_axis
from pumice.lowering.core.value import Declined, Position, Value, generate
from pumice.lowering.ops.scatter import scatter_add
from pumice.plan.dtypes import DType

_STORING = 16  # Taps that take as long as an element's trip through memory.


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


def _clipped(x: Value, spans: Sequence[_Span]) -> list[_Span]:
    """A window may be far longer than its axis, as when a model asks for a global pool in that way."""
    return [
        _Span(maximum(span.start, 0), minimum(span.start + span.taps, span.stop), size)
        if span.dilation == 1 and known_le(2 * size, span.taps)
        else span
        for span, size in zip(spans, x.shape[-len(spans) :], strict=True)
    ]


def _nothing(kind: ReduceKind, x: Value) -> Scalar:
    return ops.cast(ops.identity(kind, x.dtype), ops.computed_in(x.dtype))


def _pooled(kind: ReduceKind, x: Value, windows: _Windows) -> Value:
    """Large windows that overlap share their rows, which are then pooled first."""
    shape, nothing = result().shape, _nothing(kind, x)

    def over(source: Value, shape: Shape, windows: _Windows) -> Value:
        def element(at: Position) -> Scalar:
            spans = _clipped(source, windows(at))
            taps = [span.taps for span in spans]
            return over_window(kind, taps, lambda tap: ops.where(*_tap(source, at, spans, tap)[1:], nothing))

        return Value(shape, nothing.dtype, element)

    *others, last = (hint(span.taps) for span in _clipped(x, windows((0,) * len(shape))))
    of_rows, target = (*x.shape[:-1], shape[-1]), current().target
    whole = hint(product(shape)) * math.prod(others) * last
    in_turn = hint(product(of_rows)) * (last + _STORING) + whole // max(last, 1)
    if whole < 2 * in_turn + target.core.dispatch_work * target.cores:
        return over(x, shape, windows)
    rows = settle(over(x, of_rows, lambda at: windows(at)[-1:]), pinned=True)
    return over(rows, shape, lambda at: [*windows(at)[:-1], _Span(at[-1], shape[-1], 1)])


def _largest(x: Value, windows: _Windows) -> tuple[Value, Value]:
    def offset(at: Position) -> Scalar:
        """Of the first of equals, or of the last NaN."""
        spans = _clipped(x, windows(at))
        taps = [span.taps for span in spans]

        def step(tap: Index, state: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
            best, found = state
            place, counts, element = _tap(x, at, spans, unflatten(tap, taps))
            wins = counts & ((element > best) | ops.isnan(element) | (found < 0))
            return ops.where(wins, element, best), ops.where(wins, flatten(place, x.shape[-len(spans) :]), found)

        return ops.fold(product(taps), (_nothing("max", x), ops.const(-1, DType.I32)), step)[1]

    return generate(result().shape, x.dtype, _pooled("max", x, windows).at), generate(result().shape, DType.I64, offset)


def _average(x: Value, windows: _Windows, divisor: Callable[[list[_Span]], Index]) -> Value:
    totals = _pooled("add", x, windows)
    return generate(result().shape, x.dtype, lambda at: totals[at] / divisor(windows(at)))


def _covered(spans: Sequence[_Span]) -> Index:
    return product(minimum(span.start + span.taps, span.stop) - maximum(span.start, 0) for span in spans)


def _divisor(padding: Sequence[Index], count_padding: bool, given: int | None) -> Callable[[list[_Span]], Index]:
    def padded(spans: list[_Span]) -> Index:
        """With ceil_mode a window can overhang even the padding, and that part never counts."""
        margins = zip(spans, per_axis(padding, len(spans)), strict=True)
        return product(minimum(span.taps, span.stop + margin - span.start) for span, margin in margins)

    return lambda spans: given or (padded if count_padding else _covered)(spans)


def _sliding(x: Value, axes: int, *settings: Sequence[Index] | Index) -> _Windows:
    kernel, stride, padding, dilation = (per_axis(values, axes) for values in settings)
    along = list(zip(x.shape[-axes:], kernel, stride or kernel, padding, dilation, strict=True))
    return lambda at: [_Span(i * s - p, n, k, d) for i, (n, k, s, p, d) in zip(at[-axes:], along, strict=True)]


def _adaptive(x: Value, axes: int, pooled: Shape) -> _Windows:
    along = [_shares(*sizes) for sizes in zip(x.shape[-axes:], pooled[-axes:], strict=True)]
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
        return _average(x, _sliding(x, axes, kernel, stride, padding, 1), _divisor(padding, count_padding, divisor))

    @lowers(adaptive_max)
    def adaptive_max_pool(x: Value, _size: object) -> tuple[Value, Value]:
        return _largest(x, _adaptive(x, axes, result().shape))

    @lowers(adaptive_average)
    def adaptive_avg_pool(x: Value, _size: object) -> Value:
        return _average(x, _adaptive(x, axes, result().shape), _covered)


_register(2, aten.max_pool2d_with_indices, aten.avg_pool2d, aten.adaptive_max_pool2d, aten._adaptive_avg_pool2d)
_register(3, aten.max_pool3d_with_indices, aten.avg_pool3d, aten.adaptive_max_pool3d, aten._adaptive_avg_pool3d)


@lowers(aten.fractional_max_pool2d)
def fractional_max_pool2d(x: Value, kernel: Sequence[Index], _size: object, samples: Value) -> tuple[Value, Value]:
    return _largest(x, _fractional(x, kernel, samples, (1, 0)))


@lowers(aten.fractional_max_pool3d)
def fractional_max_pool3d(x: Value, kernel: Sequence[Index], _size: object, samples: Value) -> tuple[Value, Value]:
    return _largest(x, _fractional(x, kernel, samples, (0, 1, 2)))


# Gradients. Each input gathers from the few outputs whose windows can cover it.

_Reach = tuple[Callable[[Index], Index], Index]
"""Along one axis: the last output that can cover an input, and how many up to that one can."""


def _sliding_reach(axes: int, *settings: Sequence[Index] | Index) -> list[_Reach]:
    def reach(kernel: Index, stride: Index, padding: Index, dilation: Index) -> _Reach:
        return lambda i: (i + padding) // stride, ceil_div((kernel - 1) * dilation + 1, stride)

    kernel, stride, padding, dilation = (per_axis(values, axes) for values in settings)
    return list(map(reach, kernel, stride or kernel, padding, dilation))


def _adaptive_reach(axes: int, x: Value, gradient: Value) -> list[_Reach]:
    def reach(size: Index, count: Index) -> _Reach:
        if size % count == 0:
            return lambda i: i // (size // count), 1
        require(size * (count + 1), INT32_MAX, "an adaptive pool's gradient has windows that need more than 32 bits")
        return lambda i: ((i + 1) * count - 1) // size, ceil_div(count, size) + 1

    return list(map(reach, x.shape[-axes:], gradient.shape[-axes:])) if gradient.numel != 0 else []


def _gathered(gradient: Value, reach: Sequence[_Reach], part: Callable[[Position, Position, Scalar], Scalar]) -> Value:
    """`part(input, output, gradient)` is what an input gets of an output's gradient."""
    axes, gradient = len(reach), gradient.widened()

    def element(at: Position) -> Scalar:
        def term(back: Position) -> Scalar:
            output = (*at[:-axes], *(last(i) - n for (last, _), i, n in zip(reach, at[-axes:], back, strict=True)))
            exists = ops.all_of(list(map(ops.within, output[-axes:], gradient.shape[-axes:])))
            return ops.where(exists, part(at, output, gradient[output]), 0)

        return over_window("add", [count for _, count in reach], term)

    return generate(result().shape, gradient.dtype, element if gradient.numel != 0 else lambda _: 0)


def _of_largest(gradient: Value, offsets: Value, reach: Sequence[_Reach]) -> Value:
    def part(at: Position, output: Position, whole: Scalar) -> Scalar:
        own = flatten(at[-len(reach) :], result().shape[-len(reach) :])
        return ops.where(ops.eq(ops.cast(offsets[output], DType.I32), own), whole, 0)

    return _gathered(gradient, reach, part)


def _of_average(
    gradient: Value, windows: _Windows, divisor: Callable[[list[_Span]], Index], reach: Sequence[_Reach]
) -> Value:
    def part(at: Position, output: Position, whole: Scalar) -> Scalar:
        spans = windows(output)
        along = zip(at[-len(spans) :], spans, strict=True)
        covered = ops.all_of([ops.within(i - span.start, span.taps) & ops.less(i, span.stop) for i, span in along])
        return ops.where(covered, whole / divisor(spans), 0)

    return _gathered(gradient, reach, part)


def _register_gradients(axes: int) -> None:
    def backward_of(name: str) -> Any:
        return getattr(aten, name.format(axes) + "_backward").default

    @lowers(backward_of("max_pool{}d_with_indices"))
    def max_pool(gradient: Value, _x: Value, *settings: Any) -> Value:
        *window, _ceil, offsets = settings
        return _of_largest(gradient, offsets, _sliding_reach(axes, *window))

    @lowers(backward_of("avg_pool{}d"))
    def avg_pool(gradient: Value, x: Value, *settings: Any) -> Value:
        *window, _ceil, count_padding, given = settings
        divisor = _divisor(window[-1], count_padding, given)
        return _of_average(gradient, _sliding(x, axes, *window, 1), divisor, _sliding_reach(axes, *window, 1))

    @lowers(backward_of("adaptive_max_pool{}d"))
    def adaptive_max_pool(gradient: Value, x: Value, offsets: Value) -> Value:
        return _of_largest(gradient, offsets, _adaptive_reach(axes, x, gradient))

    @lowers(backward_of("_adaptive_avg_pool{}d"))
    def adaptive_avg_pool(gradient: Value, x: Value) -> Value:
        return _of_average(gradient, _adaptive(x, axes, gradient.shape), _covered, _adaptive_reach(axes, x, gradient))

    @lowers(backward_of("fractional_max_pool{}d"))
    def fractional_max_pool(gradient: Value, x: Value, _kernel: object, _size: object, offsets: Value) -> Value:
        """It is not told where the windows were."""
        zeros = generate((*x.shape[:-axes], product(x.shape[-axes:])), x.dtype, lambda _: 0)
        flat = (*x.shape[:-axes], product(gradient.shape[-axes:]))
        return scatter_add(zeros, -1, offsets.reshape(flat), gradient.reshape(flat)).reshape(x.shape)


_register_gradients(2)
_register_gradients(3)
