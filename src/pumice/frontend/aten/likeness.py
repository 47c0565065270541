"""When two calls of an operator are alike, as far as tracing can tell."""

from collections.abc import Hashable
from typing import Any

import torch

from pumice.frontend.aten.shapes import SYMBOLIC

_PLAIN = (int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Unusual(Exception):
    """A shortcut does not apply, so PyTorch's own way must be taken."""


def layout(x: torch.Tensor) -> Hashable:
    """All that an operator can ask of a tensor while it is traced."""
    if x.layout is not torch.strided or x.is_conj() or x.is_neg() or x.is_nested or x.is_quantized:
        raise Unusual("a tensor is more than its strides say")
    numbers: tuple[Any, ...] = (*x.shape, *x.stride(), x.storage_offset(), x.untyped_storage().nbytes())
    return x.dtype, x.device, *(n if type(n) is int else n.node.expr for n in numbers)


def kind_of(x: Any) -> Any:
    """Of an argument that is no tensor. It tells 1 from 1.0 and True, and 0.0 from -0.0, and compares no sizes."""
    if type(x) in _PLAIN:
        return type(x), x
    if type(x) in (float, complex):
        return repr(x)
    if isinstance(x, SYMBOLIC):
        return type(x), x.node.expr
    raise Unusual(f"an argument is a {type(x).__name__}")
