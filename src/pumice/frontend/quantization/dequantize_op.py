"""The one operator by which a graph says that a weight is quantized.

Every scheme is written as ``pumice::dequantize`` followed by an ordinary linear layer, convolution or look-up. The
integers and scales stay constants of the graph, so the compiler can keep them packed.
"""

import math

import torch
from torch import Tensor


def _check(q: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, bits: int) -> None:
    if q.dtype not in (torch.int8, torch.uint8) or q.dim() == 0:
        raise ValueError(f"dequantize takes int8 or uint8 of rank 1 or more, not {q.dtype} of shape {tuple(q.shape)}")
    if not 1 <= bits <= 8 or group_size < 1:
        raise ValueError(f"dequantize takes 1 to 8 bits and a positive group size, not {bits} and {group_size}")
    expected = (q.shape[0], (math.prod(q.shape[1:]) + group_size - 1) // group_size)
    for name, tensor in (("scales", scales), ("zero points", zero_points)):
        if tensor is not None and tuple(tensor.shape) != expected:
            raise ValueError(
                f"weights of shape {tuple(q.shape)} in groups of {group_size} need {name} of shape {expected}, "
                f"not {tuple(tensor.shape)}"
            )


@torch.library.custom_op("pumice::dequantize", mutates_args=())
def dequantize(q: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, bits: int) -> Tensor:
    """Return ``(q - zero_points) * scales``, in the shape of ``q`` and the dtype of ``scales``.

    ``q`` is ``[N, ...]`` with one value in each element, and every value fits ``bits`` bits: signed for int8, unsigned
    for uint8. Its trailing axes, flattened, are cut into groups of ``group_size``, of which the last may be short.
    ``scales`` and ``zero_points`` are ``[N, groups]``.
    """
    _check(q, scales, zero_points, group_size, bits)
    columns = math.prod(q.shape[1:])
    group = torch.arange(columns) // group_size
    values = q.reshape(q.shape[0], columns).to(torch.promote_types(scales.dtype, torch.float32))
    if zero_points is not None:
        values = values - zero_points[:, group]
    return (values * scales[:, group]).to(scales.dtype).reshape(q.shape).contiguous()


@dequantize.register_fake
def _(q: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, bits: int) -> Tensor:
    _check(q, scales, zero_points, group_size, bits)
    return scales.new_empty(q.shape)
