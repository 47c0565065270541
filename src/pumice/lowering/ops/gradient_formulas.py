"""Backward operators that are said in terms of others. PyTorch's default decompositions have most of the rest."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from pumice.lowering.core.registry import aten, borrow_decompositions, decomposes

borrow_decompositions(aten.batch_norm_backward, aten.rrelu_with_noise_backward)


@decomposes(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(gradient: Tensor, x: Tensor, width: float) -> Tensor:
    return torch.where(x.abs() <= width, 0, gradient)


@decomposes(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    """The source's elements get the gradients of the selected places, in order. One more takes all the others."""
    gradient, mask = (x.flatten() for x in torch.broadcast_tensors(gradient, mask))
    count = math.prod(shape)
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).index_put((places,), gradient)[:count].reshape(shape)


def _of_distance(difference: Tensor, distance: Tensor, p: float) -> Tensor:
    """The derivative of a p-norm along the last axis."""
    if p in (0, 1):
        return difference.sign() * p
    if p == math.inf:
        return difference.sign() * (difference.abs() == difference.abs().amax(-1, keepdim=True))
    slope = difference / distance if p == 2 else difference.sign() * (difference.abs() / distance) ** (p - 1)
    return torch.where((distance == 0) | (difference == 0), 0, slope)


@decomposes(aten._cdist_backward.default)
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    difference = a.unsqueeze(-2) - b.unsqueeze(-3)
    if difference.numel() == 0:
        return difference.sum(-2)
    return (gradient[..., None] * _of_distance(difference, distances[..., None], p)).sum(-2)


@decomposes(aten._pdist_backward.default)
def pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    if distances.numel() == 0:
        return torch.zeros_like(x)
    rows = torch.arange(x.shape[0], device=x.device)
    low, high = torch.minimum(rows[:, None], rows), torch.maximum(rows[:, None], rows)
    pair = torch.where(low < high, low * (2 * x.shape[0] - low - 3) // 2 + high - 1, 0)
    return cdist_backward(gradient[pair] * (low < high), x, x, p, distances[pair])


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    along = (gradient.to(norms.dtype) * v).sum_to_size(norms.shape) / norms
    return (g / norms * (gradient - v * (along / norms))).to(v.dtype), along.to(g.dtype)


@decomposes(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    gradient: Tensor,
    y: Tensor,
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    edges = pad(lengths.cumsum(-1), (1, 0)) if lengths is not None else offsets
    assert edges is not None
    places = torch.arange(x.shape[axis], device=x.device).expand(*edges.shape[:-1], -1)
    segments = torch.searchsorted(edges.long().contiguous(), places.contiguous(), right=True)
    segments = segments[(..., *[None] * (x.dim() - edges.dim()))].expand(x.shape)
    margins = [0, 0] * (x.dim() - edges.dim()) + [1, 1]  # For what lies before the first segment, and after the last.

    def spread(totals: Tensor) -> Tensor:
        return pad(totals, margins).gather(axis, segments)

    def over_segment(values: Tensor, how: str = "sum") -> Tensor:
        start = torch.full_like(pad(y, margins), int(how == "prod"))
        return start.scatter_reduce(axis, segments, values.to(y.dtype), how).gather(axis, segments)

    own = spread(gradient)
    if reduce in ("sum", "mean"):
        return own / over_segment(torch.ones_like(x)) if reduce == "mean" else own
    if reduce != "prod":  # PyTorch shares out among ties only a gradient that is positive.
        own = torch.where(wins := x.isnan() | (x == spread(y)), own, 0)
        return torch.where(own > 0, own / over_segment(wins), own)
    zero, nan = x == 0, x.isnan()
    others = over_segment(torch.where(zero | nan, 1, x), "prod") * (1 if initial is None else initial)
    others = torch.where(over_segment(nan) > nan, math.nan, torch.where(over_segment(zero) > zero, 0, others))
    return own * torch.where(zero | nan, others, spread(y) / x)


@decomposes(aten._trilinear.default)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: list[int]) -> Tensor:
    """A bilinear layer and its gradients. Each operand lacks some of the axes, and the fourth list names the summed."""
    *lacking, summed = dims[:4]
    rank = a.dim() + len(lacking[0])
    own = [[dim for dim in range(rank) if dim not in {x % rank for x in absent}] for absent in (*lacking, summed)]
    return torch.einsum(a, own[0], b, own[1], c, own[2], own[3]).contiguous()
