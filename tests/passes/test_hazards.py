"""Programs in which fusion meets state that changes in place, several readers, look-ups, and tensors in parts."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import check
from tests.targets import bare, shrunken


class Stateful(nn.Module):
    def __init__(self, function, depth):
        super().__init__()
        self.function = function
        self.f, self.g = nn.Linear(depth, 16), nn.Linear(depth, 16)
        self.state, self.rows = nn.Buffer(torch.randn(24, 16)), nn.Buffer(torch.randn(24, depth))

    def forward(self, x):
        return self.function(self, x)


def swapped(y):
    return torch.cat(y.chunk(2, -1)[::-1], -1)


def operand_changes_before_the_rotation(m, x):
    y = m.f(m.rows)
    m.rows.mul_(0.5).add_(x)
    return swapped(y) * m.rows[:, :16]


def operand_changes_between_gate_and_value(m, x):
    gate = F.silu(m.f(x) + m.state)
    m.state.add_(1)
    return gate * (m.g(x) + m.state)


def residual_changes_before_the_norm(m, x):
    y = m.f(x) + m.state
    m.state.neg_()
    return F.layer_norm(y, (16,)) + m.state


def norm_overwrites_the_residual(m, x):
    return m.state.copy_(F.layer_norm(m.f(x) + m.state, (16,))) * 2


def rotation_in_place(m, x):
    return m.state.add_(swapped(m.f(x))).sum(1)


def rotation_of_the_state_too(m, x):
    return m.state.copy_(swapped(m.f(x) + m.state)).sum(1)


def gate_chooses_an_element(m, x):
    return m.state[0][(m.f(x) > 0).long()] * m.g(x)


def gate_is_read_at_two_places(m, x):
    gate = m.f(x)
    return gate * m.g(x) + gate[:1]


def sums_are_overwritten(m, x):
    y = m.f(x)
    normed = F.layer_norm(y, (16,))
    return normed, y.index_put((torch.tensor([3]),), normed[:1])


@pytest.mark.parametrize(
    "function",
    [
        operand_changes_before_the_rotation,
        operand_changes_between_gate_and_value,
        residual_changes_before_the_norm,
        norm_overwrites_the_residual,
        rotation_in_place,
        rotation_of_the_state_too,
        gate_chooses_an_element,
        gate_is_read_at_two_places,
        sums_are_overwritten,
    ],
)
def test_on_a_large_device(function):
    depth = 2048 if "norm" in function.__name__ or "sums" in function.__name__ else 32
    target = dataclasses.replace(shrunken()[0], software=False, cores=100)
    first, second = torch.randn(2, 24, depth)
    check(Stateful(function, depth), first, more_inputs=[(second,)], targets=[target], atol=1e-4)


def test_a_part_that_an_update_leaves_alone():
    def function(x):
        y = x.sin().cumsum(1)
        y[:2] = 0
        return y.sum(1)

    check(function, torch.randn(2048, 64), targets=shrunken(buffer_range=1 << 18), atol=1e-4)


def test_masked_attention_with_no_binding_to_spare():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    check(function, *torch.randn(3, 1, 2, 200, 8), targets=bare(buffer_range=1 << 16))
