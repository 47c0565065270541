"""Tensors made from numbers and positions. Most take no memory: their readers work each element out."""

from collections.abc import Callable
from typing import Any

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.index_ranges import maximum
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import current, result
from pumice.lowering.core.promotion import as_value, operand
from pumice.lowering.core.registry import aten, lowers, prims
from pumice.lowering.core.value import Declined, Position, Value, constant, generate, torch_dtype
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature
from pumice.weights.recipes import literal


def filled(fill: Value | Operand) -> Value:
    spec = result()
    return as_value(fill, spec.dtype).expand(spec.shape)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
def zeros(*_: object) -> Value:
    """Even an `empty` tensor is zeros, so that replays agree."""
    return filled(0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: object) -> Value:
    return filled(1)


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(*arguments: Any) -> Value:
    return filled(arguments[-1])


@lowers(aten.arange.default)
def arange(_end: Operand) -> Value:
    return progression(0, 1)


@lowers(aten.arange.start, aten.arange.start_step)
def arange_from(start: Operand, end: Operand, step: Operand = 1) -> Value:
    if _are_known(start, end, step) and not all(map(_is_whole, (start, step))):
        return _worked_out(aten.arange.start_step)(start, end, step)
    return progression(start, step)


@lowers(prims.iota)
def iota(_length: Index, *, start: Operand, step: Operand) -> Value:
    return progression(start, step)


def progression(start: Operand, step: Operand) -> Value:
    """Integers stay index arithmetic while they fit, so that masks and look-ups made from them simplify."""
    spec = result()
    dtype = ops.computed_in(spec.dtype)
    first, stride = ops.scalar(start, dtype), ops.scalar(step, dtype)
    return generate(spec.shape, spec.dtype, lambda at: ops.scalar(at[0], dtype) * stride + first)


def _are_known(*arguments: object) -> bool:
    return all(isinstance(x, int | float | complex) for x in arguments)


def _is_whole(x: Operand) -> bool:
    return isinstance(x, int | float) and x % 1 == 0 and (result().dtype.is_integer or abs(x) < 1 << 16)


def _worked_out(operator: Any) -> Callable[..., Value]:
    """For a factory whose arguments are all known. PyTorch computes these in float64, which kernels may lack."""
    return lambda *arguments: constant(literal(operator(*arguments, dtype=torch_dtype(result().dtype))))


for _operator in (aten.hann_window.default, aten.hann_window.periodic):
    lowers(_operator)(_worked_out(_operator))


@lowers(aten.linspace.default, aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(start: Value | Operand, end: Value | Operand, steps: Index) -> Value:
    if _are_known(start, end, steps):
        return _worked_out(aten.linspace.default)(start, end, steps)
    dtype = result().dtype
    return _spaced(as_value(start, dtype), as_value(end, dtype), steps)


@lowers(aten.logspace.default, aten.logspace.Tensor_Tensor, aten.logspace.Tensor_Scalar, aten.logspace.Scalar_Tensor)
def logspace(start: Value | Operand, end: Value | Operand, steps: Index, base: float) -> Value:
    if _are_known(start, end, steps):
        return _worked_out(aten.logspace.default)(start, end, steps, base)
    dtype = result().dtype
    exponents = _spaced(as_value(start, dtype), as_value(end, dtype), steps)
    return generate(exponents.shape, dtype, lambda at: fn.power(base, exponents[at]))


def _spaced(start: Value, end: Value, steps: Index) -> Value:
    """From both ends toward the middle, so that both are exact."""
    dtype = ops.computed_in(start.dtype) if start.dtype.is_float else DType.F64
    if dtype is DType.F64 and not current().target.has(Feature.FLOAT64):
        raise Declined("rounds float64 steps to integers, and the target has no float64")

    def element(at: Position) -> Scalar:
        (i,), first, last = at, operand(start, dtype, ()), operand(end, dtype, ())
        step, is_early = (last - first) / maximum(steps - 1, 1), ops.less(i, maximum(steps // 2, 1))
        return ops.where(is_early, first + step * i, last - step * (steps - 1 - i))

    return Value((steps,), dtype, element)


@lowers(aten.eye)
def eye(*_: object) -> Value:
    spec = result()
    return generate(spec.shape, spec.dtype, lambda at: ops.eq(at[0], at[1]))
