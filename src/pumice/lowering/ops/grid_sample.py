"""Reading an image at coordinates that are data: one expression, whatever the mode. And its gradients."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.index import Index, Shape, product
from pumice.ir.index_ranges import maximum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import result, settle
from pumice.lowering.core.functions import absolute, cases, floor, round_to_even, trunc
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate, replaced
from pumice.lowering.ops.grouped_reductions import Bins
from pumice.lowering.ops.resize import blended, cubic_slopes, cubic_weights, linear_weights
from pumice.plan.dtypes import DType


class _Mode(IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class _Outside(IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


def _in_pixels(coordinate: Scalar, size: Index, align_corners: bool) -> Scalar:
    """-1 and 1 are the centres of the end pixels, or else their outer edges."""
    scaled = (coordinate + 1.0) * (ops.scalar(size - align_corners, coordinate.dtype) * 0.5)
    return scaled if align_corners else scaled - 0.5


def _folded(x: Scalar, size: Index, align_corners: bool) -> tuple[Scalar, Scalar, float]:
    """Reflections repeat. Gives the distance from the start of a period, that from its end, and the edge."""
    edge = 0.0 if align_corners else 0.5
    period = ops.scalar(maximum(2 * (size - align_corners), 1), x.dtype)
    distance = absolute(x + edge)
    within = distance - trunc(distance / period) * period
    return within, period - within, edge


def _reflected(x: Scalar, size: Index, align_corners: bool) -> Scalar:
    within, rest, edge = _folded(x, size, align_corners)
    return ops.minimum(within, rest) - edge


def _is_mirrored(x: Scalar, size: Index, align_corners: bool) -> Scalar:
    within, rest, edge = _folded(x, size, align_corners)
    return (within > rest) ^ (x < -edge)


def _clipped(x: Scalar, size: Index, *, nan_first: bool) -> Scalar:
    last = ops.scalar(size - 1, x.dtype)
    if nan_first:
        return ops.where(x > 0, ops.where(x < last, x, last), 0)
    return ops.where(x < last, ops.where(x > 0, x, 0), last)


def _inside(pixel: Scalar, size: Index) -> Scalar:
    return (pixel >= 0) & (pixel < size)


_Taps = list[tuple[Scalar, Scalar]]
"""The pixels along one axis, as whole floats, and their weights."""


@dataclass(frozen=True)
class _Sampler:
    """Coordinates that are not finite give what PyTorch's CPU kernels do, which differs for images and volumes."""

    x: Value
    grid: Value
    mode: int
    outside: int
    align_corners: bool

    @property
    def sizes(self) -> Shape:
        return self.x.shape[2:]

    def _places(self, point: Position) -> Iterator[tuple[Scalar, Index]]:
        """Along each axis, where a point of the grid lies among the pixels, and how many those are."""
        for axis, size in enumerate(self.sizes, 1):
            coordinate = ops.cast(self.grid[*point, len(self.sizes) - axis], self.x.dtype)
            yield _in_pixels(coordinate, size, self.align_corners), size

    def _brought_in(self, place: Scalar, size: Index) -> Scalar:
        if self.outside == _Outside.REFLECTION:
            place = _reflected(place, size, self.align_corners)
        return place if self.outside == _Outside.ZEROS else _clipped(place, size, nan_first=self.x.rank == 4)

    def _taps(self, place: Scalar, size: Index) -> _Taps:
        if self.mode == _Mode.NEAREST:
            return [(round_to_even(self._brought_in(place, size)), ops.const(1, self.x.dtype))]
        if self.mode == _Mode.CUBIC:
            first = floor(place)
            return [(self._brought_in(first + tap, size), w) for tap, w in enumerate(cubic_weights(place - first), -1)]
        place = self._brought_in(place, size)
        first = floor(place)
        pair = zip((first, first + 1.0), linear_weights(place - first), strict=True)
        return [(pixel, w if self.x.rank == 4 else ops.where(_inside(pixel, size), w, 0)) for pixel, w in pair]

    def _slopes(self, place: Scalar, size: Index) -> list[Scalar]:
        """The derivatives of the weights by the grid's coordinate. One that was moved to an edge has none."""
        slope = ops.scalar(size - self.align_corners, place.dtype) * 0.5
        if self.mode == _Mode.NEAREST:
            return [ops.const(0, place.dtype)]
        if self.mode == _Mode.CUBIC:
            return [slope * x for x in cubic_slopes(place - floor(place))]
        if self.outside == _Outside.REFLECTION:
            slope = ops.where(_is_mirrored(place, size, self.align_corners), -slope, slope)
        if self.outside != _Outside.ZEROS:
            place = self._brought_in(place, size)
            slope = ops.where((place > 0) & (place < size - 1), slope, 0)
        return [-slope, slope]

    def taps(self, point: Position) -> list[_Taps]:
        return [self._taps(*along) for along in self._places(point)]

    def slopes(self, point: Position) -> list[list[Scalar]]:
        return [self._slopes(*along) for along in self._places(point)]

    def pixel(self, places: Sequence[Scalar]) -> tuple[list[Index], Scalar]:
        """With whether there is one."""
        inside = list(map(_inside, places, self.sizes))
        whole = (ops.cast(ops.where(ok, place, 0), DType.I32) for ok, place in zip(inside, places, strict=True))
        return list(map(ops.to_index, whole, self.sizes)), ops.all_of(inside)

    def sample(self, image: Index, channel: Index, taps: Sequence[_Taps]) -> Scalar:
        def read(places: Sequence[Scalar]) -> Scalar:
            pixel, exists = self.pixel(places)
            return ops.where(exists, self.x[image, channel, *pixel], 0)

        return blended(taps, read)


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(x: Value, grid: Value, mode: int, outside: int, align_corners: bool) -> Value:
    sampler = _Sampler(x.widened(), grid, mode, outside, align_corners)
    return Value(
        result().shape, sampler.x.dtype, lambda at: sampler.sample(at[0], at[1], sampler.taps((at[0], *at[2:])))
    )


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, aten._grid_sampler_2d_cpu_fallback_backward)
def grid_sample_backward(
    gradient: Value, x: Value, grid: Value, mode: int, outside: int, align_corners: bool, *_wanted: object
) -> tuple[Value, Value]:
    if gradient.numel == 0:
        return generate(x.shape, x.dtype, lambda _: 0), generate(grid.shape, grid.dtype, lambda _: 0)
    sampler = _Sampler(x.widened(), grid, mode, outside, align_corners)
    return _of_image(sampler, gradient.widened()), _of_grid(sampler, gradient.widened())


def _chosen(number: Index, choices: Sequence[Scalar]) -> Scalar:
    return cases(*((ops.less(number, n + 1), x) for n, x in enumerate(choices[:-1])), otherwise=choices[-1])


def _of_image(sampler: _Sampler, gradient: Value) -> Value:
    """Every tap of every point is sent to its pixel, which adds them up."""
    points, area = gradient.shape[2:], product(sampler.sizes)
    corners = [len(taps) for taps in sampler.taps((0,) * (len(points) + 1))]
    shape = (gradient.shape[0], 1, product((*points, *corners)))

    def tap(at: Position) -> list[list[Scalar]]:
        """For each axis, its pixel and its weight."""
        where = unflatten(at[2], (*points, *corners))
        along = zip(where[len(points) :], sampler.taps((at[0], *where[: len(points)])), strict=True)
        return [[_chosen(corner, choices) for choices in zip(*taps, strict=True)] for corner, taps in along]

    def slot(at: Position) -> Scalar:
        pixel, exists = sampler.pixel([place for place, _ in tap(at)])
        return ops.where(exists, flatten(pixel, sampler.sizes), area)

    weights = settle(Value(shape, gradient.dtype, lambda at: reduce(operator.mul, (w for _, w in tap(at)))))
    sent = Value(
        replaced(shape, 1, gradient.shape[1]),
        gradient.dtype,
        lambda at: gradient[*at[:2], *unflatten(at[2] // product(corners), points)] * weights[at],
    )
    bins = Bins(settle(Value(shape, DType.I32, slot), pinned=True), 2, area, sent.numel)
    return bins.reduced("add", sent).reshape(sampler.x.shape)


def _of_grid(sampler: _Sampler, gradient: Value) -> Value:
    def element(at: Position) -> Scalar:
        point, moved = at[:-1], len(sampler.sizes) - 1 - at[-1]
        taps = [
            [(pixel, ops.where(ops.eq(moved, axis), slope, w)) for (pixel, w), slope in zip(*along, strict=True)]
            for axis, along in enumerate(zip(sampler.taps(point), sampler.slopes(point), strict=True))
        ]
        channels = gradient.shape[1:2]
        return ops.reduce(
            "add", channels, lambda c: gradient[at[0], *c, *point[1:]] * sampler.sample(at[0], c[0], taps)
        )

    return Value(sampler.grid.shape, gradient.dtype, element)


@lowers(aten.affine_grid_generator)
def affine_grid(theta: Value, _size: Sequence[Index], align_corners: bool) -> Value:
    theta, shape = theta.widened(), result().shape

    def element(at: Position) -> Scalar:
        image, *place, row = at
        total = theta[image, row, len(place)]
        for column, (i, size) in enumerate(zip(reversed(place), reversed(shape[1:-1]), strict=True)):
            span = ops.scalar(maximum(size - align_corners, 1), theta.dtype)
            total += theta[image, row, column] * (ops.scalar(2 * i + 1 - size, theta.dtype) / span)
        return total

    return Value(shape, theta.dtype, element)
