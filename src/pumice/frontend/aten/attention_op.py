"""Attention and its gradients as two operators, for the calls that PyTorch would write out with their scores.

Those have dropout, a bias that is learnt, or values of another size than the keys. Queries, keys and values have the
same leading axes, but for heads that several queries share. The mask is added to the scores. The bodies here say what
the operators mean, and run only on the host.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Any)

_ODD = 0x9E3779B9
_MIXERS = 0x85EBCA6B, 0xC2B2AE35
_WORD = 0xFFFFFFFF


def survives(row: T, key: T, seed: tuple[T, T], dropout: float) -> T:
    """Whether dropout keeps a weight. Of unsigned words, in tensors or in the compiler's scalars.

    Every kernel of the backward pass asks again, so this is a short hash of a seed that is drawn once.
    """

    def mixed(x: Any) -> Any:
        for shift, factor in zip((16, 13), _MIXERS, strict=True):
            x = (x ^ x >> shift) * factor & _WORD
        return x ^ x >> 16

    bits = mixed(mixed(row ^ seed[0]) + key * _ODD + seed[1] & _WORD)
    kept: T = bits >> 8 >= round(dropout * 2**24)
    return kept


def survivors_gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    shared = x.dim() > 2 and x.shape[-3] != query.shape[-3]
    return (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) if shared else x).to(_wide(x))


def _logits(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = query.to(_wide(query)) @ _for_each_head(key, query).mT * _scale(query, scale)
    scores = scores if mask is None else scores + mask
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf) if causal else scores


def _scale(query: Tensor, scale: float | None) -> float:
    return float(max(query.shape[-1], 1) ** -0.5) if scale is None else scale


def _gains(scores: Tensor, seed: Tensor | None, dropout: float) -> Tensor | float:
    if seed is None:
        return 1.0
    rows = torch.arange(scores.shape[:-1].numel()).reshape(*scores.shape[:-1], 1)
    kept = survives(rows, torch.arange(scores.shape[-1]), (seed[0].long(), seed[1].long()), dropout)
    return kept.to(scores.dtype) * survivors_gain(dropout)


@torch.library.custom_op("pumice::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives a peak and a share for each query, such that a weight is exp(logit - peak) * share."""
    logits = _logits(query, key, mask, causal, scale)
    peak = torch.nn.functional.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min).amax(-1, keepdim=True)
    powers = (logits - peak).exp()
    share = torch.where((total := powers.sum(-1, keepdim=True)) == 0, 0, 1 / total)
    y = powers * share * _gains(logits, seed, dropout) @ _for_each_head(value, query)
    return y.to(query.dtype).contiguous(), peak[..., 0].contiguous(), share[..., 0].contiguous()


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    rows = query.shape[:-1]
    return query.new_empty((*rows, value.shape[-1])), *(query.new_empty(rows, dtype=_wide(query)) for _ in range(2))


@torch.library.custom_op("pumice::attention_backward", mutates_args=())
def attention_backward(
    gradient: Tensor,
    y: Tensor,
    peak: Tensor,
    share: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the query, the key, the value and the logits."""
    logits, gradient = _logits(query, key, mask, causal, scale), gradient.to(peak.dtype)
    weights, gains = (logits - peak[..., None]).exp() * share[..., None], _gains(logits, seed, dropout)
    of_logits = weights * (gradient @ _for_each_head(value, query).mT * gains - (gradient * y).sum(-1, keepdim=True))
    of_scores = of_logits * _scale(query, scale)

    def gathered(x: Tensor, like: Tensor) -> Tensor:
        x = x if x.shape == like.shape else x.unflatten(-3, (like.shape[-3], -1)).sum(-3)
        return x.to(like.dtype).contiguous()

    return (
        gathered(of_scores @ _for_each_head(key, query), query),
        gathered(of_scores.mT @ query.to(peak.dtype), key),
        gathered((weights * gains).mT @ gradient, value),
        of_logits.contiguous(),
    )


@attention_backward.register_fake
def _(_gradient: Tensor, _y: Tensor, peak: Tensor, _share: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in inputs[:3]), peak.new_empty((*peak.shape, inputs[1].shape[-2]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    *_, mask, _ = saved = ctx.saved_tensors
    *gradients, of_logits = attention_backward(gradient, *saved, *ctx.settings)
    of_mask = of_logits.sum_to_size(mask.shape).to(mask.dtype) if ctx.needs_input_grad[3] else None
    return *gradients, of_mask, None, None, None, None


attention.register_autograd(_backward, setup_context=_save)
