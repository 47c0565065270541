"""Strides, views and writes are those of eager mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.frontend.dynamo import backend
from tests.frontend.dynamo.judge import check_calls
from tests.support import assert_matches


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rows(count):
    """They start at another place in their storage for each count."""
    return torch.randn(2 * count + 1, 4)[count + 1 :], torch.randn(4, count).t()


def strides(x, y):
    image = x.view(1, -1, 2, 2).contiguous(memory_format=torch.channels_last)
    return y * 2, image.relu(), (x + 1)[:, 1], (x + 2)[:1].expand(3, -1), (x + 3).unfold(1, 2, 1), x + 4, x + 4


def views(x, y):
    z = y * 2
    return z, z[1], *z.chunk(2, 1), z.detach(), x[1:], x.contiguous(), x.view(torch.int32), y.unfold(1, 2, 1)


def conjugates(x, y):
    z = torch.complex(x, y)
    return z, z.conj()[1:], z.conj().imag, torch.view_as_real(z), (z * 2).mH


def writes(x, y):
    tail = x[1:].mul_(2)
    z = y.add_(x) * 2
    return tail, y[1], y, z, z[0].zero_()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def writes_after_a_break(x, y):
    z = y * 2
    row, wide, part = z[1], z[0].expand(2, -1), x[1:, 1]
    torch._dynamo.graph_break()
    row.add_(1)
    part.zero_()
    return z.t().view(-1), wide + 0, x + 1


def changes_strides(x, y):
    x.add_(1).t_()
    return x * 2, x[0]


def through_data(x, y):
    x.data.mul_(2)
    y.data = x + 1
    return x + y


def lists(x, y):
    torch._foreach_add_([x, y], [y, x * 2], alpha=0.5)
    torch._foreach_addcmul_([x], [y], [y], [2.0])
    return torch._foreach_maximum([x, y], 0.5), torch._foreach_norm([x, y]), torch._foreach_lerp([x], [y], 0.25)


def through_unfold(x, y):
    z = y * 2
    z.unfold(0, 2, 2).mul_(10)
    y.unfold(1, 1, 3).add_(1)
    return z, x.unfold(1, 3, 1).sum(2)


def addresses_storage(x, y):
    return x.as_strided((2,), (1,), 17) * 2, x.as_strided((2,), (2,))


def autocast(x, y):
    with torch.autocast("cpu"):
        z = F.linear(x, y)
    return z, z.float() + 1


def differentiates(x, y):
    return torch.func.grad(lambda x: F.linear(x, y).tanh().sum())(x).contiguous()


@pytest.mark.parametrize("function", [strides, views, conjugates, writes])
def test_with_changing_sizes(function, programs):
    check_calls(function, rows, (3, 5, 6))
    assert len(programs) == 2


@pytest.mark.parametrize(
    "function",
    [swap, writes_after_a_break, changes_strides, through_data, through_unfold, lists, autocast, differentiates],
)
def test_with_fixed_sizes(function):
    check_calls(function, rows, (3, 3))


@torch.inference_mode()
@pytest.mark.parametrize("function", [slow(views), slow(conjugates), writes, slow(writes_after_a_break)])
def test_in_inference_mode(function):
    check_calls(function, rows, (3, 5), dynamic=True)


@pytest.mark.slow
def test_sizes_of_one_and_zero():
    check_calls(lambda x, y: (y * 2, x.sum(0), x[1:], x.shape[0] * 2), rows, (3, 4, 1, 0, 5))


@pytest.mark.slow
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data():
    def select(x, y):
        return (z := x[x > 0]), z[1:], y[y[:, 0] > -1].t() * 2, x.max().item() * 0.1

    check_calls(select, rows, (3, 5))


def test_an_argument_that_starts_elsewhere():
    check_calls(addresses_storage, lambda start: (torch.randn(32)[start : start + 8], None), (16, 14))


def test_conjugated_arguments():
    def make(_):
        return torch.randn(3, dtype=torch.cfloat).conj(), torch.randn(3, dtype=torch.cfloat).conj().imag

    check_calls(lambda z, negated: (z.imag + negated, z.conj(), z[1:], negated.add_(1) * 2), make, [0])


PAIRS = {
    "apart": lambda x: (x[0].clone(), x[1].clone()),
    "neighbours": lambda x: (x[0], x[1]),
    "interleaved": lambda x: (x[:, 0], x[:, 1]),
    "crossing": lambda x: (x[1], x[:, 2]),
    "shifted": lambda x: (x.view(-1)[3:7], x.view(-1)[1:5]),
    "other dtype": lambda x: (x[1], x[1].view(torch.int32)),
}


@pytest.mark.parametrize(
    ("order", "count"),
    [
        (["apart", "neighbours", "shifted", "apart", "shifted"], 2),
        (["shifted", "apart"], 2),
        slow(["interleaved", "crossing"], 2),
        slow(["other dtype"], 1),
    ],
)
def test_arguments_that_overlap_in_some_calls(order, count, programs):
    check_calls(lambda a, b: (a.mul_(2) + b, a.view(2, 2), b[1:]), lambda name: PAIRS[name](torch.randn(4, 4)), order)
    assert len(programs) == count


def test_an_overlap_that_pytorch_does_not_know_of_is_refused():
    array = torch.ones(6).numpy()
    with pytest.raises(pumice.InputError, match="overlap in memory"):
        torch.compile(lambda a, b: a.mul_(2) + b, backend=backend)(*map(torch.from_numpy, (array[:4], array[2:])))
    assert array.tolist() == [1] * 6


def test_a_write_through_overlapping_windows_is_refused():
    with pytest.raises(pumice.LoweringError, match="unfold.* overlap"):
        torch.compile(lambda x: x.unfold(0, 2, 1).add_(1), backend=backend)(torch.ones(4))


def test_batch_statistics_show_in_the_module():
    eager = copy.deepcopy(model := nn.Sequential(nn.BatchNorm1d(4)))
    compiled = torch.compile(model, backend=backend)
    for x in torch.randn(2, 5, 4):
        assert_matches((compiled(x), model.state_dict()), (eager(x), eager.state_dict()))
