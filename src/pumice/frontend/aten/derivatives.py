"""How PyTorch is made to trace a backward pass that suits a GPU.

Left to itself, it writes out attention with its scores when there is dropout, and resizing as look-ups whose gradients
are scatters. And it saves for a bag of embeddings what only its CPU kernel makes.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from pumice.frontend import private
from pumice.frontend.aten.attention_op import attention
from pumice.frontend.aten.operators import aten

_RESIZE_NAMES = [
    *(f"{name}{axes}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for axes in "123"),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]
_RESIZES = [getattr(aten, name) for name in _RESIZE_NAMES]
_RESIZE_GRADIENTS = [getattr(aten, f"{name}_backward").default for name in (*_RESIZE_NAMES, "_upsample_bicubic2d_aa")]
_lock = threading.RLock()


@contextmanager
def differentiable() -> Iterator[None]:
    """For as long as a forward pass and its backward pass are traced."""
    composites: dict[Any, Callable[..., Any] | None] = {
        aten._scaled_dot_product_attention_math.default: _attention,
        aten.embedding_bag.padding_idx: _embedding_bag,
        **{op.vec: functools.partial(_resize, op.default) for op in _RESIZES},
        **{op.default: None for op in _RESIZES},  # Autograd then uses its own formula.
    }
    keys = private.DispatchKey.CompositeImplicitAutograd, private.DispatchKey.Autograd

    def install(kernels: dict[tuple[Any, Any], Any]) -> None:
        for (op, key), kernel in kernels.items():
            op.py_kernels.pop(key, None)
            op.py_kernels.update({key: kernel} if kernel else {})
            private.forget_dispatch(op)

    with (
        _lock,
        private.ignore_backends(),
        private.python_dispatcher(),
        mock.patch.dict(private.fake_implementations, dict.fromkeys(_RESIZE_GRADIENTS, _predict_resize_gradient)),
    ):
        usual = {(op, key): op.py_kernels.get(key) for op in composites for key in keys}
        install({(op, key): composites[op] for op, key in usual})
        try:
            yield
        finally:
            install(usual)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """The second result would be the weights, which `scaled_dot_product_attention` throws away."""
    if dropout_mask is not None:
        raise NotImplementedError("attention with a dropout_mask has no gradient in Pumice")
    own = 3 if enable_gqa else 2
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    query, key, value = (x.expand(*batch, *x.shape[-own:]) for x in (query, key, value))
    if attn_mask is not None:
        attn_mask.expand(*query.shape[:-1], key.shape[-2])  # Raises if it does not fit.
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=query.device) if dropout_p > 0 else None
    return attention(query, key, value, attn_mask, seed, dropout_p, is_causal, scale)[0], query.new_empty(0)


def _resize(op: Any, x: Tensor, size: Sequence[int] | None, *settings: Any) -> Any:
    *align_corners, factors = settings
    if size is None:
        scaled = zip(x.shape[2:], factors, strict=True)
        size = [n * int(factor) if int(factor) == factor else torch.sym_int(n * factor) for n, factor in scaled]
    return op(x, size, *align_corners, *factors or ())


def _predict_resize_gradient(_mode: Any, _op: Any, gradient: Tensor, _made: Any, shape: Any, *_: Any) -> Tensor:
    """PyTorch's own predictions take no dynamic sizes."""
    return gradient.new_empty(shape)


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> tuple[Tensor, ...]:
    padding = padding if padding is None else padding % table.shape[0]
    settings = by_frequency, mode, sparse, weights, has_last_offset, -1 if padding is None else padding
    if by_frequency or sparse or indices.numel() == 0 or not (table.requires_grad or weights is not None):
        return tuple(aten._embedding_bag.default(table, indices, offsets, *settings))
    bags, length = offsets.shape[0] - has_last_offset, indices.shape[0]
    places = torch.arange(length, device=indices.device)
    bag = torch.searchsorted(offsets.long(), places, right=True) - 1
    bag = bag if padding is None else torch.where(indices == padding, bags, bag)  # One more takes what is left out.
    rows = functional.embedding(indices, table)
    rows = rows if weights is None else rows * weights[:, None]
    zeros = rows.new_zeros(bags + 1, rows.shape[1])
    if mode == 2:  # The first of equal rows gets the gradient.
        owners = bag[:, None].expand(rows.shape)
        largest = zeros.scatter_reduce(0, owners, rows.detach(), "amax", include_self=False)
        winners = torch.where((rows == largest[bag]) | rows.isnan(), places[:, None], length)
        first = torch.full_like(zeros, length, dtype=torch.int64).scatter_reduce(0, owners, winners, "amin")
        y = functional.pad(rows, (0, 0, 0, 1)).gather(0, first)
    else:
        y = zeros.index_add(0, bag, rows)
    if mode == 1:
        y = y / bag.new_zeros(bags + 1).index_add(0, bag, torch.ones_like(bag)).clamp(min=1)[:, None]
    return y[:bags].clone(), *(indices.new_empty(0) for _ in range(3))
