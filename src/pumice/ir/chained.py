"""The node of a product whose left operand is made from other products, and is never stored."""

from dataclasses import dataclass

from pumice.ir.graph import Node
from pumice.ir.index import Var
from pumice.ir.scalar import Placeholder, Scalar
from pumice.plan.dtypes import DType

SECOND_SCORE = Placeholder("second_score", DType.F32)
"""In `ChainedProduct.weight`: the dot product of the second query and key."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ChainedProduct(Node):
    """With axes (batch, i, e), RESULT is the sum over `j` of weight(batch, i, j) * value(batch, j, e).

    `weight` is an expression of batch, i, j and two dot products: SCORE, of query(batch, i, d) and key(batch, j, d),
    and SECOND_SCORE, of the second pair over `c`. So this is attention whose softmax is already known, and each of
    attention's gradients.
    """

    j: Var
    d: Var
    c: Var
    query: Scalar
    key: Scalar
    second_query: Scalar
    second_key: Scalar
    value: Scalar
    weight: Scalar
    first: Scalar  # Of i: the weights before this j are zero. It never falls as i grows,
    end: Scalar  # and nor does this, from which on they are zero.
    precision: DType = DType.F32

    OPERANDS = ("query", "key", "second_query", "second_key", "value")
    EXPRESSIONS = ("weight", "first", "end")
