"""What the quantize and dequantize operators of PT2E and torchao mean, in models and in .pte files alike.

Weights go through ``pumice::dequantize``, so that they stay packed. Activations are rounded just as the model rounds
them. Each function takes its operator's arguments in order, and gives floats; the caller converts them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from pumice.frontend import private
from pumice.frontend.quantization.dequantize_op import dequantize

F = TypeVar("F", bound=Callable[..., Any])

INT8 = (-128, 127)
CONVERSIONS: dict[str, Callable[..., Any]] = {}


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Rules for those of the operators that exist, which they do once whatever made the model has been imported."""
    rules: dict[OpOverload, Callable[..., Any]] = {}
    for name, function in CONVERSIONS.items():
        namespace, operator = name.split(".")
        packet = getattr(getattr(torch.ops, namespace), operator, None)
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
        rules.update({op: partial(_decompose, op, function) for op in overloads if not private.schema(op).is_mutable})
    return rules


def _decompose(op: OpOverload, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parameters = private.schema(op).arguments
    given = {
        p.name: args[n] if n < len(args) else kwargs.get(p.name, p.default_value) for n, p in enumerate(parameters)
    }
    # A default dtype is a number in the schema. It is always float32, which is what the functions give.
    dtypes = {name: value for name, value in given.items() if isinstance(value, torch.dtype)}
    integers = next(iter(dtypes.values()), None)
    if integers is not None and given.get("quant_min", 0) is None:
        given["quant_min"] = torch.iinfo(integers).min
    if integers is not None and given.get("quant_max", 0) is None:
        given["quant_max"] = torch.iinfo(integers).max
    result = function(*given.values())
    if isinstance(result, tuple):
        # PT2E's scales are float64, which few GPUs have. What reads them works in float32 anyway.
        scale = dtypes.get("scale_dtype", args[0].dtype if op.namespace == "torchao" else torch.float32)
        return result[0].to(scale), result[1].to(dtypes.get("zero_point_dtype", torch.int32))
    if op.__name__.startswith("quantize"):
        return result.to(integers)
    return result.to(dtypes.get("out_dtype", dtypes.get("output_dtype", torch.float32)))


def _means(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERSIONS.update(dict.fromkeys(names, function))
        return function

    return register


def dequantized(
    q: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, bits: int = 8, group: int = 0
) -> Tensor:
    """Dequantize rows that have one scale each, or with two-dimensional scales one for each equal part."""
    rows = q.shape[0]
    scales = scales[:rows].reshape(rows, -1).float()
    zero_points = None if zero_points is None else zero_points.reshape(rows, -1)
    weight: Tensor = dequantize(q, scales, zero_points, group or math.prod(q.shape[1:]) // scales.shape[1], bits)
    return weight


def _packable(q: Tensor) -> bool:
    """Whether this could be a weight. If it is an activation after all, the result is the same."""
    return q.dtype in (torch.int8, torch.uint8) and q.dim() > 1 and all(type(n) is int and n for n in q.shape)


def _bits(q: Tensor, low: int | None, high: int | None) -> int:
    narrow = (0, 15) if q.dtype == torch.uint8 else (-8, 7)
    return 4 if low is not None and high is not None and narrow[0] <= low <= high <= narrow[1] else 8


def _number(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else 0.0 if value is None else float(value)


# Conversions


@_means("quantized_decomposed.quantize_per_tensor", "quantized_decomposed.quantize_per_token")
def quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> Tensor:
    rounded: Tensor = torch.round(x.float() * (1.0 / _number(scale))) + _number(zero_point)
    return rounded.clamp(float(low), float(high))


@_means("quantized_decomposed.dequantize_per_tensor", "quantized_decomposed.dequantize_per_token")
def to_float(q: Tensor, scale: Any, zero_point: Any, *_: Any) -> Tensor:
    if _packable(q) and not isinstance(scale, Tensor) and zero_point == 0:  # Weights are symmetric as a rule.
        return dequantized(q, torch.full([q.shape[0]], float(scale)))
    x: Tensor = (q.float() - _number(zero_point)) * _number(scale)
    return x


def _along(values: Tensor | None, axis: int, rank: int) -> Tensor | None:
    return None if values is None else values.reshape([-1 if d == int(axis) % rank else 1 for d in range(rank)])


@_means("quantized_decomposed.quantize_per_channel")
def quantize_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    return quantize(x, _along(scales, axis, x.dim()), _along(zero_points, axis, x.dim()), low, high)


@_means("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(
    q: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    if _packable(q) and axis == 0:
        return dequantized(q, scales, zero_points, bits=_bits(q, low, high))
    return to_float(q, _along(scales, axis, q.dim()), _along(zero_points, axis, q.dim()))


@_means("quantized_decomposed.dequantize_per_channel_group")
def dequantize_groups(q: Tensor, scales: Tensor, zero_points: Tensor | None, low: int, high: int, *_: Any) -> Tensor:
    return dequantized(q, scales, zero_points, bits=_bits(q, low, high))


def _blocks(x: Tensor, block: Sequence[int]) -> tuple[Tensor, list[int]]:
    """View each axis as (blocks, elements of a block). Also give the shape of one number for each block."""
    counts = [size // length for size, length in zip(x.shape, block, strict=True)]
    blocks = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    return blocks, [n for count in counts for n in (count, 1)]


def _limits(low: int | None, high: int | None) -> tuple[int, int]:
    if low is None or high is None:
        raise NotImplementedError("the file does not state its quantized range")
    return low, high


@_means("torchao.quantize_affine")
def quantize_blocks(
    x: Tensor, block: Sequence[int], scales: Tensor, zero_points: Tensor | None, _dtype: Any, low: int, high: int
) -> Tensor:
    blocks, each = _blocks(x, block)
    zero_points = None if zero_points is None else zero_points.reshape(each)
    return quantize(blocks, scales.reshape(each), zero_points, *_limits(low, high)).reshape(x.shape)


@_means("torchao.dequantize_affine")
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
    if _packable(q) and block[0] == 1 and tuple(block[2:]) == q.shape[2:]:
        return dequantized(q, scales.reshape(len(q), -1), zero_points, bits=_bits(q, low, high))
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


@_means("quantized_decomposed.choose_qparams")
def choose_for_tensor(x: Tensor, low: int, high: int, eps: float, *_: Any) -> tuple[Tensor, Tensor]:
    return _asymmetric(*_extremes(x.reshape(-1), [0], keep=True), low, high, eps)


@_means("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_for_tokens(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    low, high = INT8
    least, most = _extremes(x, [-1], keep=True)
    scale = ((most - least) / float(high - low)).clamp(min=torch.finfo(torch.float32).eps)
    # The zero point is measured from whichever end of the range loses less.
    from_least = (low + least / scale) + (high + most / scale) > 0
    return scale, torch.where(from_least, low - least / scale, high - most / scale).clamp(low, high).round()


@_means("torchao.choose_qparams_affine")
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
        scale = spread[mapping]().clamp(min=eps)
        zero_point = torch.full_like(scale, int((high + low + 1) / 2))
    keepdim = len(rest) > 2 and rest[2]
    # Without keepdim, an axis that is one whole block is dropped, unless it had one element to begin with.
    shape = [n for n, length in zip(each[::2], block, strict=True) if keepdim or length == 1 or n != 1]
    return scale.reshape(shape), zero_point.reshape(shape)
