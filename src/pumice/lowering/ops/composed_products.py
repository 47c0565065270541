"""Less common products, said in terms of the plain ones."""

import torch
from torch import Tensor

from pumice.lowering.core.registry import aten, borrow_decompositions, decomposes

borrow_decompositions(aten.addmv.default)


@decomposes(aten.addbmm.default)
def addbmm(shift: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(shift, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = torch.promote_types(a.dtype, torch.float32) if a.is_floating_point() else a.dtype
    halfway = torch.nn.functional.linear(b.to(wide), weight.flatten(0, 1).to(wide)).unflatten(-1, weight.shape[:2])
    y: Tensor = (halfway * a.unsqueeze(-2)).sum(-1).to(a.dtype)
    return y if bias is None else y + bias


@decomposes(aten._int_mm.default)
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()
