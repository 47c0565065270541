"""The index simplifier against brute force."""

import itertools
import operator
import random

import pytest

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.digits import invert
from pumice.ir.index import Symbol, Var, product, variables
from pumice.ir.index_ranges import evaluate, extremes, interval, known_le, maximum, minimum
from pumice.ir.rewrite import Rewriter

S, T = Symbol("s", 1, 4, 3), Symbol("t", 2, 5, 2)
SIZES = [1, 2, 3, 4, 6, 8, 12, S, T, 2 * S, S + 1, S * T, (T + 1) // 2]
OPERATORS = [
    (operator.add, operator.add, False),
    (operator.add, operator.add, False),
    (operator.sub, operator.sub, False),
    (operator.mul, operator.mul, True),
    (operator.floordiv, operator.floordiv, True),
    (operator.mod, operator.mod, True),
    (minimum, min, False),
    (maximum, max, False),
]


def random_index(rng, axes, depth):
    """An index built through the simplifier, and a function that works it out without."""
    if depth == 0:
        leaf = rng.choice([*axes, *axes, rng.randint(-7, 9), S])
        return leaf, lambda at: evaluate(leaf, at)
    symbolic, plain, by_size = rng.choice(OPERATORS)
    a, f = random_index(rng, axes, depth - 1)
    size = rng.choice(SIZES)
    b, g = (size, lambda at: evaluate(size, at)) if by_size else random_index(rng, axes, rng.randrange(depth))
    return symbolic(a, b), lambda at: plain(f(at), g(at))


def positions(axes):
    for s, t in ((1, 2), (2, 5), (3, 3), (4, 4)):
        sizes = {S: s, T: t}
        for values in itertools.product(*(range(evaluate(axis.extent, sizes)) for axis in axes)):
            yield sizes | dict(zip(axes, values, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_values_bounds_and_comparisons(seed):
    rng = random.Random(seed)
    for _ in range(60):
        axes = variables(rng.choices(SIZES[:-2], k=2))
        (a, f), (b, g) = random_index(rng, axes, 5), random_index(rng, axes, 2)
        low, high = extremes(a)
        less = ops.less(a, b)
        for at in positions(axes):
            value = f(at)
            assert evaluate(a, at) == value, a
            assert interval(a)[0] <= value <= interval(a)[1], a
            assert evaluate(low, at) <= value <= evaluate(high, at), a
            assert not known_le(a, b) or value <= g(at), (a, b)
            answer = evaluate(less.arguments[0].index, at) < 0 if less.operands else less.value
            assert answer == (value < g(at)), (a, b)


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_reshapes_and_permutations(seed):
    rng = random.Random(seed)
    for _ in range(40):
        factors = rng.choices([2, 3, 4, S, T, S + 1], k=3)
        flat = Var(product(factors))
        offset, steps = flat, []
        for _ in range(3):
            shape, order = rng.sample(factors, 3), rng.sample(range(3), 3)
            steps.append((shape, order))
            index = unflatten(offset, shape)
            offset = flatten([index[d] for d in order], [shape[d] for d in order])
        for at in positions([flat]):
            value = at[flat]
            for shape, order in steps:
                extents = [evaluate(extent, at) for extent in shape]
                digits = value // (extents[1] * extents[2]), value // extents[2] % extents[1], value % extents[2]
                value = (digits[order[0]] * extents[order[1]] + digits[order[1]]) * extents[order[2]] + digits[order[2]]
            assert evaluate(offset, at) == value


@pytest.mark.parametrize("shape", [(2, 3, 5), (4, 6, 8), (S, T, 12), (3, S + 1, (T + 1) // 2, 8), (S, 4, T, 2)])
def test_a_round_trip_leaves_no_division(shape):
    flat, vector = Var(product(shape)), Var(product(shape))
    assert flatten(unflatten(flat, shape), shape) == flat
    axes = variables(shape)
    assert unflatten(flatten(axes, shape), shape) == axes
    if isinstance(shape[-1], int) and shape[-1] % 4 == 0:
        assert Rewriter({flat: 4 * vector + 3}).index(flat % shape[-1]) == vector % (shape[-1] // 4) * 4 + 3


def test_only_a_bijection_is_inverted():
    b, s, x = axes = variables((2, S, 12))
    heads_first = flatten((b, x // 4, s, x % 4), (2, 3, S, 4))
    flat = Var(24 * S)
    inverse = invert(heads_first, axes, flat)
    for at in positions([flat]):
        assert evaluate(heads_first, at | {axis: evaluate(inverse[axis], at) for axis in axes}) == at[flat]
    for position in (flatten((b, s), (2, S)), flatten((b, s, x // 2), (2, S, 6)), 2 * heads_first, heads_first + 1):
        assert invert(position, axes, flat) is None
