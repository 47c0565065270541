"""Activation functions. They end up in the epilogues of matrix products, so each is as short as it can be."""

import math

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.promotion import elementwise, pointwise
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Value
from pumice.lowering.math.error_function import normal_cdf
from pumice.plan.dtypes import DType

pointwise(aten.sigmoid)(fn.sigmoid)


@pointwise(aten.relu)
def relu(x: Scalar) -> Scalar:
    return fn.clamp(x, 0)


@pointwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return ops.where(x > 0, x, x * slope)


@pointwise(aten.gelu)
def gelu(x: Scalar, *, approximate: str) -> Scalar:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        scale = math.sqrt(8 / math.pi)
        return x * fn.sigmoid(x * fn.mad(x * x, 0.044715 * scale, scale))
    return x * (ops.apply("normal_cdf", x) if x.dtype is DType.F32 else normal_cdf(x))


@pointwise(aten.silu)
def silu(x: Scalar) -> Scalar:
    return x * fn.sigmoid(x)


@pointwise(aten.mish)
def mish(x: Scalar) -> Scalar:
    grown = fn.fast_exp(fn.clamp(x, high=20.0))
    excess = grown * (grown + 2.0)  # tanh(log(1 + e)) = ((1 + e)^2 - 1) / ((1 + e)^2 + 1)
    return x * fn.fast_div(excess, excess + 2.0)


@pointwise(aten.elu)
def elu(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    return ops.where(x > 0, x * scale, fn.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.celu)
def celu(x: Scalar, alpha: Scalar) -> Scalar:
    return ops.where(x > 0, x, fn.expm1(x / alpha) * alpha)


@pointwise(aten.softplus)
def softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    return ops.where(x * beta > threshold, x, fn.softplus(x * beta) / beta)


@lowers(aten.log_sigmoid_forward)
def log_sigmoid(x: Value) -> tuple[Value, Value]:
    """The second result is what PyTorch keeps for the gradient."""
    return elementwise(lambda v: -fn.softplus(-v), x), elementwise(lambda v: fn.exp(-fn.absolute(v)), x)


@pointwise(aten.hardsigmoid)
def hardsigmoid(x: Scalar) -> Scalar:
    return fn.clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


@pointwise(aten.hardswish)
def hardswish(x: Scalar) -> Scalar:
    return x * hardsigmoid(x)


@pointwise(aten.threshold)
def threshold(x: Scalar, level: Scalar, fill: Scalar) -> Scalar:
    return ops.where(x <= level, fill, x)


@pointwise(aten.hardshrink)
def hardshrink(x: Scalar, width: Scalar) -> Scalar:
    return ops.where(fn.absolute(x) <= width, 0.0, x)
