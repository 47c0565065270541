"""Random operators. They follow PyTorch's distributions, not its sequence of numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import best_position, mapped, reduced
from pumice.lowering.core.builder import check, require, result, settle, softmax
from pumice.lowering.core.promotion import as_value, operand
from pumice.lowering.core.random_bits import Stream, noise
from pumice.lowering.core.registry import aten, lowers, lowers_complex
from pumice.lowering.core.value import Complex, Position, Value, generate, real_dtype, torch_dtype
from pumice.lowering.math.gamma import log_gamma_density
from pumice.lowering.ops.complex import view_as_complex
from pumice.lowering.ops.scans import scanned
from pumice.lowering.ops.sorting import order
from pumice.plan.dtypes import DType

_ATTEMPTS = 16  # Of a rejection sampler. Each succeeds at least three times in four.
_COUNTED_UP_TO = 10.0  # The highest Poisson rate that is sampled by counting.


def _drawn(sample: Callable[..., Operand], *parameters: Value | Operand, generator: object = None) -> Value:
    """The operator's result, where each element is `sample` of its own stream and its parameters, as floats."""
    spec = result()
    streams, dtype = noise(spec.shape, generator), _working_dtype()
    return generate(
        spec.shape, spec.dtype, lambda at: sample(streams[at], *(operand(p, dtype, at) for p in parameters))
    )


def _working_dtype() -> DType:
    return DType.F64 if result().dtype is DType.F64 else DType.F32


def _expect(parameter: Value | Operand, valid: Callable[[Scalar], Scalar], message: str) -> None:
    check(as_value(parameter, DType.F32), lambda x: ~valid(x), message)


@lowers(aten.rand, aten.rand_like)
def rand(*_: object, generator: object = None) -> Value:
    return _drawn(lambda stream: stream.uniform(result().dtype), generator=generator)


@lowers(aten.uniform)
def uniform(_x: Value, low: Operand, high: Operand, *, generator: object) -> Value:
    dtype = result().dtype

    def sample(stream: Stream, low: Scalar, high: Scalar) -> Scalar:
        drawn, end = (ops.cast(x, dtype) for x in (fn.mad(stream.uniform(dtype), high - low, low), high))
        return ops.where(drawn < end, drawn, ops.cast(low, dtype))

    return _drawn(sample, low, high, generator=generator)


@lowers(aten.randn, aten.randn_like)
def randn(*_: object, generator: object = None) -> Value:
    return normal(0.0, 1.0, generator=generator)


@lowers_complex(aten.randn, aten.randn_like)
def complex_randn(*_: object, generator: object = None) -> Complex:
    shape, dtype = result().shape, real_dtype(result().dtype)
    streams = noise((*shape, 2), generator)
    return view_as_complex(generate(streams.shape, dtype, lambda at: streams[at].normal(dtype) * math.sqrt(0.5)))


@lowers(aten.normal)
def normal(mean: Value | Operand, std: Value | Operand, *_: object, generator: object) -> Value:
    _expect(std, lambda x: x >= 0, "a standard deviation is negative or NaN")
    return _drawn(lambda stream, m, s: fn.mad(stream.normal(m.dtype), s, m), mean, std, generator=generator)


@lowers(aten.normal_functional)
def normal_like(_x: Value, mean: Operand, std: Operand, *, generator: object) -> Value:
    return normal(mean, std, generator=generator)


@lowers(aten.log_normal)
def log_normal(_x: Value, mean: Operand, std: Operand, *, generator: object) -> Value:
    return _drawn(lambda stream, m, s: fn.exp(fn.mad(stream.normal(m.dtype), s, m)), mean, std, generator=generator)


@lowers(aten.exponential)
def exponential(_x: Value, rate: Operand, *, generator: object) -> Value:
    least = torch.finfo(torch_dtype(result().dtype)).tiny / 1024 if result().dtype is DType.F16 else 0.0
    return _drawn(lambda stream, r: fn.clamp(stream.exponential(r.dtype) / r, least), rate, generator=generator)


@lowers(aten.geometric)
def geometric(_x: Value, p: Operand, *, generator: object) -> Value:
    return _drawn(lambda stream, p: fn.ceil(stream.exponential(p.dtype) / -fn.log1p(-p)), p, generator=generator)


@lowers(aten.cauchy)
def cauchy(_x: Value, median: Operand, sigma: Operand, *, generator: object) -> Value:
    def sample(stream: Stream, median: Scalar, sigma: Scalar) -> Scalar:
        angle = math.pi * (stream.uniform(median.dtype) - 0.5)
        return fn.mad(fn.sin(angle) / fn.cos(angle), sigma, median)

    return _drawn(sample, median, sigma, generator=generator)


# Coins


@lowers(aten.bernoulli)
def bernoulli(x: Value, p: Value | Operand | None = None, *, generator: object) -> Value:
    p = x if p is None else p
    _expect(p, lambda p: (p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    return _drawn(lambda stream, p: stream.uniform(p.dtype) < p, p, generator=generator)


@lowers(aten.native_dropout)
def dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or p == 0:
        return x, generate(x.shape, DType.BOOL, lambda _: True)
    streams, scale, wide = noise(x.shape), 1 / (1 - p) if p < 1 else 0.0, x.widened()
    kept = generate(x.shape, DType.BOOL, lambda at: streams[at].uniform(DType.F32) >= p)
    return generate(x.shape, x.dtype, lambda at: wide[at] * ops.cast(kept[at], wide.dtype) * scale), kept


@lowers(aten.rrelu_with_noise_functional)
def rrelu(x: Value, slopes: Value, low: float, high: float, training: bool, generator: object) -> tuple[Value, Value]:
    if not training:
        return mapped(lambda v: ops.where(v > 0, v, v * ((low + high) / 2)), x.widened()), slopes

    def slope(stream: Stream, v: Scalar) -> Scalar:
        return ops.where(v <= 0, fn.mad(stream.uniform(v.dtype), high - low, low), 1.0)

    slopes = _drawn(slope, x, generator=generator)
    return mapped(lambda v, s: v * s, x.widened(), slopes.widened()), slopes


# Integers


def _integers(low: Value | Index, high: Value | Index, generator: object) -> Value:
    """From low to high - 1. The remainder of 63 bits favours no value by more than the range's share of them."""

    def sample(stream: Stream) -> Scalar:
        first, end = (operand(x, DType.I64, ()) for x in (low, high))
        span, bits = end - first, stream.integer()
        if isinstance(low, int) and isinstance(high, int) and high - low >= 1 << 63:
            return bits if high - low == 1 << 64 else first + (bits & (1 << 63) - 1)
        bits &= (1 << 63) - 1
        return first + (bits - bits / ops.maximum(span, 1) * span)

    if isinstance(high, Value):
        check(high.to(DType.I64), lambda end: end <= 0, "there is no integer from 0 to below {value} to draw")
    elif not isinstance(low, Value):
        require(low + 1, high, "the range of integers to draw from is empty")
    return _drawn(sample, generator=generator)


@lowers(aten.randint)
def randint(*arguments: Any, generator: object = None) -> Value:
    low, high, _size = (0, *arguments)[-3:]
    return _integers(low, high, generator)


@lowers(aten.randint_like)
def randint_like(_x: Value, *bounds: Value | Index, generator: object = None) -> Value:
    low, high = (0, *bounds)[-2:]
    return _integers(low, high, generator)


@lowers(aten.random)
def random(x: Value, *bounds: int | None, generator: object) -> Value:
    """With no upper bound, up to the last integer that the dtype holds with all those below it."""
    low, high = (0, *(bounds or (None,)))[-2:]
    if high is None:
        dtype = x.dtype
        high = 1 + (int(2 / torch.finfo(torch_dtype(dtype)).eps) if dtype.is_float else ops.integer_range(dtype)[1])
    return _integers(low or 0, high, generator)


@lowers(aten.randperm)
def randperm(length: Index, *, generator: object = None) -> Value:
    streams = noise((length,), generator)
    return order(settle(generate((length,), DType.I64, lambda at: streams[at].integer())), 0)


@lowers(aten.multinomial)
def multinomial(weights: Value, samples: Index, replacement: bool, *, generator: object) -> Value:
    weights, last = weights.widened(), weights.rank - 1
    check(weights, lambda w: ~((w >= 0) & (w < fn.INF)), "a probability to sample by is negative, infinite or NaN")
    check(settle(reduced("max", weights, [last])), lambda top: top <= 0, "the probabilities to sample by are all zero")
    if replacement and samples != 1:
        return _with_replacement(weights, generator)
    # Each category runs a race, at a speed that is its weight.
    streams = noise(weights.shape, generator)
    pace = settle(
        generate(weights.shape, weights.dtype, lambda at: weights[at] / streams[at].exponential(weights.dtype))
    )
    if samples == 1:
        return best_position(pace, [last], largest=True).reshape(result().shape)
    ranking = (
        order(pace, last, descending=True, keep=samples)
        if isinstance(samples, int)
        else order(pace, last, descending=True)
    )
    return ranking.reindex(result().shape, lambda at: at)


def _with_replacement(weights: Value, generator: object) -> Value:
    """Bisects the running total."""
    categories, last = weights.shape[-1], weights.rank - 1
    # Rounding may make a parallel scan rise where the weight is zero, and such a category must never be drawn.
    steps = mapped(lambda w, total: ops.where(w > 0, total, 0.0), weights, settle(scanned("add", weights, last)))
    totals = settle(scanned("max", steps, last), pinned=True)
    streams = noise(result().shape, generator)
    rounds = (categories if isinstance(categories, int) else 1 << 30).bit_length()

    def category(at: Position) -> Scalar:
        row = at[:-1]
        mark = streams[at].uniform(weights.dtype) * totals[(*row, categories - 1)]

        def halve(_: Index, span: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
            low, high = span
            middle = low + (high - low >> 1)
            reached = (totals[(*row, ops.to_index(middle, categories))] > mark) | ops.eq(low, high)
            return ops.where(reached, low, middle + 1), ops.where(reached, middle, high)

        return ops.fold(rounds, (ops.const(0, DType.I32), ops.scalar(categories - 1, DType.I32)), halve)[0]

    return generate(result().shape, result().dtype, category)


# Rejection samplers


def _accepted(attempt: Callable[[Index], tuple[Scalar, Scalar]], fallback: Scalar) -> Scalar:
    """One of the proposals that pass their test. Which does not matter, since attempts are independent."""

    def retry(number: Index, best: tuple[Scalar, ...]) -> tuple[Scalar]:
        proposal, passed = attempt(number)
        return (ops.where(passed, proposal, best[0]),)

    return ops.fold(_ATTEMPTS, (fallback,), retry)[0]


def _log_gamma_variate(stream: Stream, shape: Scalar) -> Scalar:
    """By Marsaglia and Tsang's method. A small shape's sample may be too small for a float, but not its logarithm."""
    d = ops.where(shape < 1.0, shape + 1.0, shape) - 1 / 3

    def attempt(number: Index) -> tuple[Scalar, Scalar]:
        z = stream.normal(d.dtype, 3 * number + 1)
        log_v = 3.0 * fn.log1p(z * fn.rsqrt(9.0 * d))
        return log_v, -stream.exponential(d.dtype, 3 * number + 3) < 0.5 * z * z + d * (log_v - fn.expm1(log_v))

    shrink = ops.where(shape < 1.0, stream.exponential(d.dtype) / shape, 0.0)
    return fn.log(d) + _accepted(attempt, ops.const(0, d.dtype)) - shrink


@lowers(aten._standard_gamma)
def standard_gamma(shape: Value, generator: object) -> Value:
    tiny = torch.finfo(torch_dtype(shape.dtype)).tiny
    return _drawn(lambda stream, a: fn.clamp(fn.exp(_log_gamma_variate(stream, a)), tiny), shape, generator=generator)


@lowers(aten._sample_dirichlet)
def dirichlet(shape: Value, generator: object) -> Value:
    limits = torch.finfo(torch_dtype(shape.dtype))
    shares = softmax(settle(_drawn(_log_gamma_variate, shape, generator=generator), pinned=True), -1)
    return mapped(lambda share: fn.clamp(share, limits.tiny, 1 - limits.eps / 2), shares)


def _poisson_variate(stream: Stream, rate: Scalar) -> Scalar:
    """Small rates by inverting the distribution, and large ones by Hoermann's transformed rejection."""
    zero, mark = ops.const(0, rate.dtype), stream.uniform(rate.dtype)

    def count_up(k: Index, state: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        count, left, mass = state
        passes = (left >= mass) & (mass > 1e-9)  # Rounding may leave the total short of 1.
        return count + ops.cast(passes, rate.dtype), left - mass, mass * rate / (k + 1)

    b = 0.931 + 2.53 * fn.sqrt(rate)
    a = 0.02483 * b - 0.059

    def attempt(number: Index) -> tuple[Scalar, Scalar]:
        u, v = stream.uniform(rate.dtype, 2 * number + 1) - 0.5, stream.uniform(rate.dtype, 2 * number + 2)
        margin = 0.5 - fn.absolute(u)
        k = fn.floor((2.0 * a / margin + b) * u + rate + 0.43)
        log_hat = fn.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        log_mass = ops.where(k < 1.0, -rate, log_gamma_density(k, rate) - fn.log(k))
        return k, (k >= 0) & (margin > 0) & (log_hat <= log_mass)

    counted = ops.fold(40, (zero, mark, fn.exp(-rate)), count_up)[0]
    return ops.where(rate <= _COUNTED_UP_TO, counted, _accepted(attempt, fn.floor(rate)))


@lowers(aten.poisson)
def poisson(rate: Value, generator: object) -> Value:
    _expect(rate, lambda r: r >= 0, "a Poisson rate is negative or NaN")
    return _drawn(_poisson_variate, rate, generator=generator)
