"""Long chains of views compile in linear time, because no kernel takes more than a few links of one."""

import functools

import pytest
import torch
from torch.nn import functional as F

from tests.support import check


def transposed(x):
    return x.t().reshape(-1, 6)


LINKS = {
    "transposes": lambda x: transposed(x.reshape(4, 15)),
    "with arithmetic": lambda x: -transposed(x + 1),
    "four axes": lambda x: x.reshape(2, 3, 2, 5).permute(2, 0, 3, 1).flip(0).reshape(10, 6),
    "rolls": lambda x: x.roll(7, 0).flip(1).roll(1),
    "concatenations": lambda x: transposed(torch.cat([x[3:], x[:3]])),
    "reflections": lambda x: transposed(F.pad(x[:, 1:-1], (1, 1), mode="reflect")),
    "pixel shuffles": lambda x: F.pixel_shuffle(x.reshape(4, 3, 5), 2).reshape(10, 6),
    "gathers": lambda x: transposed(x[torch.arange(10) * 7 % 10]),
    "two readers": lambda x: torch.maximum(transposed(x), transposed(x.flip(0)) - 1),
}
QUICK = "transposes", "with arithmetic", "concatenations"


def chain(link, count):
    return lambda x: functools.reduce(lambda y, _: link(y), range(count), x)


def assert_bounded(program, links):
    assert 1 < program.report().dispatches <= links // 2
    assert max(program.bundle.blobs[kernel.source].nbytes for kernel in program.plan.kernels) < 50_000


@pytest.mark.parametrize(
    ("name", "links"),
    [*((name, 30) for name in QUICK), *(pytest.param(name, 200, marks=pytest.mark.slow) for name in LINKS)],
)
def test_static_sizes(name, links):
    assert_bounded(check(chain(LINKS[name], links), torch.randn(10, 6)), links)


@pytest.mark.parametrize("links", [16, pytest.param(100, marks=pytest.mark.slow)])
def test_a_dynamic_size(links):
    function = chain(lambda x: transposed(x).flip(0).roll(1, 0), links)
    options = {"dynamic_shapes": ({0: torch.export.Dim.AUTO},), "more_inputs": [(torch.randn(7, 6),)]}
    assert_bounded(check(function, torch.randn(10, 6), **options), links)


def test_a_chain_between_scores_and_their_softmax():
    def attention(x):
        return chain(lambda y: (y + y.t()).reshape(5, 20).t().reshape(10, 10) / 2, 16)(x @ x.t()).softmax(-1) @ x

    check(attention, torch.randn(10, 6))
