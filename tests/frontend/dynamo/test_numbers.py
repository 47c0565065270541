"""Python's numbers are values of a call, and new ones compile nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pumice.frontend.dynamo import backend
from tests.frontend.dynamo.judge import check_calls
from tests.support import assert_matches

ROWS = torch.tensor([0, 2])

QUICK = {
    "bounds": lambda x, s: (x.clamp(-s, s), x.masked_fill(x > s, s), F.leaky_relu(x, s), torch.where(x > 0, s, -s)),
    "factories": lambda x, s: (torch.full((2,), s * 1e9, dtype=torch.int64), torch.linspace(s, 2, 4), torch.tensor(s)),
    "python": lambda x, s: (x * math.sqrt(s), x + round(s * 10), x * (s > 0.75), x / x.shape[0] ** s, s * 2),
    "a size": lambda x, s: (x.flatten()[: int(x.numel() * s)] * 2, torch.arange(0, 3, s)),
    "an order": lambda x, s: (torch.linalg.vector_norm(x, s, 0), x.abs() ** s),
}
SLOW = {
    "activations": lambda x, s: (F.elu(x, s), F.softplus(x, s, 2 * s), F.threshold(x, s, -s), F.softshrink(x, s)),
    "arithmetic": lambda x, s: (x.add(x, alpha=s), s / x, x // s, x % s, x.lerp(x.t(), s), x.addcmul(x, x, value=s)),
    "products": lambda x, s: (torch.addmm(x, x, x, beta=s, alpha=-s), (x @ x.t() * s).softmax(-1) @ x),
    "writes": lambda x, s: (x.scatter(0, ROWS[None], s), x.index_fill(0, ROWS, s), x[0].fill_(s), x.mul_(s)),
    "other dtypes": lambda x, s: (x.half() * s, x.long() * s, torch.complex(x, x) * s + s),
    "lists": lambda x, s: (torch._foreach_mul([x, x[0]], s), torch._foreach_lerp([x], [x.t()], s)),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_float(name, programs):
    check_calls((QUICK | SLOW)[name], lambda s: (torch.randn(3, 3), s), (0.6, 0.7, 0.9), dynamic=True)
    assert len(programs) == 1


@pytest.mark.slow
def test_every_kind_of_order():
    orders = (0.5, 1.5, math.inf, 2.0, 0.0, -1.5, -math.inf)
    check_calls(lambda x, p: torch.linalg.vector_norm(x, p, 0), lambda p: (torch.randn(3, 3), p), orders)


def test_float64_loses_nothing(programs):
    def scaled(x, s):
        return x * s, x + s * 0.1 * 10, x.float() * s

    compiled, x = torch.compile(scaled, backend=backend), torch.randn(3, dtype=torch.float64)
    for s in (0.1, 0.2, 1 / 3, -1e-9, math.inf):
        assert_matches(compiled(x, s), scaled(x, s), rtol=0, atol=0)
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, n: (x + n, x.float() * n, n * n, torch.full((2,), n // 3)), (2, -5, 2**40, -(2**50), 0, 1)),
        (lambda x, n: x + n % 7, (2, 2**70, -(2**70))),
        (lambda x, n: (x[:n] * 2, x[n] * 2, x.roll(n)), (-2, -3, -4)),
        (lambda x, n: x[: n & 7] * 2, (2, 11, 21)),
        (lambda x, n: torch.arange(n, n + 3), (5, 2**40, -(2**40))),
    ],
    ids=["arithmetic", "beyond 64 bits", "positions", "a size", "a range"],
)
def test_an_integer(function, values, programs):
    check_calls(function, lambda n: (torch.arange(12), n), values, dynamic=True)
    assert len(programs) == 1


def branching(x, scale, count):
    y = F.relu(x) * scale
    if y.sum() > 4:
        return y[:count].cumsum(0), y.shape[0] + count
    return -y, count


def test_graph_breaks_and_changing_numbers():
    calls = [(4, 0.01, 2), (6, 9.0, 3), (9, 7.5, 4), (12, 9.0, 5)]
    check_calls(branching, lambda call: (torch.rand(call[0]) + 0.5, *call[1:]), calls)


class Scaled(nn.Linear):
    scale = 2.0

    def forward(self, x):
        return F.linear(x, self.weight * self.scale)


def test_a_modules_float_is_compiled_in_until_it_changes(programs):
    compiled, x, inputs = torch.compile(model := Scaled(3, 3), backend=backend, dynamic=True), torch.randn(2, 3), []
    for model.scale in (2.0, 2.0, 3.0, 4.0):
        assert_matches(compiled(x), model(x))
        inputs.append(len(programs[-1]().plan.methods[0].inputs))
    assert inputs == [1, 1, 2, 2] and len(programs) == 2
