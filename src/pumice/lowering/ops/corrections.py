"""Operators whose decompositions in PyTorch do not give what its kernels do."""

import math
from typing import Any

import torch
from torch import Tensor

from pumice.frontend import private
from pumice.lowering.core.registry import aten, decomposes

_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_MEAN, _SUM = 1, 2


@decomposes(_FLASH)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is each row's logsumexp, where PyTorch's decomposition has the weights."""
    usual = private.decomposition_table[_FLASH]
    output, _ = usual(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    wide = torch.promote_types(query.dtype, torch.float32)
    keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.to(wide) @ keys.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.arange(query.shape[2])[:, None] < torch.arange(key.shape[2]), -math.inf)
    total = scores.logsumexp(-1)
    # The kernel gives zero for a row with no key, and has the heads innermost.
    return output, total.masked_fill(total == -math.inf, 0).mT.contiguous().mT


@decomposes(aten.multilabel_margin_loss.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """A row's labels end at its first negative one. PyTorch's decomposition counts the rest as class 0."""
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = rows.shape[1]
    listed = (labels < 0).cumsum(1) == 0
    is_target = ((labels[:, :, None] == torch.arange(classes)) & listed[:, :, None]).any(1)
    margins = 1 - rows.gather(1, labels * listed)[:, :, None] + rows[:, None]
    counted = listed[:, :, None] & ~is_target[:, None] & (margins > 0)
    losses: Tensor = torch.where(counted, margins, 0).sum((1, 2)) / classes
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM or x.dim() < 2 else losses


@decomposes(aten._efficientzerotensor.default)
def zero_gradient(size: list[int], **options: Any) -> Tensor:
    """PyTorch's own has no memory behind it, so it could not be folded into a constant."""
    return torch.zeros(size, **options)
