"""Backward operators that are said in terms of others. PyTorch's default decompositions have most of the rest."""

import math

import torch
from torch import Tensor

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
    if reduce not in ("sum", "mean") or y.numel() == 0:  # PyTorch shares out ties and zeros in ways of its own.
        return NotImplemented  # type: ignore[no-any-return]
    edges = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0)) if lengths is not None else offsets
    assert edges is not None
    places = torch.arange(x.shape[axis], device=x.device).expand(*edges.shape[:-1], -1)
    segments = torch.searchsorted(edges.long().contiguous(), places.contiguous(), right=True)
    trailing = (..., *[None] * (x.dim() - edges.dim()))
    gradient = gradient / edges.diff().clamp(min=1)[trailing] if reduce == "mean" else gradient
    margins = [0, 0] * (x.dim() - edges.dim()) + [1, 1]  # For what lies before the first segment, and after the last.
    return torch.nn.functional.pad(gradient, margins).gather(axis, segments[trailing].expand(x.shape))
