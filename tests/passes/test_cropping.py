"""Only what is read is computed: the results are eager's, and the work is that of the part."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from pumice.plan.steps import steps
from tests.support import check


class Picked(nn.Module):
    def __init__(self, pick):
        super().__init__()
        torch.manual_seed(0)
        self.pick, self.layer = pick, nn.TransformerEncoderLayer(16, 2, 64, batch_first=True, norm_first=True)

    def forward(self, x):
        return self.pick(self.layer(x))


def flops(program, **sizes):
    (segment,) = program.plan.segments
    return sum(step.flops for step in steps(segment.dispatches, sizes))


PICKS = {
    "first token": (lambda y: y[:, 0], True),
    "last tokens": (lambda y: y[:1, -3:], True),
    "every fourth token": (lambda y: y[:, 1::4], True),
    "two that lie apart": (lambda y: y[:, 3] * y[:, 6], True),
    "padded": (lambda y: nn.functional.pad(y[:, 2:5], (0, 0, 3, 3)), False),
    "both ends": (lambda y: y[:, 0] + y[:, -1], False),
    "some columns": (lambda y: y[..., 4:8].sum(1), False),
}


@pytest.fixture(scope="module")
def whole():
    return flops(check(Picked(lambda y: y), torch.randn(3, 24, 16)))


@pytest.mark.parametrize("name", PICKS)
def test_parts_of_a_layer(name, whole):
    pick, saves = PICKS[name]
    program = check(Picked(pick), torch.randn(3, 24, 16))
    assert flops(program) < 0.7 * whole or not saves


def test_the_last_token_of_any_batch_and_length():
    shapes = ({0: Dim("batch", max=8), 1: Dim("length", min=1, max=64)},)
    others = [(torch.randn(*shape, 16),) for shape in ((1, 1), (1, 7), (5, 1), (8, 64))]
    program = check(Picked(lambda y: y[:, -1]), torch.randn(3, 24, 16), dynamic_shapes=shapes, more_inputs=others)
    batch, length = sorted(program.plan.methods[0].symbols, key=lambda x: x.high)
    projections = 2 * 8 * 64 * 16 * 32
    assert flops(program, **{batch.name: 8, length.name: 64}) < 2 * projections


def test_part_of_a_convolution():
    def model(x, weight):
        return nn.functional.conv2d(x, weight, padding=1).relu()[:, 1:3, ::2, -1]

    check(model, torch.randn(2, 4, 8, 8), torch.randn(8, 4, 3, 3))
