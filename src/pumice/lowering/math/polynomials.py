"""Orthogonal polynomials, each by its three-term recurrence. The degree is data."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import check, result
from pumice.lowering.core.promotion import as_value, elementwise
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Value
from pumice.plan.dtypes import DType

_HIGHEST_DEGREE = 1 << 13
_CHEBYSHEV_KINDS = {"t": lambda x: x, "u": lambda x: x + x, "v": lambda x: x + x - 1.0, "w": lambda x: x + x + 1.0}

Step: TypeAlias = Callable[[Scalar, Scalar, Scalar, Scalar], Scalar]
"""From x, k and the polynomials of degrees k and k - 1, that of degree k + 1."""


def _family(operator: Any, first: Callable[[Scalar], Scalar], step: Step, *, shifted: bool = False) -> None:
    """`first` is the polynomial of degree 1. A shifted family is moved from [-1, 1] to [0, 1]."""

    def element(x: Scalar, degree: Scalar) -> Scalar:
        x = 2.0 * x - 1.0 if shifted else x

        def raise_degree(done: Index, pair: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
            return step(x, ops.scalar(done + 1, x.dtype), *pair), pair[0]

        rounds = ops.to_index(degree - 1.0, _HIGHEST_DEGREE)
        value, _ = ops.fold(_HIGHEST_DEGREE, (first(x), ops.const(1, x.dtype)), raise_degree, rounds)
        return fn.cases((~(degree > -1.0), 0.0), (degree < 1.0, 1.0), otherwise=value)

    @lowers(operator)
    def lowering(x: Value | Operand, degree: Value | Operand) -> Value:
        if 0 not in result().shape:
            message = "a polynomial's degree is over {bound}, the highest that a kernel works out"
            check(as_value(degree, DType.F32), lambda n: n > _HIGHEST_DEGREE, message, _HIGHEST_DEGREE)
        return elementwise(element, x, degree)


def _chebyshev(x: Scalar, _k: Scalar, p: Scalar, before: Scalar) -> Scalar:
    return (x + x) * p - before


for _kind, _first in _CHEBYSHEV_KINDS.items():
    _family(getattr(aten, f"special_chebyshev_polynomial_{_kind}"), _first, _chebyshev)
    _family(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"), _first, _chebyshev, shifted=True)

_family(aten.special_hermite_polynomial_h, lambda x: x + x, lambda x, k, p, q: (x + x) * p - (k + k) * q)
_family(aten.special_hermite_polynomial_he, lambda x: x, lambda x, k, p, q: x * p - k * q)
_family(
    aten.special_laguerre_polynomial_l, lambda x: 1.0 - x, lambda x, k, p, q: ((k + k + (1 - x)) * p - k * q) / (k + 1)
)
_family(aten.special_legendre_polynomial_p, lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * p - k * q) / (k + 1))
