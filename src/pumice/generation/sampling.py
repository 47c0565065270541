"""Choosing a token from each row of scores, in the IR. Nothing is sorted.

A draw is a race: each token that passes the filters runs its weight over an exponential variate, and the greatest
wins. That is exact, and needs no running sum. What is left is to find the tokens that pass, of which there are two
ways. Tokens of equal score pass or fail together.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from pumice.generation.kept import written_out
from pumice.generation.settings import SHORTLIST
from pumice.ir import ops
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import ordinal
from pumice.lowering.core.builder import Spec, scatter
from pumice.lowering.core.value import Position, Value, generate, replaced
from pumice.plan.dtypes import DType

_BLOCK = 512  # Scores for one team of threads.
_GROUPS = (128, 8)  # A shortlist keeps the best groups of this many tokens, and then the best parts of those.
_DIGIT = 4  # The bits of a threshold that one pass over the scores settles.
_PARTS = 32  # Of a row, in such a pass.
_LEAST = -INT32_MAX - 1


@dataclass(frozen=True)
class Filters:
    temperature: Scalar
    top_k: Scalar
    top_p: Scalar
    min_p: Scalar
    variate: Callable[[Index, Scalar], Scalar]  # Exponential, and independent for each row and token.

    def weight(self, score: Scalar, highest: Scalar) -> Scalar:
        return fn.exp((score - highest) / self.temperature)

    def race(self, row: Index, token: Scalar, weight: Scalar, passes: Scalar) -> Scalar:
        return ops.where(passes & (weight >= self.min_p), weight / self.variate(row, token), -1.0)


def best(scores: Value) -> Value:
    """The first of the highest."""
    (rows, _), blocks = scores.shape, _ceil(_length(scores), _BLOCK)

    def in_block(at: Position) -> tuple[Scalar, Scalar]:
        tokens = lambda i: ops.scalar(at[1] * _BLOCK + i, DType.I32)  # noqa: E731
        return _winner(
            min(_BLOCK, _length(scores)), lambda i: ordinal(_padded(scores, at[0], at[1] * _BLOCK + i)), tokens
        )

    peaks, tokens = written_out((rows, blocks), in_block)
    return _winners(rows, blocks, lambda row, i: peaks[row, i], tokens)


def draw_from_few(scores: Value, filters: Filters) -> Value:
    """For a `top_k` of at most `SHORTLIST`. Each candidate compares itself with all the others."""
    candidates = _shortlist(scores)
    rows, count = shape = candidates.shape

    def weighed(at: Position) -> tuple[Scalar, ...]:
        highest = ops.reduce("max", (count,), lambda i: _score_of(scores, at[0], candidates[at[0], i[0]]))
        score = _score_of(scores, at[0], candidates[at])
        return candidates[at], ordinal(score), filters.weight(score, highest)

    tokens, keys, weights = written_out(shape, weighed)

    def total(at: Position, term: Callable[[Position], Scalar]) -> Scalar:
        return ops.reduce("add", (count,), lambda i: term(replaced(at, 1, i[0])))

    def ahead(at: Position) -> tuple[Scalar, Scalar]:
        number = total(at, lambda other: ops.cast(keys[other] > keys[at], DType.I32))
        return number, total(at, lambda other: ops.where(keys[other] > keys[at], weights[other], 0.0))

    ranks, masses = written_out(shape, ahead)

    @functools.cache
    def nucleus(row: Index) -> Scalar:
        return filters.top_p * total((row, 0), lambda at: ops.where(ranks[at] < filters.top_k, weights[at], 0.0))

    def race(row: Index, i: Index) -> Scalar:
        likely = (masses[row, i] < nucleus(row)) | ops.eq(ranks[row, i], 0) | (filters.top_p >= 1.0)
        return ordinal(filters.race(row, tokens[row, i], weights[row, i], likely & (ranks[row, i] < filters.top_k)))

    return _winners(rows, count, race, tokens)


def draw(scores: Value, filters: Filters) -> Value:
    """For any filters. Top-k and top-p each come to a least score, which is searched for."""
    first = best(scores)

    def highest(row: Index) -> Scalar:
        return _score_of(scores, row, first[row,])

    def weighed(at: Position) -> tuple[Scalar, ...]:
        return ordinal(scores[at]), filters.weight(scores[at], highest(at[0])), ops.const(1, DType.F32)

    keys, weights, ones = written_out(scores.shape, weighed)
    top_k = ops.where(filters.top_k > 0, ops.cast(filters.top_k, DType.F32), math.inf)
    by_number = _least_key(keys, ones, lambda _: top_k)
    (left,) = written_out(scores.shape, lambda at: [ops.where(keys[at] >= by_number[at[:1]], weights[at], 0.0)])
    by_mass = _least_key(keys, left, lambda total: ops.where(filters.top_p < 1.0, filters.top_p * total, math.inf))

    def race(at: Position) -> list[Scalar]:
        least = ops.minimum(by_mass[at[:1]], ordinal(highest(at[0])))
        return [filters.race(at[0], ops.scalar(at[1], DType.I32), left[at], keys[at] >= least)]

    return best(*written_out(scores.shape, race))


def _winner(count: Index, key: Callable[[Index], Scalar], token: Callable[[Index], Scalar]) -> tuple[Scalar, Scalar]:
    """The highest key, and the lowest token that has it."""
    peak = ops.reduce("max", (count,), lambda i: key(i[0]))
    return peak, ops.reduce("min", (count,), lambda i: ops.where(key(i[0]) >= peak, token(i[0]), INT32_MAX))


def _winners(rows: Index, count: Index, key: Callable[[Index, Index], Scalar], tokens: Value) -> Value:
    def winner(at: Position) -> list[Scalar]:
        return [_winner(count, functools.partial(key, at[0]), lambda i: tokens[at[0], i])[1]]

    return written_out((rows,), winner)[0]


def _shortlist(scores: Value) -> Value:
    """Tokens among which the best are: each of those is in one of as many groups with the highest peaks.

    Some may be past the last token.
    """
    candidates = generate(scores.shape, DType.I32, lambda at: at[1])
    for width in _GROUPS:
        if _length(candidates) > SHORTLIST * width:
            candidates = _best_groups(scores, candidates, width)
    return candidates


def _best_groups(scores: Value, candidates: Value, width: int) -> Value:
    rows, groups = scores.shape[0], _ceil(_length(candidates), width)

    def peak(at: Position) -> list[Scalar]:
        def key(i: Position) -> Scalar:
            return ordinal(_score_of(scores, at[0], candidates[at[0], at[1] * width + i[0]]))

        return [ops.reduce("max", (width,), key)]

    (peaks,) = written_out((rows, groups), peak)

    def placed(at: Position) -> tuple[Position, Scalar, Scalar]:
        def is_ahead(i: Position) -> Scalar:
            other = peaks[at[0], i[0]]
            return ops.cast(ops.where(ops.less(i[0], at[1]), other >= peaks[at], other > peaks[at]), DType.I32)

        rank = ops.reduce("add", (groups,), is_ahead)
        return (at[0], ops.to_index(rank, SHORTLIST)), ops.scalar(at[1], DType.I32), rank < SHORTLIST

    chosen = scatter(Spec((rows, SHORTLIST), DType.I32), (rows, groups), placed)

    def source(at: Position) -> Position:
        return at[0], ops.to_index(chosen[at[0], at[1] // width], groups) * width + at[1] % width

    return candidates.reindex((rows, SHORTLIST * width), source)


def _least_key(keys: Value, weights: Value, wanted: Callable[[Scalar], Scalar]) -> Value:
    """The highest key from which on the weights add up to what is wanted, given their total. Failing that, the lowest.

    Each pass adds up the weights from each of some evenly spaced keys, and the next looks between two of those.
    """
    rows, count = keys.shape[0], 1 << _DIGIT
    spacing = 1 << 32 - _DIGIT
    first = generate((rows, count), DType.I32, lambda at: ops.scalar(at[1] - count // 2, DType.I32) * spacing)
    bounds, sums = _sums_from(keys, weights, first)
    (targets,) = written_out((rows,), lambda at: [wanted(sums[at[0], 0])])

    def last_that_reaches(bounds: Value, sums: Value, row: Index) -> Scalar:
        reaching = (ops.where(sums[row, i] >= targets[row,], bounds[row, i], _LEAST) for i in range(1, count))
        return functools.reduce(ops.maximum, reaching, bounds[row, 0])

    def closer(bounds: Value, sums: Value, at: Position) -> Scalar:
        step = bounds[at[0], 1] - bounds[at[0], 0] >> _DIGIT
        return last_that_reaches(bounds, sums, at[0]) + ops.scalar(at[1], DType.I32) * step

    for _ in range(32 // _DIGIT - 1):
        bounds, sums = _sums_from(
            keys, weights, generate(first.shape, DType.I32, functools.partial(closer, bounds, sums))
        )
    return written_out((rows,), lambda at: [last_that_reaches(bounds, sums, at[0])])[0]


def _sums_from(keys: Value, weights: Value, bounds: Value) -> list[Value]:
    """The bounds, and for each the weight of the keys that are no lower."""
    (rows, count), length = bounds.shape, 4 * _ceil(_length(keys), 4 * _PARTS)

    def part(at: Position) -> list[Scalar]:
        row, number, bound = at

        def term(i: Position) -> Scalar:
            place = row, number * length + i[0]
            counts = ops.less(place[1], _length(keys)) & (keys[place] >= bounds[row, bound])
            return ops.where(counts, weights[place], 0.0)

        return [ops.reduce("add", (length,), term)]

    (parts,) = written_out((rows, _PARTS, count), part)
    return written_out(
        bounds.shape, lambda at: [bounds[at], ops.reduce("add", (_PARTS,), lambda i: parts[at[0], i[0], at[1]])]
    )


def _padded(scores: Value, row: Index, token: Index) -> Scalar:
    return ops.where(ops.less(token, _length(scores)), scores[row, token], -math.inf)


def _score_of(scores: Value, row: Index, token: Scalar) -> Scalar:
    index = ops.as_index(token)
    return _padded(scores, row, ops.to_index(token, INT32_MAX) if index is None else index)


def _length(rows: Value) -> int:
    length = rows.shape[1]
    assert isinstance(length, int)
    return length


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
