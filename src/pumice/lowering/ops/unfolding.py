"""An image cut into the patches that a convolution's window would meet, and such patches added up again."""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.index import Index, Shape
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import result
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window
from pumice.lowering.core.value import Position, Value, generate
from pumice.lowering.ops.convolution_axes import Axis, axes_of


def _sliding(
    sizes: Shape, kernel: Sequence[Index], dilation: Sequence[Index], padding: Sequence[Index], stride: Sequence[Index]
) -> tuple[Sequence[Axis], Shape]:
    """The two axes of an image that is cut into patches, and the number of patches along each."""
    axes = axes_of(sizes, kernel, stride, padding, dilation)
    return axes, tuple((a.size + 2 * a.padding - a.dilation * (a.kernel - 1) - 1) // a.stride + 1 for a in axes)


@lowers(aten.im2col.default, linear=True)
def im2col(x: Value, *settings: Sequence[Index]) -> Value:
    axes, counts = _sliding(x.shape[-2:], *settings)

    def element(at: Position) -> Scalar:
        channel, *taps = unflatten(at[-2], (x.shape[-3], *(axis.kernel for axis in axes)))
        steps = unflatten(at[-1], counts)
        (row, has_row), (column, has_column) = (a.source(i, 0, t) for a, i, t in zip(axes, steps, taps, strict=True))
        return ops.where(has_row & has_column, x[*at[:-2], channel, row, column], 0)

    return Value(result().shape, x.dtype, element)


@lowers(aten.col2im.default, linear=True)
def col2im(x: Value, _size: object, *settings: Sequence[Index]) -> Value:
    """Each pixel gathers from the patches that cover it, as in a transposed convolution."""
    shape = result().shape
    sliding, counts = _sliding(shape[-2:], *settings)
    axes = [Axis(n, a.kernel, a.stride, a.padding, a.dilation, True) for a, n in zip(sliding, counts, strict=True)]
    patches = x.reshape((*shape[:-2], *(axis.kernel for axis in axes), *counts))

    def element(at: Position) -> Scalar:
        def term(taps: Position) -> Scalar:
            along = list(zip(axes, at[-2:], taps, strict=True))
            kernel = [axis.weight_tap(i % axis.phases, tap) for axis, i, tap in along]
            (row, has_row), (column, has_column) = (a.source(i // a.phases, i % a.phases, t) for a, i, t in along)
            return ops.where(has_row & has_column, patches[*at[:-2], *kernel, row, column], 0)

        return over_window("add", [axis.taps for axis in axes], term)

    return generate(shape, x.dtype, element)
