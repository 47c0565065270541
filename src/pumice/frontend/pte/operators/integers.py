"""Arithmetic on sizes, and on integers that a model reads out of a tensor."""

import builtins
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pumice.frontend.pte.operators.registry import means


@dataclass(frozen=True)
class Position:
    """``base + offset``, where ``base`` is data, such as the position in a language model's cache.

    ExecuTorch takes such a number to the host. Here it stays a tensor, so the model stays in one piece on the GPU. The
    offset is kept apart so that ``x[p : p + n]`` has a length that is known without the data.
    """

    base: Tensor
    offset: int = 0

    def tensor(self) -> Tensor:
        return self.base + self.offset


def as_tensor(value: Any) -> Any:
    return value.tensor() if isinstance(value, Position) else value


def positions(start: int | Position, count: int) -> Tensor:
    """The ``count`` integers from ``start`` on."""
    steps: Tensor = torch.arange(count) + as_tensor(start)
    return steps


@means("aten._local_scalar_dense")
def item(x: Tensor) -> Position | Tensor:
    x = x.reshape(())
    return x if x.is_floating_point() or x.dtype == torch.bool else Position(x.long())


@means("et_vk.select_as_symint")
def select_as_symint(x: Tensor, dim: int, index: int) -> Position | Tensor:
    return item(x.select(int(dim), int(index)))


@means("aten.sym_size")
def size(x: Tensor, dim: int) -> int:
    return x.shape[int(dim)]


@means("aten.sym_numel")
def numel(x: Tensor) -> int:
    return x.numel()


@means("executorch_prim.add")
def add(a: Any, b: Any) -> Any:
    if isinstance(b, Position):
        a, b = b, a
    if isinstance(a, Position) and isinstance(b, int | torch.SymInt):
        return Position(a.base, a.offset + b)  # type: ignore[arg-type]
    return _arithmetic(operator.add)(a, b)


@means("executorch_prim.sub")
def sub(a: Any, b: Any) -> Any:
    if isinstance(a, Position) and isinstance(b, Position) and a.base is b.base:
        return a.offset - b.offset
    return add(a, -b) if isinstance(b, int | torch.SymInt) else _arithmetic(operator.sub)(a, b)


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result = function(*map(as_tensor, operands))
        return item(result) if isinstance(result, Tensor) else result

    return apply


for _module, _names in (
    (operator, ("mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")),
    (torch, ("sym_float", "sym_int", "sym_max", "sym_min", "sym_not", "sym_ite")),
    (math, ("ceil", "floor", "trunc")),
    (builtins, ("round",)),
):
    for _name in _names:
        means(f"executorch_prim.{_name}")(_arithmetic(getattr(_module, _name)))


@means("aten.slice_copy")
def slice_(x: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    if not isinstance(start, Position) and not isinstance(end, Position):
        sliced: Tensor = torch.ops.aten.slice.Tensor(x, int(dim), whole(start), whole(end), whole(step))
        return sliced
    length = sub(end, start) if isinstance(start, Position) and end is not None else None
    if not isinstance(length, int | torch.SymInt):
        raise NotImplementedError("the length of the slice depends on data")
    return x.index_select(int(dim), positions(start, length)[:: whole(step)])  # type: ignore[arg-type]


@means("aten.select_copy")
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    if not isinstance(index, Position):
        return x.select(int(dim), whole(index))
    at = index.tensor().reshape(1)
    return x.index_select(int(dim), torch.where(at < 0, at + x.shape[int(dim)], at)).squeeze(int(dim))


def whole(number: Any) -> Any:
    """Undo a blob's sharing of equal scalars, by which an integer can arrive as 1.0 or True."""
    return int(number) if isinstance(number, bool | float) else number
