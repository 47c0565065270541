"""Attention for training. Its forward pass keeps two numbers for each query, and no pass stores the scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pumice.frontend.aten.attention_op import survives, survivors_gain
from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.chained import SECOND_SCORE, ChainedProduct
from pumice.ir.graph import ALL_KEYS, NO_KEYS, PEAK, RESULT, SCORE, WEIGHTS, Attention, Store
from pumice.ir.index import Index, Shape, Var, product
from pumice.ir.index_ranges import known_le
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import mapped, reduced
from pumice.lowering.core.builder import contract, current, own_precision, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value, generate, replaced, stored
from pumice.lowering.ops.products import attention, for_each_head, times_transposed
from pumice.plan.dtypes import DType

_WIDEST_HEAD = 256  # For which every device has an attention kernel.

_Weight = Callable[..., Scalar]
"""Of a position in the batch, a query, a key, and then each dot product of theirs."""


@dataclass(frozen=True)
class _Problem:
    """Keys and values are repeated for each head that shares them."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    seed: Value | None
    dropout: float
    causal: bool
    given_scale: Operand | None

    @classmethod
    def of(cls, query: Value, key: Value, value: Value, *rest: object) -> "_Problem":
        if query.rank > 2:
            key, value = (x if x.shape[-3] == query.shape[-3] else for_each_head(x, query) for x in (key, value))
        return cls(query, key, value, *rest)  # type: ignore[arg-type]

    @property
    def dtype(self) -> DType:
        return ops.computed_in(self.query.dtype)

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return *self.query.shape[:-1], self.key.shape[-2]

    @cached_property
    def scale(self) -> Scalar:
        depth = self.query.shape[-1]
        if self.given_scale is not None:
            return ops.scalar(self.given_scale, self.dtype)
        if isinstance(depth, int):
            return ops.const(max(depth, 1) ** -0.5, self.dtype)
        return fn.rsqrt(ops.scalar(depth, self.dtype))

    def logit(self, batch: Position, i: Index, j: Index, score: Scalar) -> Scalar:
        logit = score * self.scale
        if self.mask:
            given = self.mask.expand(self.shape)[*batch, i, j]
            is_bias = given.dtype is not DType.BOOL
            logit = logit + ops.cast(given, self.dtype) if is_bias else ops.where(given, logit, -math.inf)
        return ops.where(ops.less(i, j), -math.inf, logit) if self.causal else logit

    def dropped(self, batch: Position, i: Index, j: Index, x: Scalar) -> Scalar:
        if self.seed is None:
            return x
        words = flatten((*batch, i), self.shape[:-1]), j, self.seed[0,], self.seed[1,]
        row, key, low, high = (ops.scalar(word, DType.U32) for word in words)
        return ops.where(survives(row, key, (low, high), self.dropout), x * survivors_gain(self.dropout), 0)

    def softmax(self, peak: Value, share: Value) -> _Weight:
        exp = fn.fast_exp if self.dtype is DType.F32 else fn.exp
        return lambda batch, i, j, score: exp(self.logit(batch, i, j, score) - peak[*batch, i]) * share[*batch, i]


def _chained(
    problem: _Problem, pairs: Sequence[tuple[Value, Value]], weight: _Weight, value: Value, *, for_keys: bool = False
) -> Value:
    """For each query, the weighted sum of a value over the keys. Or for each key, over the queries.

    Each pair has something of the queries and something of the keys, whose dot product the weight is given.
    """
    batch = problem.shape[:-2]
    rows, length = problem.shape[:-3:-1] if for_keys else problem.shape[-2:]
    shape = (*batch, rows, value.shape[-1])
    if problem.dtype is not DType.F32 or 0 in (*shape, length, *(x.shape[-1] for x, _ in pairs)):
        weights = settle(_written_out(problem, pairs, weight))
        weights = weights.permute([*range(len(batch)), -1, -2]) if for_keys else weights
        sizes = batch, (rows,), shape[-1:], (length,)
        return contract(*sizes, lambda b, m, k: weights[b + m + k], lambda b, n, k: value[b + k + n])

    b, i, j, e = Var(product(batch), "b"), Var(rows, "i"), Var(length, "j"), Var(shape[-1], "e")
    at = unflatten(b, batch)

    def operands(pair: tuple[Value, Value]) -> tuple[Var, Scalar, Scalar]:
        own, other = pair[::-1] if for_keys else pair
        d = Var(own.shape[-1], "d")
        return d, own.widened()[*at, i, d], other.widened()[*at, j, d]

    zero = ops.const(0, DType.F32)
    d, query, key = operands(pairs[0])
    c, second_query, second_key = operands(pairs[1]) if pairs[1:] else (Var(0, "d"), zero, zero)
    tensor = current().temporary((b.extent, i.extent, e.extent), DType.F32)
    current().add(
        ChainedProduct,
        axes=(b, i, e),
        j=j,
        d=d,
        c=c,
        query=query,
        key=key,
        second_query=second_query,
        second_key=second_key,
        value=value.widened()[*at, j, e],
        weight=weight(at, *(j, i) if for_keys else (i, j), *(SCORE, SECOND_SCORE)[: len(pairs)]),
        first=ops.scalar(i, DType.I32) if problem.causal and for_keys else NO_KEYS,
        end=ops.scalar(i + 1, DType.I32) if problem.causal and not for_keys else ALL_KEYS,
        precision=own_precision({value.dtype}),
        stores=(Store(tensor, (b, i, e), RESULT),),
    )
    return stored(tensor).reshape(shape)


def _written_out(problem: _Problem, pairs: Sequence[tuple[Value, Value]], weight: _Weight) -> Value:
    scores = [times_transposed(*pair) for pair in pairs]
    return Value(problem.shape, problem.dtype, lambda at: weight(at[:-2], *at[-2:], *(x[at] for x in scores)))


def _forward(problem: _Problem) -> tuple[Value, Value, Value]:
    """The result, and for each query a finite bound on its logits and the sum of exp(logit - bound)."""
    heads = problem.query.shape[-1], problem.value.shape[-1]
    has_kernel = problem.dtype is DType.F32 and all(known_le(head, _WIDEST_HEAD) for head in heads)
    if has_kernel and 0 not in (*problem.shape, *heads) and problem.shape[-2] != 1:
        y, peak, total = _attend(problem)
    else:
        y, peak, total = None, *_statistics(problem)
    if y is None:
        softmax = problem.softmax(peak, _share(total))

        def weight(batch: Position, i: Index, j: Index, score: Scalar) -> Scalar:
            return problem.dropped(batch, i, j, softmax(batch, i, j, score))

        y = _chained(problem, [(problem.query, problem.key)], weight, problem.value)
    return y, peak, total


def _attend(problem: _Problem) -> tuple[Value | None, Value, Value]:
    """With dropout, the sum of a row's weights takes in those that its result leaves out, so this gives only that."""
    *batch, rows, length = problem.shape
    whole, builder = problem.seed is None, current()
    b, i, j = Var(product(batch), "b"), Var(rows, "i"), Var(length, "j")
    d, e, at = Var(problem.query.shape[-1], "d"), Var(problem.value.shape[-1] if whole else 1, "e"), unflatten(b, batch)
    y = builder.temporary((b.extent, rows, e.extent), DType.F32)
    peak, total = (builder.temporary((b.extent, rows), DType.F32, name) for name in ("peak", "total"))
    stores = Store(peak, (b, i), PEAK, ops.less(e, 1)), Store(total, (b, i), WEIGHTS, ops.less(e, 1))
    builder.add(
        Attention,
        axes=(b, i, e),
        j=j,
        d=d,
        query=problem.query.widened()[*at, i, d],
        key=problem.key.widened()[*at, j, d],
        value=problem.value.widened()[*at, j, e] if whole else ops.const(0, DType.F32),
        score=problem.logit(at, i, j, SCORE),
        safe=True,
        precision=own_precision({problem.query.dtype}),
        stores=(Store(y, (b, i, e), RESULT), *stores),
    )
    result = stored(y).reshape((*batch, rows, e.extent)) if whole else None
    return result, stored(peak).reshape((*batch, rows)), stored(total).reshape((*batch, rows))


def _statistics(problem: _Problem) -> tuple[Value, Value]:
    logits, keys = settle(_written_out(problem, [(problem.query, problem.key)], problem.logit)), len(problem.shape) - 1
    peak = settle(mapped(lambda top: ops.where(ops.eq(top, -math.inf), 0, top), reduced("max", logits, [keys])))
    total = settle(reduced("add", mapped(lambda logit, top: fn.exp(logit - top), logits, peak), [keys]))
    return peak.reshape(problem.shape[:-1]), total.reshape(problem.shape[:-1])


def _share(total: Value) -> Value:
    """A query that sees no key has no weights."""
    return settle(mapped(lambda x: ops.where(ops.eq(x, 0), 0, 1 / x), total), pinned=True)


@lowers("pumice.attention.default")
def attention_for_training(*inputs: Value) -> tuple[Value, Value, Value]:
    y, peak, total = _forward(_Problem.of(*inputs))
    return y, peak, _share(total)


@lowers("pumice.attention_backward.default")
def attention_backward(gradient: Value, y: Value, peak: Value, share: Value, *inputs: Value) -> list[Value]:
    problem = _Problem.of(*inputs)
    softmax, products = problem.softmax(peak, share), mapped(lambda a, b: a * b, gradient.widened(), y.widened())
    mean = settle(reduced("add", products, [y.rank - 1]), pinned=True)  # Of the weights' gradients, under the softmax.
    pairs = (problem.query, problem.key), (gradient, problem.value)

    def weight(batch: Position, i: Index, j: Index, score: Scalar) -> Scalar:
        return problem.dropped(batch, i, j, softmax(batch, i, j, score))

    def of_logit(batch: Position, i: Index, j: Index, score: Scalar, of_weight: Scalar) -> Scalar:
        return softmax(batch, i, j, score) * (problem.dropped(batch, i, j, of_weight) - mean[*batch, i, 0])

    def scaled(x: Value) -> Value:
        return mapped(lambda v: v * problem.scale, x)

    return [
        scaled(_chained(problem, pairs, of_logit, problem.key)),
        scaled(_over_sharers(_chained(problem, pairs, of_logit, problem.query, for_keys=True), inputs[1])),
        _over_sharers(_chained(problem, pairs[:1], weight, gradient, for_keys=True), inputs[2]),
        _written_out(problem, pairs, of_logit),  # Only a bias that is learnt reads it.
    ]


def _over_sharers(x: Value, like: Value) -> Value:
    """Adds up the heads that have one key or value."""
    if x.shape == like.shape:
        return x
    dim = x.rank - 3
    group = x.shape[dim] // like.shape[dim]

    def element(at: Position) -> Scalar:
        return ops.reduce("add", (group,), lambda member: x[replaced(at, dim, at[dim] * group + member[0])])

    return Value(like.shape, x.dtype, element)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Value, key: Value, value: Value, dropout: float, causal: bool, *, attn_mask: Value | None, scale: Operand
) -> tuple[Value, Value | None]:
    """The second result is the logarithm of each row's sum, or zero if that is."""
    if dropout:
        raise Declined("is given a dropout, which PyTorch's own kernel does not take")
    if 1 not in current().used:
        return attention(query, key, value, attn_mask, 0.0, causal, scale=scale, enable_gqa=True), None
    y, peak, total = _forward(_Problem.of(query, key, value, attn_mask, None, 0.0, causal, scale))
    return y, mapped(lambda top, x: ops.where(ops.eq(x, 0), 0, top + fn.log(x)), peak, total)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_attention_backward(
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    y: Value,
    log_sum: Value,
    _dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    ones = generate(log_sum.shape, log_sum.dtype, lambda _: 1)
    inputs = query, key, value, attn_mask, None, 0.0, causal, scale
    return attention_backward(gradient, y, log_sum, ones, *inputs)[:3]  # type: ignore[arg-type]
