"""What a step does with models and batches of all kinds, good and bad."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pumice
from tests.targets import bare
from tests.training.judge import Eager, assert_synced, batches, check, classify, follow, mlp, pair, sgd


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -0.5 * gradient


class Stateful(nn.Module):
    """Statistics, an assigned buffer, a plain tensor, a weight that `forward` changes, a derivative and a hook."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.register_buffer("level", torch.zeros(16))
        self.calls, self.unread = torch.zeros(()), self.first.weight.data

    def forward(self, x):
        self.calls += 1
        self.last.weight.data.clamp_(-0.2, 0.2)
        self.last.bias.data = self.last.bias.data.flip(0)
        self.unread = x * 2
        hidden = self.norm(Reversed.apply(self.first(x)))
        hidden.register_hook(lambda gradient: gradient * 2)
        self.level = 0.5 * self.level + hidden.detach().amax(0)
        return self.last(hidden.relu() - self.level) / self.calls


def test_a_model_with_state_and_derivatives_of_its_own():
    model, data = Stateful(), batches(4)
    eager = Eager(model, classify, optimizer := sgd(model))
    for each in (model, eager.model):
        each.first.weight.register_hook(torch.tril)
    step = pumice.trainer(model, classify, optimizer, data[0], fallback="error")
    follow(step, eager, data)
    assert_synced(step, eager, model, optimizer)
    assert model.calls == 4 and model.norm.num_batches_tracked == 4


def test_the_model_changes_only_when_it_is_synced():
    model, data = Stateful(), batches(2)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    step = pumice.trainer(model, classify, sgd(model), data[0])
    step(*data[0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None for x in model.parameters()) and torch.equal(generator, torch.get_rng_state())
    model.load_state_dict(before)
    with pytest.warns(pumice.PumiceWarning, match="its own copy of first.weight"):
        step(*data[1])


@pytest.mark.slow
def test_batches_of_other_sizes():
    model, sizes = nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4)), (6, 2, 6, 9, 3, 40, 2)
    optimizer, programs = sgd(model), []
    step, eager = pair(model, classify, optimizer, batches(1)[0])
    model.eval()  # As for validation. The trainer keeps the mode that it was made in.
    for size in sizes:
        follow(step, eager, batches(1, size), rtol=1e-3)
        programs.append(step.program)
    assert_synced(step, eager, model, optimizer, rtol=1e-3)
    assert len(set(programs)) == 3


@pytest.mark.slow
def test_dynamic_shapes_and_batches_by_name():
    def loss(model, batch, smoothing):
        logits = model(batch["x"])
        return functional.cross_entropy(logits, batch["y"], label_smoothing=smoothing), logits.argmax(1)

    model, data = mlp(), [{"x": x, "y": y} for size in (6, 11, 1) for x, y in batches(1, size)]
    twin = copy.deepcopy(model)
    step = pumice.trainer(model, loss, sgd(model), {"batch": data[0], "smoothing": 0.1}, dynamic_shapes=True)
    program, optimizer = step.program, sgd(twin)
    for batch in data:
        assert step.program is program
        torch.testing.assert_close(step(batch, smoothing=0.1), want := loss(twin, batch, 0.1))
        want[0].backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_bad_batch_leaves_all_as_it_was():
    model, data = Stateful(), batches(3)
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 0.01), data[0]
    step, eager = pair(model, classify, optimizer, data[0], accumulate=2)
    follow(step, eager, data[:1])
    for batch, message in [
        ((x, y + 4), "out of range"),
        ((x, y.float()), "dtype"),
        ((x,), "takes 2 arguments"),
        ((x[:, :7], y), r"shapes \[\[6, 7\], \[6\]\], where the example had"),
        ((x[:5], y), "shapes"),
        ((x[:0], y[:0]), "empty"),
        ((x[0], y), "'x'"),
    ]:
        with pytest.raises(pumice.InputError, match=message):
            step(*batch)
    for poison in (math.nan, math.inf):
        with pytest.warns(pumice.PumiceWarning, match="A batch was skipped"):
            assert not step(x * poison, y).isfinite()
    follow(step, eager, data[1:])
    assert_synced(step, eager, model, optimizer)
    assert step.skipped == 2


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_gradient_has_the_mask_that_dropout_drew(reentrant):
    """The loss is linear in the weights, so it shows which elements were kept."""

    def dropped(x):
        return functional.dropout(x * 1, 0.5).sin()

    def loss(model, x):
        y = model.weight * x
        y = dropped(y) if reentrant is None else checkpoint(dropped, y, use_reentrant=reentrant)
        return y.sum(), y

    model, masks = nn.LayerNorm(512), []
    step = pumice.trainer(model, loss, torch.optim.SGD([model.weight], 0.01), (x := torch.ones(512),))
    for _ in range(2):
        before = model.weight.detach().clone()
        masks.append(step(x)[1] != 0)
        step.sync()
        torch.testing.assert_close(model.weight, before - 0.02 * masks[-1] * (2 * before).cos())
    assert all(200 < x.sum() < 312 for x in (*masks, masks[0] ^ masks[1]))


@pytest.mark.slow
def test_on_a_device_with_four_bindings():
    check(mlp(), classify, lambda x: torch.optim.AdamW(x.parameters()), batches(3), targets=bare(), max_grad_norm=0.5)


def penalty(model, x, y):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return gradient.square().mean()


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (penalty, {}, "second derivative"),
        (lambda model, x, y: model(x), {}, r"tensor of shape \[6, 4\]. It must give a tensor of one float"),
        (lambda model, x, y: model(x).sum().detach(), {}, "depends on none"),
        (lambda model, x, y: model(x).sum() if x.sum() > 0 else 0, {}, r"a tensor.s value at test_steps.py:\d+"),
        (lambda model, x: model(x).sum(), {}, "does not fit loss_function"),
        (classify, {"accumulate": 0}, "accumulate=0"),
        (classify, {"max_grad_norm": -1}, "max_grad_norm=-1"),
        (classify, {"precison": "bf16"}, "no option 'precison'"),
    ],
)
def test_what_cannot_be_compiled(loss, options, message):
    with pytest.raises(pumice.LoweringError, match=message):
        pumice.trainer(model := mlp(), loss, sgd(model), batches(1)[0], **options)
    assert all(type(x) is nn.Parameter for x in model.parameters())
