"""The gradients of convolutions of any rank, as matrix products whose operands are gathered by index arithmetic."""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, round_up, unflatten
from pumice.ir.index import Index, Shape, product
from pumice.ir.index_ranges import hint
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import reduced
from pumice.lowering.core.builder import contract, current
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate
from pumice.lowering.ops.convolution import convolution
from pumice.lowering.ops.convolution_axes import Axis, axes_of

_FEW_CHANNELS = 8  # Fewer fill neither a matrix tile nor a wide load.
_TILE = 128  # The side of a product's tile, at its fastest.
_GRAIN, _SHORTEST_PART = 64, 512  # Of a product's depth.


@lowers(aten.convolution_backward.default)
def convolution_backward(
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_sizes: object,
    stride: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    transposed: bool,
    _output_padding: object,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Value | None]:
    """A transposed convolution is the gradient of an ordinary one, whose input and output have changed places."""
    image, made = (gradient, x) if transposed else (x, gradient)
    axes = axes_of(image.shape[2:], weight.shape[2:], stride, padding, dilation)

    def of_input() -> Value:
        return convolution(gradient, weight, None, stride, padding, dilation, not transposed, None, groups)

    def of_weight() -> Value:
        if image.numel == 0 or made.numel == 0:
            return generate(weight.shape, weight.dtype, lambda _: 0)
        return _of_weight(image, made, weight.shape, axes, groups)

    def of_bias() -> Value:
        return reduced("add", gradient, [0, *range(2, x.rank)]).reshape(gradient.shape[1:2])

    return [make() if want else None for make, want in zip((of_input, of_weight, of_bias), wanted, strict=True)]


def _is_depthwise(x: Value, groups: Index) -> bool:
    """Or nearly."""
    return groups != 1 and hint(x.shape[1] // groups) < _FEW_CHANNELS


def _of_weight(image: Value, made: Value, shape: Shape, axes: Sequence[Axis], groups: Index) -> Value:
    """Rows are output channels, columns are taps and input channels, and the depth is every output pixel."""
    outputs, inputs, kernel = shape[0] // groups, shape[1], shape[2:]
    pixels = (made.shape[0], *made.shape[2:])

    def met(pixel: Position, channel: Index, taps: Position) -> Scalar:
        place, inside = zip(*(a.source(i, 0, t) for a, i, t in zip(axes, pixel[1:], taps, strict=True)), strict=True)
        return ops.where(ops.all_of(inside), image[pixel[0], channel, *place], 0)

    if _is_depthwise(made, groups) and _is_depthwise(image, groups):
        wide = ops.computed_in(made.dtype)

        def directly(at: Position) -> Scalar:
            def term(pixel: Position) -> Scalar:
                other = met(pixel, at[0] // outputs * inputs + at[1], at[2:])
                return made.widened()[pixel[0], at[0], *pixel[1:]] * ops.cast(other, wide)

            return ops.reduce("add", pixels, term)

        return Value(shape, wide, directly)

    # Activations lie channels last. A few channels are an image as its caller laid it out, a plane after a plane.
    planar = hint(inputs) < _FEW_CHANNELS
    columns = (inputs, *kernel) if planar else (*kernel, inputs)
    parts, length = _parts(groups, outputs, product(columns), product(pixels))

    def left(batch: Position, row: Position, at: Position) -> Scalar:
        pixel = unflatten(number := batch[1] * length + at[0], pixels)
        return ops.where(ops.less(number, product(pixels)), made[pixel[0], batch[0] * outputs + row[0], *pixel[1:]], 0)

    def right(batch: Position, column: Position, at: Position) -> Scalar:
        channel, taps = (column[0], column[1:]) if planar else (column[-1], column[:-1])
        pixel = unflatten(number := batch[1] * length + at[0], pixels)
        return ops.where(ops.less(number, product(pixels)), met(pixel, batch[0] * inputs + channel, taps), 0)

    sums = reduced("add", contract((groups, parts), (outputs,), columns, (length,), left, right), [1])
    return sums.reindex(
        shape, lambda at: (at[0] // outputs, 0, at[0] % outputs, *(at[1:] if planar else (*at[2:], at[1])))
    )


def _parts(batch: Index, rows: Index, columns: Index, depth: Index) -> tuple[int, Index]:
    """A weight is too few tiles to fill a device, so its long depth is cut. Gives how many parts, and their length."""
    tiles = hint(batch * ceil_div(rows, _TILE) * ceil_div(columns, _TILE))
    most = max(min(2 * current().target.cores // max(tiles, 1), hint(depth) // _SHORTEST_PART), 1)
    if isinstance(depth, int):  # Parts that come out even need no test for the end.
        even = (parts for parts in range(most, most * 2 // 3, -1) if depth % (parts * _GRAIN) == 0)
        most = next(even, most)
    return (1, depth) if most == 1 else (most, round_up(ceil_div(depth, most), _GRAIN))
