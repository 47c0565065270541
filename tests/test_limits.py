"""Small devices: few bindings, small bindings, few workgroups and little shared memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.plan.target import Feature
from tests.support import check
from tests.targets import bare, shrunken


def within_limits(program):
    limits = program.plan.target.limits
    dispatches = [x for method in program.plan.methods for stage in method.stages for x in stage.dispatches]
    assert max(len(x.windows) for x in dispatches) <= limits.bindings
    assert all(w.size <= limits.buffer_range for x in dispatches for w in x.windows if isinstance(w.size, int))
    assert all(n <= limits.groups for x in dispatches for n in x.groups if isinstance(n, int))


class Tied(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, 32))

    def forward(self, tokens):
        return F.linear(F.embedding(tokens, self.table), self.table)[..., ::97]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(1500, 32))

    def forward(self, at, new):
        self.rows.index_copy_(0, at, new)
        return self.rows.sum(1)


@pytest.mark.parametrize("bindings", [4, 32])
@pytest.mark.parametrize("tokens", [[2999], [0, 511, 512, 1024, 2047, 2999]])
def test_a_tied_table_of_six_bindings(bindings, tokens):
    targets = shrunken(buffer_range=1 << 16, bindings=bindings)
    within_limits(check(Tied(3000).eval(), torch.tensor(tokens), targets=targets, atol=1e-4))


LARGE = {
    "pointwise": lambda x: x * 2 + 1,
    "transposed": lambda x: x.T.contiguous().relu(),
    "rows": lambda x: x.softmax(-1),
    "columns": lambda x: x.sum(0),
    "everything": lambda x: x.amax(),
    "product": lambda x: (x @ x[:40].T).tanh()[::5],
}


@pytest.mark.parametrize("name", LARGE)
def test_inputs_outputs_and_temporaries_larger_than_a_binding(name):
    within_limits(check(LARGE[name], torch.randn(1100, 40), targets=shrunken(buffer_range=1 << 16), atol=1e-4))


def test_a_temporary_larger_than_a_buffer():
    def spread(x, rows):
        return (x @ x.T).index_fill(0, rows, 1.0).softmax(0) @ x

    targets = shrunken(buffer_range=1 << 16, allocation=1 << 16)
    program = check(spread, torch.randn(200, 8), torch.tensor([3, 199]), targets=targets, atol=1e-4)
    (segment,) = program.plan.segments
    assert max(segment.arenas) <= 1 << 16 < 200 * 200 * 4 <= sum(segment.arenas)


def test_parts_that_an_update_in_place_leaves_alone():
    def model(x):
        y = x.sin().cumsum(1)
        y[:2] = 0
        return y[-4:].sum(1), y[:4].sum(1)

    within_limits(check(model, torch.randn(1100, 40), targets=shrunken(buffer_range=1 << 16), atol=1e-4))


def test_a_product_whose_batch_items_are_each_larger_than_a_binding():
    targets = shrunken(buffer_range=1 << 16, bindings=4)
    within_limits(check(nn.Linear(1024, 24), torch.randn(2, 24, 1024), targets=targets, atol=1e-4))


def test_state_larger_than_a_binding():
    calls = [(torch.tensor(at), torch.randn(2, 32)) for at in ([3, 1499], [700, 3])]
    within_limits(check(Cache().eval(), *calls[0], more_inputs=calls[1:], targets=shrunken(buffer_range=1 << 16)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_transformer_layer_on_the_least_that_vulkan_promises(precision):
    targets = bare(groups=8)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    length = {1: torch.export.Dim("length", max=64)}
    tolerance = 1e-4 if precision == "fp32" else 1e-2
    program = check(
        layer,
        torch.randn(2, 19, 32),
        more_inputs=[(torch.randn(2, 63, 32),)],
        dynamic_shapes=(length,),
        targets=targets,
        precision=precision,
        atol=tolerance,
        rtol=tolerance,
    )
    within_limits(program)


def test_more_inputs_than_bindings():
    q, k, v = torch.randn(3, 2, 9, 8)
    pieces = [torch.randn(2, 9, 1 + i % 3) for i in range(11)]

    def model(q, k, v, mask, pieces):
        return F.scaled_dot_product_attention(q, k, v, mask), torch.cat(pieces, -1) > 0

    targets = shrunken([Feature.STORAGE8], bindings=4)
    within_limits(check(model, q, k, v, torch.randn(9, 9), pieces, targets=targets))


def test_int64_as_pairs_of_words():
    edges = [0, 1, -1, 7, -13, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**32, 2**40 + 3, -(2**47) - 9, 2**53 + 1]
    values = torch.tensor([*edges, 2**63 - 1, -(2**63) + 1, *torch.randint(-(2**62), 2**62, (9,)).tolist()])
    floats = torch.tensor([0.0, -0.9, 2.5, -3e9, 4294967296.0, 1.5e18, -7e17])

    def model(a, b, count, x):
        divisor = torch.where(b == 0, 3, b)
        arithmetic = a + b, a - b, a * b, a // divisor, a % divisor, -a, a.abs(), torch.minimum(a, b)
        bits = (a & b) ^ ~(a | count[: len(b)]), a << count, a >> count
        converted = a.float(), a.int(), a.bool(), x.long()
        return (
            *map(torch.stack, (arithmetic[:5], arithmetic[5:7], bits[1:])),
            arithmetic[7],
            bits[0],
            a <= b,
            *converted,
            (a * b).sum(1),
        )

    check(model, values[:, None], values, torch.arange(64), floats, targets=shrunken([Feature.INT64]), rtol=0, atol=0)


@pytest.mark.parametrize("bound", [4_000_000, None])
def test_loops_that_are_only_too_long_together(bound):
    """A software driver counts the rounds of all of a thread's loops as one. The call is right, or it is refused."""

    def norm(x):
        return torch.nn.functional.layer_norm(x, x.shape[-1:])

    program, x = (
        check(norm, torch.rand(2, 9), dynamic_shapes=[{1: torch.export.Dim("n", max=bound)}]),
        torch.rand(2, 900_001),
    )
    try:
        got = program(x)
    except pumice.InputError as error:
        assert bound is None and "longer loop" in str(error)
    else:
        torch.testing.assert_close(got, norm(x), rtol=1e-4, atol=1e-4)
