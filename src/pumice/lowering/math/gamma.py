"""The gamma function's family: its logarithm, its derivatives, its incomplete forms, and Hurwitz's zeta."""

import math

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.promotion import elementwise, pointwise
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Value
from pumice.lowering.math.approximation import Series, mp
from pumice.lowering.math.error_function import normal_cdf
from pumice.plan.dtypes import DType

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_ZETA_TERMS = 10  # Summed one by one, before the Euler-Maclaurin formula takes over.
_NEARLY_NORMAL = 1e4  # From this shape on, the cube root of a gamma variable is normal to float32's precision.
_GAMMA_ROUNDS = 1024

_lgamma_between_zeros = Series(lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), 1, 3)
_stirling_remainder = Series(lambda u: mp.loggamma(1 / u) + (1 / u - 0.5) * mp.log(u) + 1 / u - _HALF_LOG_TAU, 0, 1 / 3)
_digamma_remainder = Series(lambda u: mp.digamma(1 / u) + mp.log(u), 0, 1 / 3)


def _positive_lgamma(x: Scalar) -> Scalar:
    small, logarithm = x < 1.0, fn.log(x)
    zeros = (x - 1.0) * ops.where(small, x, x - 2.0)
    near = zeros * _lgamma_between_zeros(ops.where(small, x + 1.0, x)) - ops.where(small, logarithm, 0.0)
    far = fn.mad(x - 0.5, logarithm - 1.0, _stirling_remainder(1.0 / x) + (_HALF_LOG_TAU - 0.5))
    return ops.where(x < 3.0, near, far)


@pointwise(aten.lgamma)
def lgamma(x: Scalar) -> Scalar:
    mirrored = _positive_lgamma(ops.where(x < 0, 1.0 - x, fn.absolute(x)))
    reflected = math.log(math.pi) - fn.log(fn.absolute(fn.sin_pi(x))) - mirrored
    return fn.cases(((x <= 0) & fn.is_whole(x), fn.INF), (x < 0, reflected), otherwise=mirrored)


@pointwise(aten.digamma)
def digamma(x: Scalar) -> Scalar:
    y = ops.where(x < 0, 1.0 - x, x)
    mirrored = fn.log(y + 3.0) + _digamma_remainder(1.0 / (y + 3.0)) - 1.0 / (y + 2.0) - 1.0 / (y + 1.0) - 1.0 / y
    angle = math.pi * (x - fn.round_to_even(x))
    reflected = ops.where(fn.is_whole(x), fn.NAN, mirrored - math.pi * fn.cos(angle) / fn.sin(angle))
    return ops.where(x < 0, reflected, mirrored)


def _positive_zeta(x: Scalar, q: Scalar) -> Scalar:
    def add_term(k: Index, state: tuple[Scalar, ...]) -> tuple[Scalar]:
        return (state[0] + fn.power(q + (_ZETA_TERMS - 1 - k), -x),)

    edge = q + _ZETA_TERMS
    correction, factor = ops.scalar(0.5, x.dtype), x / edge
    for k in range(2, 20 if x.dtype is DType.F64 else 10, 2):
        correction = fn.mad(factor, float(mp.bernoulli(k) / mp.factorial(k)), correction)
        factor *= (x + (k - 1)) * (x + k) / (edge * edge)
    term = fn.power(edge, -x)
    rest = fn.power(edge, 1.0 - x) / (x - 1.0) + ops.where(term > 0, term * correction, 0.0)
    return ops.fold(_ZETA_TERMS, (rest,), add_term)[0]


@pointwise(aten.special_zeta)
def zeta(x: Scalar, q: Scalar) -> Scalar:
    fraction = q - fn.floor(q)
    from_zero = _positive_zeta(x, ops.where(q < 0, fraction, q))
    below_zero = _positive_zeta(x, fn.ceil(q) - q) - _positive_zeta(x, 1.0 - q)
    signed = fn.cases((~fn.is_whole(x), fn.NAN), (fn.is_whole(0.5 * x), below_zero), otherwise=-below_zero)
    poles = (ops.eq(x, 1), fn.INF), (x < 1.0, fn.NAN), ((q <= 0) & fn.is_whole(q), fn.INF)
    return fn.cases(*poles, (q < 0, from_zero + signed), otherwise=from_zero)


def _trigamma(x: Scalar) -> Scalar:
    mirrored = _positive_zeta(ops.const(2, x.dtype), ops.where(x < 0.5, 1.0 - x, x))
    # As in PyTorch, pi x is rounded before its sine is taken, so the poles below zero are large but finite.
    sine = fn.sin(math.pi * x)
    return ops.where(x < 0.5, math.pi**2 / (sine * sine) - mirrored, mirrored)


@lowers(aten.polygamma)
def polygamma(order: int, x: Value) -> Value:
    if order < 2:
        return elementwise(_trigamma if order else digamma, x)
    scale = -((-1) ** order) * float(mp.factorial(order))
    return elementwise(lambda v: scale * zeta(ops.const(order + 1, v.dtype), v), x)


def _log_ratio(x: Scalar, a: Scalar) -> Scalar:
    return ops.where(x + x > a, fn.log1p((x - a) / a), fn.log(x / a))


def log_gamma_density(a: Scalar, x: Scalar) -> Scalar:
    """log(x^a exp(-x) / gamma(a)). For a large shape, the large terms are cancelled by hand."""
    stirling = a * _log_ratio(x, a) - (x - a) + 0.5 * fn.log(a) - _HALF_LOG_TAU - _stirling_remainder(1.0 / a)
    return ops.where(a < 3.0, a * fn.log(x) - x - _positive_lgamma(a), stirling)


def _incomplete(a: Scalar, x: Scalar, *, upper: bool) -> Scalar:
    """The regularised lower or upper part. Whichever is smaller is computed, and the other is its complement."""
    if a.dtype is DType.F64:
        raise Declined("is not implemented to the accuracy of float64")
    rounds = ops.to_index(40.0 + 8.0 * fn.sqrt(a), _GAMMA_ROUNDS)
    zero = ops.const(0, a.dtype)

    def evaluate(done: Index, state: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
        """The power series and Legendre's continued fraction, both from the inside out."""
        series, fraction = state
        k = ops.scalar(rounds - done, a.dtype)
        return (series + 1.0) * x / (a + k), k * (a - k) / (x - a + 2.0 * k + 1.0 + fraction)

    series, fraction = ops.fold(_GAMMA_ROUNDS, (zero, zero), evaluate, rounds)
    density = fn.exp(log_gamma_density(a, x))
    below = x < a + 1.0
    smaller = density * ops.where(below, (series + 1.0) / a, 1.0 / (x - a + 1.0 + fraction))
    deviations = (fn.expm1(_log_ratio(x, a) / 3.0) + 1.0 / (9.0 * a)) * 3.0 * fn.sqrt(a)
    undefined = (a < 0) | (x < 0) | (ops.eq(a, x) & (ops.eq(a, 0) | fn.isinf(a)))
    return fn.cases(
        (undefined, fn.NAN),
        ((ops.eq(a, 0) & (x > 0)) | fn.isinf(x), float(not upper)),
        (ops.eq(x, 0) | fn.isinf(a), float(upper)),
        (a > _NEARLY_NORMAL, normal_cdf(-deviations if upper else deviations)),
        otherwise=ops.where(~below if upper else below, smaller, 1.0 - smaller),
    )


@pointwise(aten.igamma)
def igamma(a: Scalar, x: Scalar) -> Scalar:
    return _incomplete(a, x, upper=False)


@pointwise(aten.igammac)
def igammac(a: Scalar, x: Scalar) -> Scalar:
    return _incomplete(a, x, upper=True)
