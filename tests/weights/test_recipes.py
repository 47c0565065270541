"""Recipes give PyTorch's values however they are cut, and hold little at a time."""

import random

import pytest
import torch

from pumice.errors import InputError, LoweringError
from pumice.plan.spool import Spool
from pumice.plan.streams import Streamed, gathered
from pumice.weights import evaluation
from pumice.weights.boxes import as_bytes
from pumice.weights.evaluation import Evaluator
from pumice.weights.questions import asking, identical, rechecked, uniform_value
from pumice.weights.recipes import Reads, Source, Step, filled, join, literal, padded
from pumice.weights.references import in_memory
from pumice.weights.steps import step

LARGEST = []


@step(Reads.ELEMENTS)
def added(a, b):
    LARGEST.append(0 if a.is_meta else a.numel())
    return a + b


@step(Reads.ROWS)
def row_sums(x):
    return x.reshape(len(x), -1).cumsum(1)


@step(Reads.WHOLE)
def flipped(x):
    return x.flip(0)


@step(Reads.ROWS, costly=True)
def costly(x):
    LARGEST.append(0 if x.is_meta else x.numel())
    return x * 2


def sources(**tensors):
    recipes = [Source(tuple(x.shape), x.dtype, name) for name, x in tensors.items()]
    return Evaluator({name: in_memory(x) for name, x in tensors.items()}), *recipes


def another_shape(rng, count):
    shape = []
    while count > 1:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return shape or [1]


def next_step(rng, recipe, tensor):
    dim, order = rng.randrange(tensor.dim()), rng.sample(range(tensor.dim()), tensor.dim())
    start, stride, shape = rng.randrange(tensor.shape[dim]), rng.randint(1, 2), another_shape(rng, tensor.numel())
    wider, last = (2, *(3 if n == 1 else n for n in tensor.shape)), torch.arange(tensor.shape[-1])
    return rng.choice(
        [
            lambda: (recipe.permute(order), tensor.permute(order)),
            lambda: (recipe.reshape(shape), tensor.reshape(shape)),
            lambda: (recipe.slice(dim, start, None, stride), tensor[*[slice(None)] * dim, start::stride]),
            lambda: (recipe.expand(wider), tensor.expand(wider)),
            lambda: (join([recipe, recipe.slice(dim, 0, 1)], dim), torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim)),
            lambda: (recipe.to(torch.float64), tensor.double()),
            lambda: (added(recipe, literal(last)), tensor + last),
            lambda: (row_sums(recipe), row_sums.function(tensor)),
            lambda: (flipped(recipe), tensor.flip(0)),
        ]
    )()


@pytest.mark.parametrize("piece", [3, 10, 50, 1000])
def test_any_chain_of_steps_gives_the_same_values_in_pieces(monkeypatch, piece):
    monkeypatch.setattr(evaluation, "PIECE", piece)
    rng = random.Random(piece)
    for _ in range(80):
        tensor = torch.arange(24.0).reshape(another_shape(rng, 24))
        tensor = tensor.transpose(0, -1) if rng.random() < 0.3 else tensor
        evaluator, recipe = sources(w=tensor)
        for _ in range(rng.randint(1, 7)):
            recipe, tensor = next_step(rng, recipe, tensor) if tensor.numel() < 200 else (recipe, tensor)
        torch.testing.assert_close(evaluator.whole(recipe), tensor, rtol=0, atol=0)


W = Source((6, 4), torch.float32, "w")
SPELLINGS = {
    "two transposes": (W.permute((1, 0)).permute((1, 0)), W),
    "through a batch": (W.permute((1, 0)).expand((5, 4, 6)).permute((0, 2, 1)).compact.flatten(), W.flatten()),
    "merged batches": (W.expand((2, 3, 6, 4)).reshape((6, 6, 4)).compact.flatten(), W.flatten()),
    "a slice of repeats": (W.expand((5, 6, 4)).select(0, 3), W),
    "moving an axis of one": (W.reshape((6, 1, 4)).permute((1, 0, 2)).flatten(), W.flatten()),
    "a cast of a view": (W.reshape((2, 12)).to(torch.half).flatten(), W.to(torch.half).flatten()),
    "a whole slice": (W.slice(1, 0, 2**63 - 1), W),
    "no padding": (padded(W, 1, 4), W),
}


@pytest.mark.parametrize(("a", "b"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_one_weight_are_one_recipe(a, b):
    assert a == b


@pytest.mark.parametrize("shape", [(3000, 1024), (1, 3 << 20), (3 << 20,)])
def test_no_step_sees_more_than_a_piece(shape):
    evaluator, w = sources(w=torch.ones(shape))
    LARGEST.clear()
    total = sum(float(x.sum()) for x in evaluator.pieces(added(w, w).permute(range(len(shape))[::-1]).flatten()))
    assert total == 2 * w.numel
    assert max(LARGEST) <= evaluation.PIECE
    assert sum(LARGEST) == w.numel


def test_a_costly_step_runs_once_for_all_its_readers():
    tensor = torch.randn(2100, 1024)
    evaluator, w = sources(w=tensor)
    LARGEST.clear()
    assert torch.equal(evaluator.whole(costly(w).permute((1, 0))), tensor.T * 2)
    assert torch.equal(evaluator.whole(costly(w).to(torch.half)), (tensor * 2).half())
    assert sum(LARGEST) == w.numel


def test_a_deep_recipe_that_branches_takes_neither_the_stack_nor_for_ever():
    evaluator, recipe = sources(w=torch.zeros(3, dtype=torch.int64))
    for _ in range(1100):
        recipe = added(recipe, recipe)
    assert evaluator.whole(added(recipe, filled((3,), 1, torch.int64))).tolist() == [1, 1, 1]
    assert len(evaluator.name(recipe)) == 32


def test_names_follow_values_and_not_what_they_are_called_or_how_they_lie():
    tensor = torch.randn(100, 100)
    evaluator, a, b, c = sources(a=tensor, b=tensor.T.contiguous().T, c=tensor + 1)
    assert evaluator.name(a.to(torch.half)) == evaluator.name(b.to(torch.half)) != evaluator.name(c.to(torch.half))
    assert evaluator.name(a.permute((1, 0))) != evaluator.name(a)
    tensor.data[57, 3] += 1
    assert sources(a=tensor)[0].name(a) != evaluator.name(a)
    with pytest.raises(InputError, match="needs a as it was given"):
        Evaluator(evaluator.references, doubted=["a"]).whole(a)


def test_a_step_that_fails_names_the_line():
    evaluator, w = sources(w=torch.ones(3))
    args = w, 0, literal(torch.tensor([5]))
    with pytest.raises(LoweringError, match=r"index_select.default at model.py:4 fails on its constant"):
        evaluator.whole(Step((1,), w.dtype, "aten.index_select.default", Reads.WHOLE, args, where="model.py:4"))


ZEROS, RISING = torch.zeros(4), torch.arange(4.0)


@pytest.mark.parametrize(
    ("ask", "old", "new", "holds", "exactly"),
    [
        (uniform_value, ZEROS, ZEROS.clone(), True, True),
        (uniform_value, ZEROS, -ZEROS, False, False),
        (uniform_value, ZEROS, RISING, False, False),
        (uniform_value, RISING, ZEROS, True, False),
        (uniform_value, RISING, -RISING, True, True),
        (lambda w: identical(w, literal(RISING)), RISING, ZEROS, False, False),
    ],
)
def test_an_answer_is_checked_against_other_weights(ask, old, new, holds, exactly):
    evaluator, w = sources(w=old)
    with asking(evaluator) as assumptions:
        ask(w), ask(w), ask(literal(old))
    assert len(assumptions) == 1
    assert (rechecked(assumptions, sources(w=new)[0]) is not None) == holds
    assert (rechecked(assumptions, sources(w=new)[0], exactly=True) is not None) == exactly


def test_a_spool_gives_back_what_it_took_even_while_taking_more():
    spool, inner = Spool(), []
    first, second = (as_bytes(torch.randint(256, (n,), dtype=torch.uint8)) for n in (9_000_001, 5_000_003))

    def pieces():
        yield first[:1000]
        inner.append(spool.add(second))
        yield first[1000:]

    outer = spool.add(Streamed(first.size, pieces))
    spool = None
    for kept, data in ((outer, first), (inner[0], second)):
        assert (gathered(kept) == data).all() and (kept.open() == data).all()
