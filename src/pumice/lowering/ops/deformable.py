"""torchvision's deformable convolution, whose taps are moved by offsets and weighed by a mask."""

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import contract, result, settle
from pumice.lowering.core.functions import floor
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Position, Value, generate


@lowers("torchvision.deform_conv2d.default")
def deform_conv2d(x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *settings: Index) -> Value:
    """The samples are written out once, since each takes four loads and a product reads it many times."""
    strides, paddings, dilations, (groups, offset_groups, masked) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    x, offsets, mask, shape = x.widened(), offsets.widened(), mask.widened(), result().shape
    (channels, *sizes), (outputs, inputs, *taps) = x.shape[1:], weight.shape
    pixels = (shape[0], *shape[2:])
    if 0 in shape:
        return generate(shape, x.dtype, lambda _: 0)

    def sample(at: Position) -> Scalar:
        image, *pixel, tap_y, tap_x, channel = at
        tap = flatten((channel // (channels // offset_groups), tap_y, tap_x), (offset_groups, *taps))
        corners = []
        for axis, (i, k, size) in enumerate(zip(pixel, (tap_y, tap_x), sizes, strict=True)):
            usual = ops.scalar(i * strides[axis] - paddings[axis] + k * dilations[axis], x.dtype)
            place = usual + offsets[image, 2 * tap + axis, *pixel]
            low, near = floor(place), (place > -1) & (place < size)
            pairs = (low, 1 - (place - low)), (low + 1, place - low)
            corners.append([(ops.to_index(j, size), near & (j >= 0) & (j < size), share) for j, share in pairs])
        terms = [
            ops.where(real_row & real_column, (dy * dx) * x[image, channel, row, column], 0)
            for row, real_row, dy in corners[0]
            for column, real_column, dx in corners[1]
        ]
        value = sum(terms[1:], terms[0])
        return mask[image, tap, *pixel] * value if masked else value

    samples = settle(Value((*pixels, *taps, channels), x.dtype, sample), pinned=True)
    filters, each = weight.laid_out((0, 2, 3, 1)), outputs // groups
    y = contract(
        (groups,),
        pixels,
        (each,),
        (*taps, inputs),
        lambda group, pixel, k: samples[*pixel, *k[:2], group[0] * inputs + k[2]],
        lambda group, output, k: filters[group[0] * each + output[0], k[2], *k[:2]],
    )
    return Value(
        shape, y.dtype, lambda at: y[at[1] // each, at[0], *at[2:], at[1] % each] + ops.cast(bias[at[1:2]], y.dtype)
    )
