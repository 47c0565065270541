"""Fourier transforms, as matrix products.

A short transform is one product with a constant matrix that gives the real and imaginary parts together. A long one
is factored into such products, as by Cooley and Tukey. Here a tensor's last axis holds its parts: one if it is real,
and two if it is complex.
"""

import math
from collections.abc import Sequence

import torch

from pumice.ir import ops
from pumice.ir.index import Index, product
from pumice.ir.index_ranges import minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import contract, require, result, settle
from pumice.lowering.core.registry import aten, lowers_complex
from pumice.lowering.core.value import Complex, Declined, Position, Value, constant, generate, replaced, torch_dtype
from pumice.lowering.ops.complex import view_as_complex, view_as_real
from pumice.plan.dtypes import DType
from pumice.weights.recipes import literal

_ONE_PRODUCT = 512  # Up to this length, factoring saves less than its second dispatch costs.
_LONGEST_UNFACTORED = 46340  # The product of two positions must fit 32 bits.


@lowers_complex(aten._fft_c2c)
def complex_to_complex(z: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    x = view_as_real(z).widened()
    for dim in dims:
        x = _along(x, dim, z.shape[dim], z.shape[dim], -1 if forward else 1)
    return view_as_complex(_normalized(x, [z.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_r2c)
def real_to_complex(signal: Value, dims: Sequence[int], normalization: int, _onesided: bool) -> Complex:
    x = signal.widened().reshape((*signal.shape, 1))
    for dim in reversed(dims):
        x = _along(x, dim, signal.shape[dim], result().shape[dim], -1)
    return view_as_complex(_normalized(x, [signal.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_c2r)
def complex_to_real(z: Complex, dims: Sequence[int], normalization: int, length: Index) -> Value:
    shape, x = result().shape, view_as_real(z).widened()
    *others, last = dims
    for dim in others:
        x = _along(x, dim, shape[dim], shape[dim], 1)

    def with_mirror_image(at: Position) -> Scalar:
        """A bin stands for its conjugate too, unless it is its own."""
        alone = ops.eq(at[last], 0) | ops.eq(2 * at[last], length)
        return ops.where(alone, ops.where(ops.eq(at[-1], 0), x[at], 0.0), 2.0 * x[at])

    half = Value(replaced(x.shape, last, minimum(x.shape[last], length // 2 + 1)), x.dtype, with_mirror_image)
    signal = _along(half, last, length, length, 1, parts=1)
    return _normalized(signal, [shape[dim] for dim in dims], normalization).reshape(shape)


def _normalized(x: Value, lengths: Sequence[Index], normalization: int) -> Value:
    """Divided by the number of points to the power of `normalization` / 2."""
    points = product(lengths)
    if isinstance(points, int):
        scale = ops.scalar(max(points, 1) ** (-normalization / 2), x.dtype)
    else:
        scale = fn.whole_power(1.0 / fn.sqrt(ops.scalar(points, x.dtype)), normalization)
    return Value(x.shape, x.dtype, lambda at: x[at] * scale)


def _along(x: Value, dim: int, length: Index, outputs: Index, sign: int, parts: int = 2) -> Value:
    order = [*(d for d in range(x.rank - 1) if d != dim), dim, x.rank - 1]
    return _transform(x.permute(order), length, outputs, sign, parts).permute([order.index(d) for d in range(x.rank)])


def _transform(x: Value, length: Index, outputs: Index, sign: int, parts: int) -> Value:
    """The first `outputs` bins along the axis before the parts, which counts as padded with zeros to `length`."""
    if isinstance(length, int) and length > _ONE_PRODUCT:
        factor = next(f for f in range(math.isqrt(length), 0, -1) if length % f == 0)
        if factor > 1:
            return _factored(x, factor, length // factor, sign, parts).reindex((*x.shape[:-2], outputs, parts), tuple)
        if length > _LONGEST_UNFACTORED:
            raise Declined(f"has a length with the prime factor {length}. Pad it to a length with smaller factors")
    require(length, _LONGEST_UNFACTORED, f"a Fourier transform of dynamic length has over {_LONGEST_UNFACTORED} points")
    columns, depth = (outputs, parts), x.shape[-2:]
    matrix = _rotations(
        length, sign, (*columns, *depth), x.dtype, tabled=not isinstance(length, int) or length > _ONE_PRODUCT
    )
    return contract(
        (), x.shape[:-2], columns, depth, lambda _, m, k: x[m + k], lambda _, n, k: matrix[n + k], exact=True
    )


def _factored(x: Value, short: int, long: int, sign: int, parts: int) -> Value:
    """Point a + short * b goes to bin c + long * d: transform over b, turn by a * c, and transform over a."""
    *rows, inputs, given = x.shape

    def interleaved(at: Position) -> Scalar:
        *row, a, b, part = at
        return ops.where(ops.less(a + short * b, inputs), x[(*row, a + short * b, part)], 0.0)

    first = _transform(Value((*rows, short, long, given), x.dtype, interleaved), long, long, sign, 2)
    turns = _rotations(short * long, sign, (long, 2, short, 1), x.dtype, tabled=False)

    def turned(at: Position) -> Scalar:
        *row, c, a, part = at
        # A quarter turn takes (cos, sin) to (-sin, cos).
        across = turns[c, 1 - part, a, 0] * (2 * part - 1)
        return fn.mad(first[(*row, a, c, 0)], turns[c, part, a, 0], first[(*row, a, c, 1)] * across)

    second = _transform(settle(Value((*rows, long, short, 2), x.dtype, turned)), short, short, sign, parts)
    return second.permute([*range(len(rows)), -2, -3, -1]).reshape((*rows, short * long, parts))


def _rotations(length: Index, sign: int, shape: Sequence[Index], dtype: DType, *, tabled: bool) -> Value:
    """At (k, p, j, q), what part q of point j gives to part p of bin k: a cosine, a quarter turn apart for each part.

    A matrix that is too large to keep, or whose size is dynamic, is `tabled`: looked up in one turn of the cosine.
    """
    if not tabled:
        assert isinstance(length, int)
        k, p, j, q = torch.meshgrid(*(torch.arange(_as_int(n)) for n in shape), indexing="ij")
        quarters = (4 * sign * (k * j % length) + (q - p) * length) % (4 * length)
        from_axis = (quarters - 2 * length).abs() - length  # As a sine, the zeros are exact.
        return constant(literal(torch.sin(from_axis.double() * (math.pi / 2 / length)).to(torch_dtype(dtype))))

    def cosine(at: Position) -> Scalar:
        from_axis = fn.absolute(ops.scalar(at[0] - 2 * length, dtype)) - length
        return fn.sin(from_axis / length * (math.pi / 2))

    table = settle(generate((4 * length,), dtype, cosine), pinned=True)

    def source(at: Position) -> Position:
        k, p, j, q = at
        return ((4 * (k * j % length) + sign * (q - p) * length + 4 * length) % (4 * length),)

    return table.reindex(shape, source)


def _as_int(size: Index) -> int:
    if not isinstance(size, int):
        raise Declined("has a dynamic number of bins beside a fixed length")
    return size
