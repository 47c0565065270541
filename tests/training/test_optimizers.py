"""The step after the gradients: each optimizer, its numbers and its state."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn, optim

import pumice
from tests.training.judge import Eager, assert_synced, batches, check, classify, follow, mlp, pair, sgd


def groups(model, *settings):
    """A group for each parameter, so that one program tries several switches."""
    return [{"params": [x], **own} for x, own in zip(model.parameters(), settings, strict=True)]


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(
        groups(
            model,
            {"momentum": 0.9, "dampening": 0.3},
            {"weight_decay": 0.1},
            {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01, "lr": 0.03},
            {"maximize": True},
        ),
        0.1,
    ),
    "Adam": lambda model: optim.Adam(
        groups(
            model, {}, {"amsgrad": True, "betas": (0.5, 0.6)}, {"weight_decay": 0.1, "eps": 1e-3}, {"betas": (0.0, 0.0)}
        ),
        0.01,
    ),
    "AdamW": lambda model: optim.AdamW(model.parameters(), torch.tensor(0.02), weight_decay=0.3),
    "RMSprop": lambda model: optim.RMSprop(
        groups(model, {}, {"momentum": 0.5}, {"centered": True, "momentum": 0.9, "eps": 1e-3}, {"weight_decay": 0.1}),
        0.003,
    ),
}


@pytest.mark.parametrize("name", ["SGD", "Adam", pytest.param("RMSprop", marks=pytest.mark.slow)])
def test_optimizer(name):
    check(mlp(), classify, OPTIMIZERS[name], batches(6))


def test_clipping_and_accumulating():
    check(mlp(), classify, sgd, batches(9), max_grad_norm=0.2, accumulate=3)


def test_a_schedule_changes_rates_and_betas_without_compiling():
    model, data = mlp(), batches(8)
    optimizer = optim.AdamW(model.parameters())
    step, eager = pair(model, classify, optimizer, data[0])
    schedules = [optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=9) for x in (optimizer, eager.optimizer)]
    program = step.program
    with warnings.catch_warnings(action="error"):
        for batch in data:
            follow(step, eager, [batch])
            for schedule in schedules:
                schedule.step()
    assert_synced(step, eager, model, optimizer)
    assert step.program is program


@pytest.mark.parametrize("name", [pytest.param("SGD", marks=pytest.mark.slow), "AdamW"])
def test_resuming_from_what_was_saved(name):
    model, data, file = mlp(), batches(7), io.BytesIO()
    optimizer = OPTIMIZERS[name](model)
    step, eager = pair(model, classify, optimizer, data[0])
    step.sync()
    assert not optimizer.state
    follow(step, eager, data[:3])
    step.sync()
    torch.save((model.state_dict(), optimizer.state_dict()), file)

    optimizer = OPTIMIZERS[name](model := mlp())
    for owner, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(state)
    step = pumice.trainer(model, classify, optimizer, data[0])
    follow(step, eager, data[3:5])
    assert_synced(step, eager, model, optimizer)
    follow(Eager(model, classify, optimizer), eager, data[5:])


@pytest.mark.slow
def test_parameters_that_are_frozen_unused_tied_or_outside_the_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4))
    model[2].weight, model.unused = model[0].weight, nn.Parameter(torch.ones(3))
    model[3].bias.requires_grad_(False)
    runs, data = [], batches(3)
    for own, temperature in ((x, nn.Parameter(torch.tensor(2.0))) for x in (model, copy.deepcopy(model))):
        optimizer = optim.AdamW([*own[0].parameters(), *own[3].parameters(), own.unused, temperature], 0.05)

        def loss(model, x, y, temperature=temperature):
            return classify(lambda x: model(x) * temperature, x, y)

        if own is model:
            step = pumice.trainer(model, loss, optimizer, data[0])
            losses = [step(*batch) for batch in data]
            step.sync()
        else:
            losses = [optimizer.step(lambda x=x: _closure(own, optimizer, loss, x)).detach() for x in data]  # noqa: B023
        runs.append((losses, own.state_dict(), temperature, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs)


def _closure(model, optimizer, loss_function, batch):
    optimizer.zero_grad()
    (loss := loss_function(model, *batch)).backward()
    return loss


class Doubling(optim.SGD):
    def step(self, closure=None):
        super().step()
        super().step()


def hooked(parameters):
    (optimizer := optim.SGD(parameters)).register_step_post_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.LBFGS, "optimizer LBFGS cannot be traced.*pumice.optimize"),
        (Doubling, "optimizer Doubling cannot be traced"),
        (hooked, "hooks around its step"),
        (lambda x: optim.Adam(x, differentiable=True), "second derivatives"),
        (lambda _: optim.SGD(mlp().parameters()), "none of the optimizer's parameters"),
        (list, "the optimizer is a list"),
    ],
)
def test_an_optimizer_that_cannot_be_compiled(make, message):
    with pytest.raises(pumice.LoweringError, match=message):
        pumice.trainer(model := mlp(), classify, make(model.parameters()), batches(1)[0])
