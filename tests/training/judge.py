"""Trains a model on the device and a copy of it in PyTorch, and compares the two."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional

import pumice

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def classify(model, x, y):
    return functional.cross_entropy(model(x), y)


def batches(count, size=6):
    return [(torch.randn(size, 8), torch.randint(4, (size,))) for _ in range(count)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


class Eager:
    """What a trainer stands for."""

    def __init__(self, model, loss_function, optimizer, max_grad_norm=None, accumulate=1):
        self.model, self.optimizer = copy.deepcopy((model, optimizer))
        self._loss, self._limit, self._accumulate = loss_function, max_grad_norm, accumulate
        self._calls = itertools.count(1)

    def __call__(self, *batch):
        loss = self._loss(self.model, *batch)
        (loss / self._accumulate).backward()
        if next(self._calls) % self._accumulate == 0:
            if self._limit:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._limit)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()


def pair(model, loss_function, optimizer, example, **options):
    """The trainer, wholly on the device, and its judge."""
    eager = Eager(model, loss_function, optimizer, options.get("max_grad_norm"), options.get("accumulate", 1))
    return pumice.trainer(model, loss_function, optimizer, example, **{"fallback": "error"} | options), eager


def follow(step, eager, data, **tolerances):
    for batch in data:
        torch.testing.assert_close(step(*batch), eager(*batch), **CLOSE | tolerances)


def assert_synced(step, eager, model, optimizer, **tolerances):
    step.sync()
    torch.testing.assert_close(model.state_dict(), eager.model.state_dict(), **CLOSE | tolerances)
    ours, theirs = (x.state_dict()["state"] for x in (optimizer, eager.optimizer))
    torch.testing.assert_close(ours, theirs, **CLOSE | tolerances)


def check(model, loss_function, make_optimizer, data, tolerances=None, **options):
    optimizer = make_optimizer(model)
    step, eager = pair(model, loss_function, optimizer, data[0], **options)
    follow(step, eager, data, **tolerances or {})
    assert_synced(step, eager, model, optimizer, **tolerances or {})
    return step
