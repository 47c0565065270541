"""Quantized operators, as dequantize, compute in floating point, quantize.

Weights go through ``pumice::dequantize``, so that the compiler can keep them packed. The unpacking that comes before it
reads only constants and is folded away. The Vulkan backend pads weights, scales and biases, hence the slices.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.frontend.pte.operators.registry import means
from pumice.frontend.quantized import dequantize

_INT8 = (-128, 127)


def _weight(q: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, bits: int = 8, group: int = 0) -> Tensor:
    """Dequantize rows that have one scale each, or with two-dimensional scales one for each equal part."""
    rows = q.shape[0]
    scales = scales[:rows].reshape(rows, -1)
    if scales.dtype == torch.float64:
        scales = scales.float()
    zero_points = None if zero_points is None else zero_points.reshape(rows, -1)
    weight: Tensor = dequantize(q, scales, zero_points, group or math.prod(q.shape[1:]) // scales.shape[1], bits)
    return weight


def _is_weight(q: Tensor) -> bool:
    return isinstance(q, torch.nn.Parameter) and q.dtype in (torch.int8, torch.uint8) and q.dim() > 1


def _bits(q: Tensor, low: int | None, high: int | None) -> int:
    narrow = (0, 15) if q.dtype == torch.uint8 else (-8, 7)
    return 4 if low is not None and high is not None and narrow[0] <= low <= high <= narrow[1] else 8


def _unpack(packed: Tensor, shifts: Sequence[int], bits: int = 4) -> Tensor:
    """Split each byte into signed fields, which lie at ``shifts`` in the order of their columns."""
    fields = torch.stack([(packed >> shift) & (2**bits - 1) for shift in shifts], -1)
    return fields.flatten(-2).to(torch.int8) - 2 ** (bits - 1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias[: len(weight)].to(x.dtype))


def _number(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else 0.0 if value is None else float(value)


# Conversions


@means("quantized_decomposed.quantize_per_tensor", "quantized_decomposed.quantize_per_token")
def quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> Tensor:
    rounded: Tensor = torch.round(x.float() * (1.0 / _number(scale))) + _number(zero_point)
    return rounded.clamp(float(low), float(high))


@means("quantized_decomposed.dequantize_per_tensor", "quantized_decomposed.dequantize_per_token")
def to_float(q: Tensor, scale: Any, zero_point: Any, *_: Any) -> Tensor:
    if _is_weight(q) and not isinstance(scale, Tensor):
        rows = q.shape[0]
        return _weight(q, torch.full([rows], float(scale)), torch.full([rows], int(zero_point)) if zero_point else None)
    x: Tensor = (q.float() - _number(zero_point)) * _number(scale)
    return x


def _along(values: Tensor | None, axis: int, rank: int) -> Tensor | None:
    return None if values is None else values.reshape([-1 if d == int(axis) % rank else 1 for d in range(rank)])


@means("quantized_decomposed.quantize_per_channel")
def quantize_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    return quantize(x, _along(scales, axis, x.dim()), _along(zero_points, axis, x.dim()), low, high)


@means("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(
    q: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    if _is_weight(q) and axis == 0:
        return _weight(q, scales, zero_points, bits=_bits(q, low, high))
    return to_float(q, _along(scales, axis, q.dim()), _along(zero_points, axis, q.dim()))


@means("quantized_decomposed.dequantize_per_channel_group")
def dequantize_groups(q: Tensor, scales: Tensor, zero_points: Tensor | None, low: int, high: int, *_: Any) -> Tensor:
    return _weight(q, scales, zero_points, bits=_bits(q, low, high))


def _blocks(x: Tensor, block: Sequence[int]) -> tuple[Tensor, list[int]]:
    """View each axis as (blocks, elements of a block). Also give the shape of one number for each block."""
    counts = [size // length for size, length in zip(x.shape, block, strict=True)]
    blocks = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    return blocks, [n for count in counts for n in (count, 1)]


def _limits(low: int | None, high: int | None) -> tuple[int, int]:
    if low is None or high is None:
        raise NotImplementedError("the file does not state its quantized range")
    return low, high


@means("torchao.quantize_affine")
def quantize_blocks(
    x: Tensor, block: Sequence[int], scales: Tensor, zero_points: Tensor | None, _dtype: Any, low: int, high: int
) -> Tensor:
    blocks, each = _blocks(x, block)
    zero_points = None if zero_points is None else zero_points.reshape(each)
    return quantize(blocks, scales.reshape(each), zero_points, *_limits(low, high)).reshape(x.shape)


@means("torchao.dequantize_affine")
def dequantize_blocks(
    q: Tensor,
    block: Sequence[int],
    scales: Tensor,
    zero_points: Tensor | None,
    _dtype: Any,
    low: int | None,
    high: int | None,
    *_: Any,
) -> Tensor:
    if _is_weight(q) and q.dim() == 2 and block[0] == 1:
        return _weight(q, scales.reshape(len(q), -1), zero_points, bits=_bits(q, low, high))
    blocks, each = _blocks(q, block)
    return to_float(blocks, scales.reshape(each), None if zero_points is None else zero_points.reshape(each)).reshape(
        q.shape
    )


# Scales and zero points chosen from the data


def _extremes(x: Tensor, axes: Sequence[int], keep: bool) -> tuple[Tensor, Tensor]:
    return x.amin(list(axes), keep).clamp(max=0.0), x.amax(list(axes), keep).clamp(min=0.0)


def _asymmetric(least: Tensor, most: Tensor, low: int, high: int, eps: float) -> tuple[Tensor, Tensor]:
    scale = ((most - least) / float(high - low)).clamp(min=eps)
    return scale, (low - torch.round(least / scale)).clamp(low, high)


@means("quantized_decomposed.choose_qparams")
def choose_for_tensor(x: Tensor, low: int, high: int, eps: float, *_: Any) -> tuple[Tensor, Tensor]:
    return _asymmetric(*_extremes(x.reshape(-1), [0], keep=True), low, high, eps)


@means("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_for_tokens(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    low, high = _INT8
    least, most = _extremes(x, [-1], keep=True)
    scale = ((most - least) / float(high - low)).clamp(min=torch.finfo(torch.float32).eps)
    # The zero point is measured from whichever end of the range loses less.
    from_least = (low + least / scale) + (high + most / scale) > 0
    return scale, torch.where(from_least, low - least / scale, high - most / scale).clamp(low, high).round()


@means("torchao.choose_qparams_affine")
def choose_for_blocks(
    x: Tensor, mapping: str, block: Sequence[int], _dtype: Any, low: int, high: int, eps: float | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    low, high = _limits(low, high)
    eps = torch.finfo(x.dtype).smallest_normal if eps is None else eps
    blocks, each = _blocks(x, block)
    least, most = _extremes(blocks, range(1, blocks.dim(), 2), keep=False)
    if mapping == "ASYMMETRIC":
        scale, zero_point = _asymmetric(least, most, low, high, eps)
    else:
        spread = {
            "SYMMETRIC": lambda: torch.maximum(-least, most) / ((high - low) / 2),
            "SYMMETRIC_NO_CLIPPING_ERR": lambda: torch.maximum(least / low, most / high),
        }
        scale = spread[mapping]().clamp(min=eps)  # type: ignore[no-untyped-call]
        zero_point = torch.full_like(scale, int((high + low + 1) / 2))
    keepdim = len(rest) > 2 and rest[2]
    # Without keepdim, an axis that is one whole block is dropped, unless it had one element to begin with.
    shape = [n for n, length in zip(each[::2], block, strict=True) if keepdim or length == 1 or n != 1]
    return scale.reshape(shape), zero_point.reshape(shape)


# Quantized weights with floating-point activations


@means("aten._weight_int8pack_mm")
def linear_int8(x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
    return _linear(x, _weight(q, scales))


@means("et_vk.linear_qcs4w")
def linear_int4_rows(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return _linear(x, _weight(_unpack(packed, (4, 0))[:, : int(x.shape[-1])], scales, bits=4))


def _grouped_int4(packed: Tensor, scales: Tensor, group: int, columns: int) -> Tensor:
    return _weight(_unpack(packed, (0, 4))[:, :columns], scales.T, bits=4, group=int(group))


@means("et_vk.linear_q4gsw")
def linear_int4_groups(x: Tensor, packed: Tensor, scales: Tensor, group: int, bias: Tensor | None = None) -> Tensor:
    return _linear(x, _grouped_int4(packed, scales, group, int(x.shape[-1])), bias)


@means("et_vk.linear_q4gsw_backward")
def linear_int4_gradient(gradient: Tensor, packed: Tensor, scales: Tensor, group: int) -> Tensor:
    return gradient @ _grouped_int4(packed, scales, group, 2 * packed.shape[1])


@means("et_vk.q4gsw_requant")
def pack_int4_groups(weight: Tensor, scales: Tensor, group: int) -> Tensor:
    steps = scales.T[: len(weight)].repeat_interleave(int(group), 1)[:, : weight.shape[1]]
    codes = torch.where(steps == 0, 0.0, weight / steps).round().clamp(-8, 7) + 8
    codes = functional.pad(codes, (0, weight.shape[1] % 2))
    return codes[:, 0::2] + 16 * codes[:, 1::2]


@means("et_vk.embedding_q4gsw")
def embedding_int4(packed: Tensor, scales: Tensor, group: int, indices: Tensor, low_first: bool = False) -> Tensor:
    q = _unpack(packed, (0, 4) if low_first else (4, 0))
    return functional.embedding(indices, _weight(q, scales.float(), bits=4, group=int(group)))


def _register_embedding(name: str, shifts: Sequence[int], bits: int) -> None:
    @means(f"quantized_decomposed.{name}")
    def embedding(
        q: Tensor, scales: Tensor, zero_points: Tensor | None, _low: int, _high: int, indices: Tensor, *_: Any
    ) -> Tensor:
        q = _unpack(q, shifts, bits) if shifts else q
        return functional.embedding(indices, _weight(q, scales.float(), zero_points, bits=bits))


_register_embedding("embedding_byte", (), 8)
_register_embedding("embedding_4bit", (4, 0), 4)
_register_embedding("embedding_2bit", (0, 2, 4, 6), 2)


# Quantized activations


def _activation(x: Tensor, scale: Any, zero_point: Any) -> Tensor:
    """The value of an int8 activation. One that is still a float is rounded, as the model it came from rounds it."""
    q = quantize(x, scale, zero_point, *_INT8) if x.is_floating_point() else x.float()
    return to_float(q, scale, zero_point)


def _finish(y: Tensor, activation: str, scale: float, zero_point: int) -> Tensor:
    if activation not in ("none", "relu"):
        raise NotImplementedError(f"its activation is {activation!r}")
    return quantize(y.relu() if activation == "relu" else y, scale, zero_point, *_INT8)


@means("et_vk.linear_dq8ca_q4gsw")
def linear_dynamic(x: Tensor, scales: Tensor, zero_points: Tensor, packed: Tensor, _sums: Tensor, *rest: Any) -> Tensor:
    each = (*x.shape[:-1], 1)
    rounded = _activation(x, scales.reshape(each), zero_points.reshape(each))
    return linear_int4_groups(rounded.to(x.dtype), packed, *rest)


@means("et_vk.linear_q8ta_q8csw")
def linear_from_int8(
    x: Tensor, scale: float, zero_point: int, q: Tensor, _sums: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _linear(_activation(x, scale, zero_point), _weight(q[:, : int(x.shape[-1])], scales), bias)


@means("et_vk.q8ta_linear", "et_vk.q8ta_linear_gemv")
def linear_all_int8(
    x: Tensor, scale: float, zero_point: int, q: Tensor, sums: Tensor, scales: Tensor, *rest: Any
) -> Tensor:
    out_scale, out_zero_point, bias, activation = rest
    return _finish(linear_from_int8(x, scale, zero_point, q, sums, scales, bias), activation, out_scale, out_zero_point)


@means("et_vk.q8ta_conv2d", "et_vk.q8ta_conv2d_pw", "et_vk.q8ta_conv2d_dw", "et_vk.q8ta_conv2d_transposed")
def conv_all_int8(
    x: Tensor, scale: float, zero_point: int, q: Tensor, _sums: Tensor, scales: Tensor, *rest: Any
) -> Tensor:
    out_scale, out_zero_point, bias, kernel, stride, padding, *output_padding, dilation, groups, activation = rest
    groups = int(groups)
    if q.dim() == 3:  # Depthwise weights are [height, width, channels].
        q = q.permute(2, 0, 1)[:, None]
    else:  # The others have a row of (height, width, input channel) for each output channel.
        inputs = int(x.shape[1]) // groups
        q = q[:, : inputs * math.prod(kernel)].reshape(-1, *kernel, inputs).permute(0, 3, 1, 2)
    x, weight = _activation(x, scale, zero_point), _weight(q, scales)
    bias = None if bias is None else bias[: len(weight)].float()
    if output_padding:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        y = functional.conv_transpose2d(x, weight, bias, stride, padding, output_padding[0], groups, dilation)
    else:
        y = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return _finish(y, activation, out_scale, out_zero_point)


@means("et_vk.q8ta_add")
def add_int8(a: Tensor, b: Tensor, *numbers: Any) -> Tensor:
    a_scale, a_zero_point, b_scale, b_zero_point, scale, zero_point, alpha = numbers
    total = _activation(a, a_scale, a_zero_point) + alpha * _activation(b, b_scale, b_zero_point)
    return _finish(total, "none", scale, zero_point)


@means("et_vk.q8ta_relu")
def relu_int8(x: Tensor, scale: float, zero_point: int, out_scale: float, out_zero_point: int) -> Tensor:
    return _finish(_activation(x, scale, zero_point), "relu", out_scale, out_zero_point)


@means("et_vk.q8ta_pixel_shuffle")
def pixel_shuffle_int8(
    x: Tensor, scale: float, zero_point: int, inverse_out_scale: float, out_zero_point: int, factor: int
) -> Tensor:
    shuffled = functional.pixel_shuffle(_activation(x, scale, zero_point), int(factor))
    return _finish(shuffled, "none", 1.0 / inverse_out_scale, out_zero_point)
