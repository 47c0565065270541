"""Operators on lists of tensors, as optimizers and moving averages use them: one plain operator for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.lowering.core.registry import aten, decomposes

_AS_NAMED = (
    "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma log log10 "
    "log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _AS_NAMED.split()} | {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    return [function(*(x[at] if isinstance(x, list | tuple) else x for x in args), **kwargs) for at in range(count)]


def _serves(name: str, overload: Any) -> bool:
    kind = str(overload).rpartition(".")[2]
    is_list_of_numbers = name.startswith("addc") and kind == "Tensor"
    return kind in ("default", "List", "Scalar", "ScalarList", "ScalarAndTensor", "Tensor") and not is_list_of_numbers


for _name, _function in _FUNCTIONS.items():
    _overloads = getattr(aten, f"_foreach_{_name}").overloads()
    decomposes(*filter(partial(_serves, _name), _overloads))(partial(_each, _function))
