"""Broadcasting and type promotion, so that an elementwise operator is written as a function of scalars."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from pumice.ir import ops
from pumice.ir.index import Expr
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import result
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Complex, Position, Value, dtype_of, generate, torch_dtype
from pumice.plan.dtypes import DType

F = TypeVar("F", bound=Callable[..., Scalar])


def pointwise(*operators: Any, compares: bool = False) -> Callable[[F], F]:
    """Lowers operators with a function of one element of each operand, which stays usable as such.

    Tensors and numbers alike arrive as scalars of the result's dtype, widened: the result is rounded or wrapped once.
    With `compares`, they have the dtype that they promote to among themselves.
    """

    def register(function: F) -> F:
        @functools.wraps(function)
        def lowering(*arguments: Any, **named: Any) -> Value:
            if not compares:
                return elementwise(function, *arguments, **named)
            dtype = promoted_dtype(arguments)
            return elementwise(function, *(as_value(x, dtype) for x in arguments), within=dtype)

        lowers(*operators)(lowering)
        return function

    return register


def elementwise(function: Callable[..., Scalar], *arguments: Any, within: DType | None = None, **named: Any) -> Value:
    """The result of the operator being lowered, computed `within` a dtype that is by default its own."""
    spec = result()
    dtype = within or spec.dtype

    def element(at: Position) -> Scalar:
        def read(x: Any) -> Any:
            return operand(x, dtype, at) if isinstance(x, Value | Scalar | Expr | int | float) else x

        return function(*map(read, arguments), **{name: read(x) for name, x in named.items()})

    return generate(spec.shape, spec.dtype, element)


def operand(x: Value | Operand, dtype: DType, at: Position) -> Scalar:
    """An operand at a position of the result, promoted to `dtype` and then widened."""
    element = x[at[len(at) - x.rank :]] if isinstance(x, Value) else _number(x)
    # As in PyTorch, a number that scales a half tensor is not first rounded to half.
    if not dtype.is_float or (isinstance(x, Value) and x.rank > 0):
        element = ops.scalar(element, dtype)
    return ops.scalar(element, ops.computed_in(dtype))


def as_value(x: Value | Operand, dtype: DType) -> Value:
    return x.to(dtype) if isinstance(x, Value) else generate((), dtype, lambda _: _number(x))


def _number(x: Operand) -> Operand:
    """A size is an int64 to PyTorch, and wraps as one if it is converted."""
    return ops.scalar(x, DType.I64) if isinstance(x, Expr) else x


def promoted_dtype(operands: Iterable[Any]) -> DType:
    """What PyTorch promotes one or two operands to. Numbers count for least, then tensors with no dimensions."""
    first, *others = map(_stand_in, operands)
    return dtype_of(torch.result_type(first, others[0] if others else first))


def _stand_in(x: Any) -> Any:
    if isinstance(x, Complex):
        real = _stand_in(x.real)
        return torch.empty_like(real, dtype=real.dtype.to_complex())
    if isinstance(x, Value):
        return torch.empty((1,) * min(x.rank, 1), dtype=torch_dtype(x.dtype), device="meta")
    if isinstance(x, Scalar):
        return 0.0 if x.dtype.is_float else False if x.dtype is DType.BOOL else 0
    return 0 if isinstance(x, Expr) else x
