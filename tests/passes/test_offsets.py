"""Nodes that differ only in where they read and write share a kernel."""

import pytest
import torch
from torch.nn import functional

from tests.support import check
from tests.targets import as_a_gpu, bare

TURNS = 6


def products(x, y):
    for t in range(TURNS):
        y = (y @ x[t]).tanh()
    return y


def attention(x, y):
    for t in range(TURNS):
        y = functional.scaled_dot_product_attention(y[None, None], x[t][None, None], x[-1 - t][None, None])[0, 0]
    return y


@pytest.mark.slow
@pytest.mark.parametrize(("model", "target"), [(products, bare), (attention, as_a_gpu)])
def test_the_turns_of_a_loop(model, target):
    x, y = torch.randn(TURNS, 32, 32) / 4, torch.randn(16, 32)
    program = check(model, x, y, targets=target(), precision="fp16")
    assert program.report().kernels <= 3 < program.report().dispatches  # The first turn and the last have their own.
