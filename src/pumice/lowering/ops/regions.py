"""torchvision's pools over regions of interest. A box is (image, left, top, right, bottom), and is cut into bins.

In the position-sensitive forms each bin reads channels of its own. Coordinates stay floats until they are clamped.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.index_ranges import known_le
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import check, checked_index, current, result, settle
from pumice.lowering.core.functions import absolute, ceil, copysign, floor, trunc
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.sliding import over_window
from pumice.lowering.core.value import Position, Value, generate
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT

_USUAL_BIN = 32  # Pixels or samples. Work is estimated from this: a whole feature map for each bin would be absurd.

_Span = tuple[Scalar, Scalar]
"""The first whole number along one axis, and the one after the last."""


def _limited(x: Scalar, high: Operand) -> Scalar:
    """From 0 to `high`, with NaN as 0."""
    return ops.where(x > 0, ops.where(x < high, x, high), 0)


@dataclass(frozen=True)
class _Regions:
    features: Value
    boxes: Value
    scale: Operand
    sensitive: bool

    @functools.cached_property
    def _image(self) -> Callable[[Sequence[Index]], Index]:
        numbers = self.boxes.reindex(self.boxes.shape[:1], lambda at: (at[0], 0))
        return checked_index(numbers, self.features.shape[0], wrap=False)

    @property
    def sizes(self) -> Sequence[Index]:
        return self.features.shape[2:]

    def edges(self, box: Index, axis: int) -> tuple[Scalar, Scalar]:
        """In the features' pixels. Axis 0 is the height."""
        low, high = (self.boxes.widened()[box, column - axis] for column in (2, 4))
        scale = ops.scalar(self.scale, low.dtype)
        return low * scale, high * scale

    def channel(self, at: Position) -> Index:
        return flatten(at[1:], result().shape[1:]) if self.sensitive else at[1]

    def pixel(self, at: Position, place: Sequence[Scalar]) -> Scalar:
        return self.features.widened()[self._image(at[:1]), self.channel(at), *map(ops.to_index, place, self.sizes)]

    def over_bins(self, element: Callable[[Position], Scalar], dtype: DType | None = None) -> Value:
        shape, dtype = result().shape, dtype or ops.computed_in(self.features.dtype)
        if 0 in (*shape, *self.features.shape):
            return generate(shape, dtype, lambda _: 0)
        return settle(Value(shape, dtype, element), pinned=True)

    def channels(self) -> Value:
        return generate(result().shape, DType.I32, self.channel)

    def require_short_loops(self, spans: Callable[[Position], Sequence[_Span]], most: Index) -> None:
        if current().target.software and not known_le(most, SOFTWARE_LOOP_LIMIT - 1):
            boxes, _, *bins = result().shape
            areas = generate((boxes, 1, *bins), DType.I32, lambda at: _area(spans(at)))
            message = "a bin of {value} pixels needs a longer loop than a software Vulkan driver runs; use a GPU"
            check(areas, lambda area: area >= SOFTWARE_LOOP_LIMIT, message)


def _area(spans: Sequence[_Span]) -> Scalar:
    rows, columns = (ops.cast(_limited(end - first, 2.0**30), DType.I32) for first, end in spans)
    return rows * columns


def _scanned(
    spans: Sequence[_Span],
    initial: Sequence[Scalar],
    update: Callable[[Sequence[Scalar], Sequence[Scalar]], Sequence[Scalar]],
) -> Sequence[Scalar]:
    """A loop over a rectangle, row by row. `update` takes the place and the state."""
    (top, _), (left, right) = spans

    def step(_: Index, state: tuple[Scalar, ...]) -> Sequence[Scalar]:
        row, column, *rest = state
        more = column + 1 < right
        return ops.where(more, row, row + 1), ops.where(more, column + 1, left), *update((row, column), rest)

    return ops.fold(_USUAL_BIN, (top, left, *initial), step, ops.to_index(_area(spans), INT32_MAX))[2:]


@dataclass(frozen=True)
class _Samples:
    """Those of one bin along one axis, which are evenly spread."""

    start: Scalar
    length: Scalar
    count: Scalar
    size: Index

    def place(self, number: Scalar) -> Scalar:
        return self.start + (number + 0.5) * self.length / self.count

    @property
    def span(self) -> _Span:
        """With a few to spare, those that come near the features, however large the box."""
        spacing = self.length / self.count
        first = floor((-1 - self.start) / spacing) - 2
        end = ceil((ops.scalar(self.size, spacing.dtype) - self.start) / spacing) + 2
        count = _limited(self.count, math.inf)
        return _limited(first, count), _limited(end, count)


def _interpolated(regions: _Regions, at: Position, place: Sequence[Scalar]) -> Scalar:
    """Within a pixel of the edge a sample takes the edge's value, and further out it is zero."""
    near: Scalar = ops.TRUE
    taps = []
    for x, size in zip(place, regions.sizes, strict=True):
        near &= (x >= -1) & (x <= size)
        low = floor(inside := _limited(x, size - 1))
        taps.append(((low, 1 - (inside - low)), (low + 1, inside - low)))
    terms = [(dy * dx) * regions.pixel(at, (y, x)) for y, dy in taps[0] for x, dx in taps[1]]
    return ops.where(near, sum(terms[1:], terms[0]), 0)


def _aligned(regions: _Regions, ratio: int, aligned: bool) -> Value:
    """The mean of each bin's samples. Without a ratio, it has about one for each pixel."""
    bins = result().shape[2:]

    def samples(at: Position, axis: int) -> _Samples:
        low, high = (edge - 0.5 if aligned else edge for edge in regions.edges(at[0], axis))
        length = (high - low if aligned else ops.maximum(high - low, 1)) / bins[axis]
        count = ops.const(ratio, low.dtype) if ratio > 0 else ceil(length)
        return _Samples(low + ops.scalar(at[2 + axis], low.dtype) * length, length, count, regions.sizes[axis])

    def element(at: Position) -> Scalar:
        axes = samples(at, 0), samples(at, 1)
        count = axes[0].count * axes[1].count

        def sample(numbers: Sequence[Operand]) -> Scalar:
            place = [axis.place(ops.scalar(x, count.dtype)) for axis, x in zip(axes, numbers, strict=True)]
            return _interpolated(regions, at, place)

        if ratio > 0:
            return over_window("add", (ratio, ratio), sample) / count
        (total,) = _scanned([x.span for x in axes], [ops.const(0, count.dtype)], lambda x, sums: [sums[0] + sample(x)])
        return total / (count if regions.sensitive else ops.where(count > 1, count, 1))

    if ratio <= 0:  # Samples are over half a pixel apart.
        most = (2 * regions.sizes[0] + 8) * (2 * regions.sizes[1] + 8)
        regions.require_short_loops(lambda at: [samples(at, axis).span for axis in range(2)], most)
    return regions.over_bins(element)


def _pixels(regions: _Regions) -> Callable[[Position], Sequence[_Span]]:
    """Of each bin, once the box is rounded to whole pixels. Neighbouring bins may share some."""
    bins = result().shape[2:]

    def rounded(x: Scalar) -> Scalar:
        return trunc(x) + ops.where(absolute(x - trunc(x)) >= 0.5, copysign(1, x), 0)

    def span(at: Position, axis: int) -> _Span:
        low, high = map(rounded, regions.edges(at[0], axis))
        # The position-sensitive form leaves out the last pixel of the box, and that of the features too.
        length = ops.maximum(high - low + (not regions.sensitive), 1) / bins[axis]
        number, last = ops.scalar(at[2 + axis], low.dtype), regions.sizes[axis] - regions.sensitive
        return _limited(floor(number * length) + low, last), _limited(ceil((number + 1) * length) + low, last)

    def spans(at: Position) -> Sequence[_Span]:
        return span(at, 0), span(at, 1)

    regions.require_short_loops(spans, regions.sizes[0] * regions.sizes[1])
    return spans


@lowers("torchvision.roi_align.default")
def roi_align(
    x: Value, boxes: Value, scale: Operand, _height: Index, _width: Index, ratio: int, aligned: bool
) -> Value:
    return _aligned(_Regions(x, boxes, scale, sensitive=False), ratio, aligned)


@lowers("torchvision.ps_roi_align.default")
def ps_roi_align(x: Value, boxes: Value, scale: Operand, _height: Index, _width: Index, ratio: int) -> Sequence[Value]:
    regions = _Regions(x, boxes, scale, sensitive=True)
    return _aligned(regions, ratio, aligned=True), regions.channels()


@lowers("torchvision.roi_pool.default")
def roi_pool(x: Value, boxes: Value, scale: Operand, _height: Index, _width: Index) -> Sequence[Value]:
    """With the place of each maximum, or -1. NaN is never the maximum, and an empty bin gives zero."""
    regions = _Regions(x, boxes, scale, sensitive=False)
    spans = _pixels(regions)

    def found(number: int, at: Position) -> Scalar:
        def update(place: Sequence[Scalar], best: Sequence[Scalar]) -> Sequence[Scalar]:
            value = regions.pixel(at, place)
            row, column = (ops.cast(i, DType.I32) for i in place)
            offset = row * regions.sizes[1] + column
            return [ops.where(value > best[0], new, old) for new, old in zip((value, offset), best, strict=True)]

        least = ops.const(float(np.finfo(np.float32).min), ops.computed_in(x.dtype))
        return _scanned(spans(at), (ops.where(_area(spans(at)) > 0, least, 0), ops.const(-1, DType.I32)), update)[
            number
        ]

    return regions.over_bins(functools.partial(found, 0)), regions.over_bins(functools.partial(found, 1), DType.I32)


@lowers("torchvision.ps_roi_pool.default")
def ps_roi_pool(x: Value, boxes: Value, scale: Operand, _height: Index, _width: Index) -> Sequence[Value]:
    regions = _Regions(x, boxes, scale, sensitive=True)
    spans, dtype = _pixels(regions), ops.computed_in(x.dtype)

    def mean(at: Position) -> Scalar:
        (total,) = _scanned(spans(at), [ops.const(0, dtype)], lambda place, sums: [sums[0] + regions.pixel(at, place)])
        return total / ops.cast(ops.maximum(_area(spans(at)), 1), dtype)

    return regions.over_bins(mean), regions.channels()
