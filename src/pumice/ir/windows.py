"""Products that are convolutions, seen again as pixels, taps and channels.

A product's `Window` only says where to look. Passes cut and turn products freely, so whatever is made of one is first
proved from its operands' expressions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import MatMul
from pumice.ir.index import Index, Var, product, variables
from pumice.ir.index_ranges import minimum
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Scalar, walk
from pumice.plan.dtypes import DType


@dataclass(frozen=True)
class Axis:
    """Where it `slides`, the left operand depends only on `place * stride + tap * dilation`: a pixel's position."""

    place: Var
    tap: Var
    stride: int = 1
    dilation: int = 1
    slides: bool = False

    @property
    def reach(self) -> Index:
        """From a window's first pixel to its last."""
        return (self.tap.extent - 1) * self.dilation

    @property
    def pixels(self) -> Index:
        """With the padding."""
        return (self.place.extent - 1) * self.stride + self.reach + 1

    @property
    def position(self) -> Index:
        return self.place * self.stride + self.tap * self.dilation

    def reading(self, position: Index) -> dict[Var, Index]:
        """A place and a tap that read this pixel, if any do."""
        if self.stride == 1:
            tap = minimum(position // self.dilation, self.tap.extent - 1)
            return {self.place: position - tap * self.dilation, self.tap: tap}
        place = minimum(position // self.stride, self.place.extent - 1)
        return {self.place: place, self.tap: position - place * self.stride}


@dataclass(frozen=True)
class Convolution:
    """`pixel` and `weight` are a product's operands, with these variables for its row and its depth."""

    image: Var
    axes: tuple[Axis, ...]
    channel: Var
    pixel: Scalar
    weight: Scalar
    real: Scalar  # Whether a tap exists. Where it does not, the operand is zero and not `pixel`.

    def covering(self, axes: Sequence[Axis]) -> tuple[list[Var], dict[Var, Index], list[Index]]:
        """Axes for a copy of the pixels, which has each once where windows slide.

        Then the places and taps that fill the copy, and where in it a place and a tap find their pixel.
        """
        own: list[Var] = []
        filling: dict[Var, Index] = {}
        finding: list[Index] = []
        for axis in axes:
            if axis.slides:
                own.append(Var(axis.pixels))
                filling |= axis.reading(own[-1])
                finding.append(axis.position)
            else:
                own += axis.place, axis.tap
                finding += axis.place, axis.tap
        return own, filling, finding

    def folded(self, value: Scalar, row: Var, k: Var) -> Scalar:
        """In terms of a product's own variables again."""
        rows, depth = (self.image, *(x.place for x in self.axes)), (*(x.tap for x in self.axes), self.channel)
        pairs = (
            zip(own, unflatten(var, [x.extent for x in own]), strict=True) for var, own in ((row, rows), (k, depth))
        )
        return substitute(value, {var: index for pair in pairs for var, index in pair})


def as_convolution(node: MatMul) -> Convolution | None:
    window, row = node.window, node.axes[1]
    if window is None or (product(window.rows), product(window.depth)) != (row.extent, node.k.extent):
        return None
    rows, depth = variables(window.rows), variables(window.depth, "k")
    unfold = Rewriter({row: flatten(rows, window.rows), node.k: flatten(depth, window.depth)})
    pixel, real = _without_missing_taps(unfold(node.a), rows, depth[-1])
    settings = zip(rows[1:], depth[:-1], window.strides, window.dilations, strict=True)
    return Convolution(rows[0], tuple(_axis(pixel, *x) for x in settings), depth[-1], pixel, unfold(node.b), real)


def _without_missing_taps(pixel: Scalar, rows: Sequence[Var], channel: Var) -> tuple[Scalar, Scalar]:
    """Some phases of a transposed convolution have fewer than others."""
    masks = (x for x in walk(pixel) if x.dtype is DType.BOOL and x.free and x.free.isdisjoint((*rows, channel)))
    tests = [x for x in masks if isinstance(x, Apply) and x.op == "lt"]
    if any(substitute(pixel, {test: ops.FALSE}) is not ops.const(0, pixel.dtype) for test in tests):
        return pixel, ops.TRUE
    return (substitute(pixel, dict.fromkeys(tests, ops.TRUE)), ops.all_of(tests)) if tests else (pixel, ops.TRUE)


def _axis(pixel: Scalar, place: Var, tap: Var, stride: Index, dilation: Index) -> Axis:
    taps = tap.extent
    if not (isinstance(stride, int) and isinstance(dilation, int) and isinstance(taps, int)):
        return Axis(place, tap)
    stride, dilation = (x // math.gcd(stride, dilation) for x in (stride, dilation))  # The pixels between go unread.
    if taps <= stride or min(stride, dilation) > 1 or (isinstance(place.extent, int) and place.extent <= dilation):
        return Axis(place, tap)
    i, j = Var(place.extent - dilation), Var(taps - stride)
    later_place, later_tap = {place: i + dilation, tap: j}, {place: i, tap: j + stride}
    slides = substitute(pixel, later_place) is substitute(pixel, later_tap)
    return Axis(place, tap, stride, dilation, slides=True) if slides else Axis(place, tap)
