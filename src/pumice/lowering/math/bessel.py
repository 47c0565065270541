"""Bessel functions of orders 0 and 1, and Airy's Ai.

Near zero each is a series, beside a logarithm if it has a pole. Far out it is an exponential or a wave, times a
series in 1 / x.
"""

import math
from collections.abc import Callable
from typing import Any

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.promotion import pointwise
from pumice.lowering.core.registry import aten
from pumice.lowering.math.approximation import Series, mp, on_half_line

_WAVES_FROM = 4.0
_DECAY_FROM = 2.0


def _with_parity(function: Callable[[Any], Any], order: int, reach: float) -> Callable[[Scalar], Scalar]:
    """An even or odd function, for |x| <= reach."""
    series = Series(lambda z: function(mp.sqrt(z)) / mp.sqrt(z) ** order, 0, reach**2)
    return lambda x: series(x * x) * fn.whole_power(x, order)


def _wave(hankel: Callable[[Any], Any], start: float) -> Callable[[Scalar], tuple[Scalar, Scalar]]:
    """Both parts of a complex function that tends to a multiple of exp(ix) / sqrt(x), for x >= start."""

    def envelope(u: Any) -> Any:
        return hankel(1 / u) * mp.expj(-1 / u) / mp.sqrt(u)

    real, imag = Series(lambda u: envelope(u).real, 0, 1 / start), Series(lambda u: envelope(u).imag, 0, 1 / start)

    def parts(x: Scalar) -> tuple[Scalar, Scalar]:
        p, q, cosine, sine = real(1.0 / x), imag(1.0 / x), fn.cos(x), fn.sin(x)
        return (p * cosine - q * sine) * fn.rsqrt(x), (p * sine + q * cosine) * fn.rsqrt(x)

    return parts


def _decay(function: Callable[[Any], Any], start: float) -> Callable[[Scalar], Scalar]:
    """exp(x) times a function that tends to a multiple of exp(-x) / sqrt(x), for x >= start."""
    series = Series(lambda u: function(1 / u) * mp.exp(1 / u) / mp.sqrt(u), 0, 1 / start)
    return lambda x: series(1.0 / x) * fn.rsqrt(x)


class _Bessel:
    """The functions of one order, named by their usual letters. An `e` takes out the exponential."""

    def __init__(self, order: int) -> None:
        self._order = n = order
        self._waves = _wave(lambda x: mp.hankel1(n, x), _WAVES_FROM)
        self._j = _with_parity(lambda x: mp.besselj(n, x), n, _WAVES_FROM)
        self._y_without_pole = _with_parity(
            lambda x: mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x), n, _WAVES_FROM
        )
        self._flat_ie = on_half_line(lambda x: mp.besseli(n, x) * mp.exp(-x) * mp.sqrt(1 + x) * (1 + 1 / x) ** n, 4.0)
        self._i = _with_parity(lambda x: mp.besseli(n, x), n, _DECAY_FROM)
        self._k_without_pole = _with_parity(
            lambda x: mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x) - n / x, n, _DECAY_FROM
        )
        self._far_ke = _decay(lambda x: mp.besselk(n, x), _DECAY_FROM)

    def j(self, x: Scalar) -> Scalar:
        size = fn.absolute(x)
        far = self._waves(size)[0]
        return ops.where(size <= _WAVES_FROM, self._j(x), ops.where(x < 0, -far, far) if self._order else far)

    def y(self, x: Scalar) -> Scalar:
        pole = fn.log(x) * self._j(x) - self._order / x
        near = fn.mad(pole, 2 / math.pi, self._y_without_pole(x))
        return fn.cases((ops.eq(x, 0), -fn.INF), (x <= _WAVES_FROM, near), otherwise=self._waves(x)[1])

    def ie(self, x: Scalar) -> Scalar:
        size = fn.absolute(x)
        scaled = self._flat_ie(size) * fn.rsqrt(1.0 + size) * fn.whole_power(x / (1.0 + size), self._order)
        return ops.where(fn.isinf(x), 0.0, scaled)

    def i(self, x: Scalar) -> Scalar:
        return self.ie(x) * fn.exp(fn.absolute(x))

    def _near_k(self, x: Scalar) -> Scalar:
        pole = self._order / x - (-1) ** self._order * fn.log(x) * self._i(x)
        return ops.where(ops.eq(x, 0), fn.INF, self._k_without_pole(x) + pole)

    def k(self, x: Scalar) -> Scalar:
        return ops.where(x <= _DECAY_FROM, self._near_k(x), self._far_ke(x) * fn.exp(-x))

    def ke(self, x: Scalar) -> Scalar:
        return ops.where(x <= _DECAY_FROM, self._near_k(x) * fn.exp(x), self._far_ke(x))


_ZEROTH, _FIRST = _Bessel(0), _Bessel(1)

pointwise(aten.special_bessel_j0)(_ZEROTH.j)
pointwise(aten.special_bessel_j1)(_FIRST.j)
pointwise(aten.special_bessel_y0)(_ZEROTH.y)
pointwise(aten.special_bessel_y1)(_FIRST.y)
pointwise(aten.i0, aten.special_modified_bessel_i0)(_ZEROTH.i)
pointwise(aten.special_i1, aten.special_modified_bessel_i1)(_FIRST.i)
pointwise(aten.special_i0e)(_ZEROTH.ie)
pointwise(aten.special_i1e)(_FIRST.ie)
pointwise(aten.special_modified_bessel_k0)(_ZEROTH.k)
pointwise(aten.special_modified_bessel_k1)(_FIRST.k)
pointwise(aten.special_scaled_modified_bessel_k0)(_ZEROTH.ke)
pointwise(aten.special_scaled_modified_bessel_k1)(_FIRST.ke)


@pointwise(aten.special_spherical_bessel_j0)
def spherical_j0(x: Scalar) -> Scalar:
    return fn.cases((ops.eq(x, 0), 1.0), (fn.isinf(x), 0.0), otherwise=fn.sin(x) / x)


_near_airy = Series(mp.airyai, -3, 2)
_airy_decay = _decay(lambda z: mp.besselk(mp.mpf(1) / 3, z) / (mp.pi * mp.sqrt(3)), 1.875)
_airy_waves = _wave(lambda z: mp.hankel1(mp.mpf(1) / 3, z) * mp.expj(mp.pi / 6) / mp.sqrt(3), 3.375)


@pointwise(aten.special_airy_ai)
def airy(x: Scalar) -> Scalar:
    """Away from zero it is a Bessel function of order 1/3, of 2/3 |x|^(3/2)."""
    root = fn.sqrt(fn.absolute(x))
    z = 2.0 * fn.absolute(x) * root / 3.0
    far = root * ops.where(x > 0, _airy_decay(z) * fn.exp(-z), _airy_waves(z)[0])
    return ops.where((x >= _near_airy.low) & (x <= _near_airy.high), _near_airy(x), far)
