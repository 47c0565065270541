"""Padding, which like any view is index arithmetic. A negative margin crops."""

from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import clamp, maximum, minimum
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import require, result
from pumice.lowering.core.registry import aten, lowers, lowers_complex
from pumice.lowering.core.value import Complex, Position, Value, generate

_Source = Callable[[Index, Index, Index, Index], Index]


def _margins(x: Value, pad: Sequence[Index]) -> list[tuple[Index, Index]]:
    """Before and after each axis. PyTorch lists them from the last axis backwards."""
    given = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.rank - len(given)) + given[::-1]


@lowers(aten.constant_pad_nd)
def constant_pad(x: Value, pad: Sequence[Index], fill: Operand) -> Value:
    margins = _margins(x, pad)

    def element(at: Position) -> Scalar:
        source = [i - before for i, (before, _) in zip(at, margins, strict=True)]
        inside = ops.all_of([ops.within(i, size) for i, size in zip(source, x.shape, strict=True)])
        return ops.where(inside, x[source], ops.scalar(fill, x.dtype))

    return generate(result().shape, x.dtype, element if x.numel != 0 else lambda _: fill)


@lowers_complex(aten.constant_pad_nd)
def complex_constant_pad(x: Complex, pad: Sequence[Index], fill: complex) -> Complex:
    return Complex(constant_pad(x.real, pad, fill.real), constant_pad(x.imag, pad, fill.imag))


def _extended(x: Value, pad: Sequence[Index], source: _Source) -> Value:
    """`source(i, size, before, after)` brings a position that may lie outside the input back into it."""
    along = list(zip(x.shape, _margins(x, pad), strict=True))

    def position(at: Position) -> list[Index]:
        return [i if m == (0, 0) else source(i - m[0], n, *m) for i, (n, m) in zip(at, along, strict=True)]

    return x.reindex(result().shape, position)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, linear=True)
def reflection_pad(x: Value, pad: Sequence[Index]) -> Value:
    for size, margins in zip(x.shape, _margins(x, pad), strict=True):
        if margins != (0, 0):
            require(maximum(*margins) + 1, size, "reflection padding must be smaller than the axis that it pads")
    return _extended(x, pad, lambda i, size, *_: minimum(maximum(i, -i), 2 * (size - 1) - i))


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, linear=True)
def replication_pad(x: Value, pad: Sequence[Index]) -> Value:
    return _extended(x, pad, lambda i, size, *_: clamp(i, 0, size - 1))


def circular_pad(x: Value, pad: Sequence[Index]) -> Value:
    def source(i: Index, size: Index, before: Index, after: Index) -> Index:
        first, end = maximum(-before, 0), size - maximum(-after, 0)  # What wraps around is what cropping leaves.
        return first + (i - first) % maximum(end - first, 1)

    return _extended(x, pad, source)


@lowers(aten.pad.default)
def pad_(x: Value, pad: Sequence[Index], mode: str, fill: Operand | None) -> Value:
    """Kept whole because PyTorch says circular padding as a chain of copies."""
    if mode == "constant":
        return constant_pad(x, pad, 0 if fill is None else fill)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](x, pad)


@lowers_complex(aten.pad.default)
def complex_pad(x: Complex, pad: Sequence[Index], mode: str, fill: Operand | None) -> Complex:
    return Complex(pad_(x.real, pad, mode, fill), pad_(x.imag, pad, mode, None))
