"""A saved trainer goes on learning, with neither PyTorch's help nor Python's."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import pumice
from tests.runner import conftest as native
from tests.training.judge import CLOSE, batches, classify, follow, pair

executable, run = native.executable, native.run


def test_learning_in_c(run):
    model = nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4))
    optimizer, data = torch.optim.Adam(model.parameters(), 0.01), [*batches(1), *batches(1, 3), *batches(2)]
    step, eager = pair(model, classify, optimizer, data[0])
    follow(step, eager, data[:2])
    for each in (optimizer, eager.optimizer):
        each.param_groups[0]["lr"] = 0.1
    step.save(run.model)
    calls = [(x.numpy(), y.numpy()) for x, y in data[1:]]
    want = [eager(*batch) for batch in data[1:]]
    loaded = pumice.load(run.model)
    torch.testing.assert_close([loaded(*batch) for batch in data[1:]], want, **CLOSE)

    run(*calls[0], "--then", *calls[1], "--save-state", "learned.safetensors")
    bad = calls[2][0], calls[2][1] + 4
    run(*bad, "--load-state", "learned.safetensors", status=native.INPUT_ERROR)
    run(*calls[2], "--load-state", "learned.safetensors", "-o", "last", "--save-state", "learned.safetensors")
    np.testing.assert_allclose(*run.outputs("last"), want[-1], **CLOSE)
    learned = safetensors.torch.load_file(run.folder / "learned.safetensors")
    torch.testing.assert_close({x: learned[x] for x in model.state_dict()}, eager.model.state_dict(), **CLOSE)
    assert learned["optimizer.lr"] == 0.1


@pytest.mark.slow
def test_for_another_device(tmp_path):
    model, data = nn.Linear(8, 4), batches(2)
    step, eager = pair(model, classify, torch.optim.SGD(model.parameters(), 0.1), data[0], targets=["android"])
    step.sync()
    step.save(tmp_path / "step.pumice")
    follow(pumice.load(tmp_path / "step.pumice"), eager, data)
