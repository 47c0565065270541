"""A file of every format version that was ever released still opens, and computes what it did.

The files are never made again. Each was saved from `Model` with dynamic lengths, for the "android" target, so that
any device can run it.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import pumice
from tests.support import assert_matches


class Model(nn.Module):
    """A weight, state, a dynamic size, an index check and a nested result."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(40.0).reshape(10, 4).sin(), requires_grad=False)
        self.register_buffer("total", torch.ones(4))

    def forward(self, ids):
        rows = nn.functional.embedding(ids, self.table)
        self.total.add_(rows.sum(0))
        return {"rows": rows * 2, "total": self.total.clone()}


@pytest.mark.parametrize("version", [1])
def test_an_old_file_runs(version):
    program, model = pumice.load(Path(__file__).with_name(f"version{version}.pumice")), Model()
    for ids in (torch.tensor([3, 9, 0]), torch.tensor([7] * 11)):
        assert_matches(program(ids), model(ids))
    with pytest.raises(pumice.InputError, match="10"):
        program(torch.tensor([10, 0]))
