"""Reading an image at coordinates that are data: one expression, whatever the mode."""

from collections.abc import Sequence
from enum import IntEnum

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import maximum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import result
from pumice.lowering.core.functions import absolute, floor, round_to_even, trunc
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value
from pumice.lowering.ops.resize import blended, cubic_weights, linear_weights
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


def _reflected(x: Scalar, size: Index, align_corners: bool) -> Scalar:
    edge = 0.0 if align_corners else 0.5
    period = ops.scalar(maximum(2 * (size - align_corners), 1), x.dtype)
    distance = absolute(x + edge)
    within = distance - trunc(distance / period) * period
    return ops.minimum(within, period - within) - edge


def _clipped(x: Scalar, size: Index, *, nan_first: bool) -> Scalar:
    last = ops.scalar(size - 1, x.dtype)
    if nan_first:
        return ops.where(x > 0, ops.where(x < last, x, last), 0)
    return ops.where(x < last, ops.where(x > 0, x, 0), last)


def _inside(pixel: Scalar, size: Index) -> Scalar:
    return (pixel >= 0) & (pixel < size)


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(x: Value, grid: Value, mode: int, outside: int, align_corners: bool) -> Value:
    """Coordinates that are not finite give what PyTorch's CPU kernels do, which differs for images and volumes."""
    x = x.widened()
    sizes, is_image = x.shape[2:], x.rank == 4

    def brought_in(place: Scalar, size: Index) -> Scalar:
        if outside == _Outside.REFLECTION:
            place = _reflected(place, size, align_corners)
        return place if outside == _Outside.ZEROS else _clipped(place, size, nan_first=is_image)

    def taps(coordinate: Scalar, size: Index) -> list[tuple[Scalar, Scalar]]:
        """The pixels along one axis, as whole floats, and their weights."""
        place = _in_pixels(coordinate, size, align_corners)
        if mode == _Mode.NEAREST:
            return [(round_to_even(brought_in(place, size)), ops.const(1, x.dtype))]
        if mode == _Mode.CUBIC:
            first = floor(place)
            return [(brought_in(first + tap, size), w) for tap, w in enumerate(cubic_weights(place - first), -1)]
        place = brought_in(place, size)
        first = floor(place)
        pair = zip((first, first + 1.0), linear_weights(place - first), strict=True)
        return [(pixel, weight if is_image else ops.where(_inside(pixel, size), weight, 0)) for pixel, weight in pair]

    def element(at: Position) -> Scalar:
        def read(places: Sequence[Scalar]) -> Scalar:
            inside = list(map(_inside, places, sizes))
            pixel = (ops.cast(ops.where(ok, place, 0), DType.I32) for ok, place in zip(inside, places, strict=True))
            return ops.where(ops.all_of(inside), x[*at[:2], *map(ops.to_index, pixel, sizes)], 0)

        coordinates = (ops.cast(grid[at[0], *at[2:], axis], x.dtype) for axis in reversed(range(len(sizes))))
        return blended(list(map(taps, coordinates, sizes)), read)

    return Value(result().shape, x.dtype, element)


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
