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
from pumice.frontend.quantization.torchao_operators import CONVERSIONS, INT8, dequantized, quantize, to_float

for _name, _function in CONVERSIONS.items():
    means(_name)(_function)


def _unpack(packed: Tensor, shifts: Sequence[int], bits: int = 4) -> Tensor:
    """Split each byte into signed fields, which lie at ``shifts`` in the order of their columns."""
    fields = torch.stack([(packed >> shift) & (2**bits - 1) for shift in shifts], -1)
    return fields.flatten(-2).to(torch.int8) - (1 << bits - 1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias[: len(weight)].to(x.dtype))


# Quantized weights with floating-point activations


@means("aten._weight_int8pack_mm")
def linear_int8(x: Tensor, q: Tensor, scales: Tensor) -> Tensor:
    return _linear(x, dequantized(q, scales))


@means("et_vk.linear_qcs4w")
def linear_int4_rows(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return _linear(x, dequantized(_unpack(packed, (4, 0))[:, : int(x.shape[-1])], scales, bits=4))


def _grouped_int4(packed: Tensor, scales: Tensor, group: int, columns: int) -> Tensor:
    return dequantized(_unpack(packed, (0, 4))[:, :columns], scales.T, bits=4, group=int(group))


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
    return functional.embedding(indices, dequantized(q, scales, bits=4, group=int(group)))


def _register_embedding(name: str, shifts: Sequence[int], bits: int) -> None:
    @means(f"quantized_decomposed.{name}")
    def embedding(
        q: Tensor, scales: Tensor, zero_points: Tensor | None, _low: int, _high: int, indices: Tensor, *_: Any
    ) -> Tensor:
        q = _unpack(q, shifts, bits) if shifts else q
        return functional.embedding(indices, dequantized(q, scales, zero_points, bits=bits))


_register_embedding("embedding_byte", (), 8)
_register_embedding("embedding_4bit", (4, 0), 4)
_register_embedding("embedding_2bit", (0, 2, 4, 6), 2)


# Quantized activations


def _activation(x: Tensor, scale: Any, zero_point: Any) -> Tensor:
    """The value of an int8 activation. One that is still a float is rounded, as the model it came from rounds it."""
    q = quantize(x, scale, zero_point, *INT8) if x.is_floating_point() else x.float()
    return to_float(q, scale, zero_point)


def _finish(y: Tensor, activation: str, scale: float, zero_point: int) -> Tensor:
    if activation not in ("none", "relu"):
        raise NotImplementedError(f"its activation is {activation!r}")
    return quantize(y.relu() if activation == "relu" else y, scale, zero_point, *INT8)


@means("et_vk.linear_dq8ca_q4gsw")
def linear_dynamic(x: Tensor, scales: Tensor, zero_points: Tensor, packed: Tensor, _sums: Tensor, *rest: Any) -> Tensor:
    each = (*x.shape[:-1], 1)
    rounded = _activation(x, scales.reshape(each), zero_points.reshape(each))
    return linear_int4_groups(rounded.to(x.dtype), packed, *rest)


@means("et_vk.linear_q8ta_q8csw")
def linear_from_int8(
    x: Tensor, scale: float, zero_point: int, q: Tensor, _sums: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _linear(_activation(x, scale, zero_point), dequantized(q[:, : int(x.shape[-1])], scales), bias)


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
    x, weight = _activation(x, scale, zero_point), dequantized(q, scales)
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
