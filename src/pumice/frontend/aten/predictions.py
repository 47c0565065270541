"""Corrects what PyTorch predicts of some operators while tracing, where its own kernels give something else.

PyTorch 2.11 traces counts and inverse indices with the dtype of the input. Runs along a dimension that is counted from
the end get the wrong shape. A library's operator, such as torchvision's `nms`, may be taken to give at least two rows.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from pumice.frontend import private
from pumice.frontend.aten.operators import aten


def _unique(predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    values, *numbers = predict(*args, **kwargs)
    return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in numbers)


def _runs(predict: Callable[..., Any], mode: Any, op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("return_inverse", "return_counts", "dim"), args, strict=False)) | kwargs
    if given.get("dim") is not None:
        given = {"return_inverse": True, "return_counts": True, "dim": given["dim"] % max(x.dim(), 1)}
    return _unique(predict, mode, op, x, **given)


def _bincount(predict: Callable[..., Any], mode: Any, op: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    counts = predict(mode, op, x, weights, minlength)
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _runs,
    aten.bincount.default: _bincount,
}


def _any_size(context: Any, *, min: int = 0, max: int | None = None) -> Any:
    return context.new_dynamic_size(min=min, max=max)


@contextmanager
def corrected_predictions() -> Iterator[None]:
    known = private.fake_implementations
    usual = {op: known[op] for op in _CORRECTIONS if op in known}
    known.update({op: functools.partial(_CORRECTIONS[op], predict) for op, predict in usual.items()})
    try:
        with mock.patch.object(private.FakeImplCtx, "create_unbacked_symint", _any_size):
            yield
    finally:
        known.update(usual)
