"""A file of every format version that was ever released still opens, and computes what it did.

The files are never made again. Each was saved from its model here, with dynamic lengths, for the "android" target, so
that any device can run it. Version 2 is in fp16.
"""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import pumice
from tests.runner import conftest as native
from tests.support import assert_matches

executable, run = native.executable, native.run


def waves(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape).sin()


class Version1(nn.Module):
    """A weight, state, a dynamic size, an index check and a nested result."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(waves(10, 4), requires_grad=False)
        self.register_buffer("total", torch.ones(4))

    def forward(self, ids):
        rows = nn.functional.embedding(ids, self.table)
        self.total.add_(rows.sum(0))
        return {"rows": rows * 2, "total": self.total.clone()}


class Version2(nn.Module):
    """A loop of dispatches, a variant for one row, an input whose strides matter, a default, and halves to overflow."""

    def __init__(self):
        super().__init__()
        self.linear, self.rnn = nn.Linear(32, 32), nn.RNN(32, 2)
        for parameter in self.requires_grad_(False).parameters():
            parameter.copy_(waves(*parameter.shape) / 8)

    def forward(self, x, shift=None):
        if x.shape[0] == 1:
            return x[:, :2] * 2, -x
        return self.rnn(x)[0] + x.as_strided((x.shape[0], 2), (32, 2)), self.linear(x)


# The model, its precision and some calls; then a call that is reported, and what is said of it.
FILES = {
    1: (Version1, "fp32", [torch.tensor([3, 9, 0]), torch.tensor([7] * 11)], torch.tensor([10, 0]), "10"),
    2: (
        Version2,
        "fp16",
        [waves(3, 32), waves(1, 32), waves(6000, 32)],
        waves(3, 32) * 1e6,
        r"\(in linear\).*keep_fp32=\['rnn', 'linear'\]",
    ),
}


def path_of(version):
    return Path(__file__).with_name(f"version{version}.pumice")


@pytest.mark.parametrize("version", FILES)
def test_an_old_file_runs(version, tmp_path):
    make, precision, calls, reported, message = FILES[version]
    assert b'"version":"%d"' % version in path_of(version).read_bytes()[:99]
    pumice.load(path_of(version)).save(again := tmp_path / "again.pumice")
    for program, model in ((pumice.load(path), make()) for path in (path_of(version), again)):
        for x in calls:
            assert_matches(program(x), model(x), precision=precision)
        expected = pytest.raises(pumice.InputError, match=message)
        with expected if version == 1 else pytest.warns(pumice.PumiceWarning, match=message):
            program(reported)


@pytest.mark.parametrize("version", FILES)
def test_an_old_file_runs_in_c(version, run):
    _, _, calls, reported, message = FILES[version]
    run.model, program = path_of(version), pumice.load(path_of(version))
    run.repeats(program, *[(x.numpy(),) for x in calls])
    assert re.search(message, run(reported.numpy(), status=native.INPUT_ERROR if version == 1 else 0).printed)
