"""The Vulkan backend's fused floating-point operators, and the attention operators of ExecuTorch's language models."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.frontend.pte.operators.aten import clamp
from pumice.frontend.pte.operators.integers import Position, positions, whole
from pumice.frontend.pte.operators.registry import means


@means("et_vk.conv_with_clamp")
def conv_with_clamp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    low: float | None,
    high: float | None,
) -> Tensor:
    y = torch.convolution(x, weight, bias, stride, padding, dilation, bool(transposed), output_padding, int(groups))
    return clamp(y, low, high)


@means("et_vk.rms_norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@means("et_vk.swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@means("et_vk.grid_priors")
def grid_priors(x: Tensor, stride: int, offset: float) -> Tensor:
    """The (x, y) centre of each cell of a feature map, row by row."""
    ys, xs = ((torch.arange(size) + float(offset)) * stride for size in x.shape[-2:])
    return torch.stack(torch.broadcast_tensors(xs[None, :], ys[:, None]), -1).flatten(0, 1)


def _rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


@means("et_vk.apply_rotary_emb")
def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys are [batch, length, heads, width]; the angles may or may not differ by head."""
    if cos.dim() == 2:
        cos, sin = cos[:, None], sin[:, None]
    return _rotate_neighbours(q, cos, sin), _rotate_neighbours(k, cos, sin)


@means("et_vk.apply_rotary_emb_interleaved")
def rotary_interleaved(x: Tensor, angles: Tensor) -> Tensor:
    return _rotate_neighbours(x, *angles.reshape(x.shape[1], -1, 2).unbind(-1))


@means("et_vk.apply_rotary_emb_hf")
def rotary_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, start: int | Position) -> tuple[Tensor, Tensor]:
    """Pairs element i with i + width / 2, over as much of each head as the tables are wide."""
    rows = positions(whole(start), q.shape[1])
    cos, sin = (table.index_select(0, rows)[:, None] for table in (cos, sin))
    width = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        turned = x[..., :width] * cos + torch.cat([-x[..., width // 2 : width], x[..., : width // 2]], -1) * sin
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)

    return rotate(q), rotate(k)


@means("et_vk.sdpa")
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=None if scale is None else float(scale))


@means("llama.update_cache", mutates=(1,))
def update_cache(value: Tensor, cache: Tensor, start: int | Position) -> tuple[Tensor, Tensor]:
    """Caches are [batch, capacity, heads, width]. The operator's own result is a placeholder."""
    return value.new_zeros(1), cache.index_copy(1, positions(whole(start), value.shape[1]), value)


@means("llama.custom_sdpa")
def cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int | Position,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if dropout:
        raise NotImplementedError("it has dropout")
    if mask is None:
        # Without a mask, the part of the cache that is not filled yet is out of sight whether causal or not.
        rows = positions(whole(start), q.shape[1])[:, None]
        mask = torch.arange(keys.shape[1]) <= (rows if causal else rows[-1:])
    elif causal:
        rows = positions(whole(start), q.shape[1])[:, None]
        mask = mask.masked_fill(torch.arange(keys.shape[1]) > rows, -math.inf)
    q, keys, values = (x.transpose(1, 2) for x in (q, keys, values))
    scale = None if scale is None else float(scale)
    grouped = int(q.shape[1]) != keys.shape[1]
    return functional.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=grouped).transpose(
        1, 2
    )


@means("llama.sdpa_with_kv_cache", mutates=(3, 4))
def update_and_attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, start: int | Position, _length: int, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = update_cache(k, keys, start)[1], update_cache(v, values, start)[1]
    return cached_attention(q, keys, values, start, *options), keys, values


@means("et_vk.fused_ce")
def cross_entropy(logits: Tensor, labels: Tensor, count: float) -> tuple[Tensor, Tensor]:
    """The loss and its gradient. Rows with a negative label take no part."""
    log_p = logits.log_softmax(-1)
    chosen = torch.arange(logits.shape[-1]) == labels[:, None]
    gradient = torch.where(labels[:, None] >= 0, log_p.exp() - chosen.to(log_p.dtype), 0.0)
    return -torch.where(chosen, log_p, 0.0).sum() / count, gradient / count


@means("et_vk.linear_dW")
def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient.reshape(-1, gradient.shape[-1]).T @ x.reshape(-1, x.shape[-1])


@means("et_vk.adamw_step", mutates=(0, 1, 2))
def adamw_step(weight: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, *numbers: float) -> tuple[Tensor, ...]:
    rate, beta1, beta2, eps, decay, correction1, correction2 = numbers
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    weight = (1 - rate * decay) * weight - rate * (mean / correction1) / ((square / correction2).sqrt() + eps)
    return (weight, mean, square) * 2
