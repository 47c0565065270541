"""Sizes that depend on data: those that stay on the device, those that the host reads, and numbers read by `item`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.model import Space
from tests.selective import MODELS
from tests.support import as_module, assert_matches, check
from tests.targets import as_a_gpu, bare

slow = pytest.mark.slow


def only(*numbers):
    """Of twenty elements, these are positive."""
    x = -torch.rand(20) - 0.1
    x[list(numbers)] *= -1
    return (x.view(4, 5),)


def calls():
    return [only(1, 2, 5, 11, 15, 16), only(), only(10), only(*range(20))]


def assigned(x):
    y, z, rows = x.clone(), x.clone(), x[:, 0] > 0
    y[x > 0] = x[x > 0].flip(0)
    z[rows, torch.tensor([2])] = z[rows, 1] + 1
    return y, z


def rounded(x):
    return (x * 2).round().clamp(min=0)


def by_item(x):
    count, top = (x > 0).sum().item(), x.max().item()
    return x * count + top, count * 10**12 // 7, top > 0.1, x + math.floor(top * 10), (x[0, 0] < 0).item()


def sliced(x):
    count = (x > 0).sum().item()
    return x.flatten()[count - 2 :], x.flatten()[:count].sum(), x[:, count % 5]


def bounded(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 20)
    return x.flatten().topk(count).values, torch.arange(count) / count


def unbounded(x):
    count = int(x.clamp(min=0).sum().item() * 3)
    torch._check(count >= 0)
    return x.new_ones(count, 2).cumsum(0)


def padded(x):
    rows, full = x[x[:, 0] > 0][:3], x.new_zeros(3, 5)
    full[: rows.shape[0]] = rows
    return full


def shrunk(x):
    return torch.while_loop(lambda x: x[x > 0].sum() > 1, lambda x: (x - x[x > 0].mean(),), (x,))


def attended(x):
    rows = x[x[:, 0] > 0].repeat(1, 4)[None, :, :16]
    return F.scaled_dot_product_attention(rows, rows, rows), rows[0] @ rows[0].t(), rows.softmax(1)


CASES = {  # The model, and its segments.
    "masks": (lambda x: (x.nonzero(), x[x > 0], x[:, x[0] > 0], x.masked_select(x[0] > 0), *torch.where(x > 0)), 1),
    "later work": (lambda x: ((y := x[x > 0]).mean(), y.sort().values[:3], torch.cat([y, y[1:]]), y.shape[0]), 1),
    "unique": (lambda x: rounded(x).unique(return_inverse=True, return_counts=True), 1),
    "values": (by_item, 1),
    "a bounded item": (bounded, 1),
    "no bound": (lambda x: ((n := rounded(x[0]).long()).bincount(), x.repeat_interleave(n, 1)), 2),
}
MORE = {
    "assignment": (assigned, 1),
    "unique slices": (lambda x: ((x > 0).unique(dim=0, return_inverse=True), (x > 0).unique_consecutive(dim=-1)), 1),
    "slices": (sliced, 1),
    "a mask of a selection": (lambda x: ((y := x[x > 0])[y > 0.5], y[y > 0.5].unique()), 1),
    "two masks": (lambda x: x.index_put((m := x[:, 0] > 0, torch.cat([m, m[:1] & False])), x[0, 0]), 1),
    "no dimensions": (lambda x: (x[0, 1] > 0).nonzero(), 1),
    "a split": (lambda x: x.flatten().split([(n := (x > 0).sum().item()), 20 - n]), 1),
    "padding": (padded, 1),
    "a loss": (lambda x: F.cross_entropy(x[(rows := x[:, 0] > 0)], x.argmin(1)[rows]), 1),
    "a convolution": (lambda x: F.conv1d(x[x[:, 0] > 0][:, None], x[:3, None, :2]), 1),
    "in a loop": (shrunk, None),
    "products": (attended, 1),
    "runs": (lambda x: (x > 0).unique_consecutive(return_inverse=True, return_counts=True), 1),
    "complex": (lambda x: ((z := torch.complex(x.relu(), x * 0)).nonzero(), z[x > 0], z.masked_select(x[0] > 0)), 1),
    "a rounded item": (unbounded, 2),
    "weights": (lambda x: rounded(x[0]).long().bincount(x[1], minlength=2), 2),
    "across a read": (lambda x: (y := x[x > 0]).repeat_interleave(rounded(y).long()), 3),
    "in a branch": (lambda x: torch.cond(x[0, 1] > 0, lambda x: x[x > 0].sum(), lambda x: x[x < 0].sum(), (x,)), None),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=slow) for name in MORE)])
def test_with_none_one_some_and_all_selected(name):
    (model, segments), (first, *others) = (CASES | MORE)[name], calls()
    program = check(model, *first, more_inputs=others)
    assert segments in (None, program.report().segments)


@slow
@pytest.mark.parametrize("name", [*CASES, "assignment", "unique slices", "products"])
@pytest.mark.parametrize("targets", [bare, as_a_gpu])
def test_on_other_devices(name, targets):
    first, *others = calls()
    check((CASES | MORE)[name][0], *first, more_inputs=others, targets=targets())


@slow
@pytest.mark.parametrize("name", MODELS)
def test_with_dynamic_sizes_too(name):
    model, make = MODELS[name]
    others = make(48) if name == "detector" else make(40, 300)
    check(model(), *make()[0], more_inputs=others, dynamic_shapes=True)


@slow
def test_long_tensors():
    def model(x, y):
        rows = (x[:15_000] // 200).view(3, -1)
        return x[x > 0], x.unique(return_inverse=True, return_counts=True), rows.unique(dim=1), y.unique()

    y = torch.tensor([1, math.nan, -0.0, math.inf, 0, math.nan, 1])
    assert check(model, torch.randn(70_000).mul(300).round(), y).report().segments == 1


@slow
@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "atol": 0.05}, {"storage": "texture"}])
def test_a_deep_product_has_two_ways_and_the_device_chooses(options):
    class Model(nn.Linear):
        def forward(self, x):
            return F.layer_norm(super().forward(x[x[:, 0] > 1]), (64,))

    x = torch.randn(48, 2048)
    check(Model(2048, 64), x, more_inputs=[(x - 9,), (x + 2,)], targets=as_a_gpu(64), **{"atol": 1e-4} | options)


def test_a_large_grid_is_worked_out_on_the_device():
    x = torch.randn(3000, 16)
    program = check(lambda x: x[x[:, 0] > 1].exp(), x, more_inputs=[(x * 0,), (x * 0 + 2,)], targets=as_a_gpu(1))
    assert any(dispatch.indirect for dispatch in program.plan.segments[0].dispatches)
    assert_matches(program(program.upload(x)).torch(), x[x[:, 0] > 1].exp())


@slow
def test_memory_follows_the_real_size_where_the_bound_is_huge():
    def model(x):
        return ((y := x[x > 3])[:, None] - y).abs().cumsum(1)

    program = check(model, x := torch.randn(50_000), more_inputs=[(x * 0,)])
    first, _ = program.plan.segments
    assert sum(first.arenas) < 1 << 20 and all(w.space is not Space.OUTPUT or w.size < 99 for w in _windows(first))
    with pytest.raises(pumice.InputError, match="too large|too many"):
        program(x + 10)
    assert_matches(program(x), model(x))


def _windows(segment):
    return [window for dispatch in segment.dispatches for window in dispatch.windows]


def exactly_two(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] == 2)
    return chosen * 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x[x > 0].max(), "empty axis.* aten.index.Tensor at test_sizes_from_data.py"),
        (exactly_two, "size of|assert"),
        pytest.param(lambda x: x[x > 0][(x[0, :1] < 9).long()], "index 1 is out of range", marks=slow),
        pytest.param(lambda x: x + 7 // (x > 0).sum().item(), "divided by zero", marks=slow),
        pytest.param(lambda x: ((x > 0).sum() - 1).view(1).bincount(), "negative", marks=slow),
    ],
)
def test_what_pytorch_refuses_leaves_the_state_alone(model, message):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return model(x), self.calls.add_(1).clone()

    program = check(Counting(), *(good := only(3, 4)))
    with pytest.raises(pumice.InputError, match=message):
        program(*only())
    assert_matches(program(*good), (model(*good), torch.tensor(2.0)))


@slow
def test_from_an_exported_file(tmp_path):
    first, *others = calls()
    model = as_module(lambda x: (x[x > 0] * (x > 0).sum().item()).cumsum(0))
    torch.export.save(torch.export.export(model, first, dynamic_shapes=(({0: Dim("n")},),)), tmp_path / "model.pt2")
    program = pumice.compile(tmp_path / "model.pt2", fallback="error")
    for call in (*others, (torch.randn(300, 5),)):
        assert_matches(program(*call), model(*call), atol=1e-3)
