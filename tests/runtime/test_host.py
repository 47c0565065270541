"""Stages that run in PyTorch."""

import numpy as np
import pytest
import torch

import pumice
from pumice.errors import FileFormatError, InputError, PumiceError
from pumice.plan.tree import Literal
from pumice.runtime import Program
from tests.runtime import plans
from tests.support import assert_matches, check

pytestmark = pytest.mark.filterwarnings("ignore::pumice.errors.PumiceWarning")


@pytest.mark.parametrize(
    "value",
    [None, True, -(2**63), 0.1, -0.0, float("inf"), float("nan"), 1 - 2j, "a'\"é", torch.bfloat16, torch.strided,
     torch.channels_last, torch.device("cpu")],
)  # fmt: skip
def test_a_literal_keeps_its_value(value):
    again = Literal.of(value).value()
    assert (type(again), repr(again)) == (type(value), repr(value))


def test_a_size_that_the_host_finds_reaches_the_next_segment(tmp_path):
    def function(x):
        return torch.nonzero(x > 0) * 2

    x = torch.tensor([1.0, -1.0, 3.0, 4.0])
    program = check(function, x, more_inputs=[(-x,), (x * 0,)], host_ops=["nonzero"])
    assert "aten.nonzero" in str(program.report())
    program.save(tmp_path / "m.pumice")
    loaded = pumice.load(tmp_path / "m.pumice")
    assert loaded(x.numpy()).tolist() == [[0], [4], [6]]
    assert_matches(loaded(loaded.upload(x)).torch(), function(x))


def test_bad_data_for_a_host_operator_is_an_input_error():
    program = Program(plans.bundle(plans.on_host("aten.poisson.default")))
    with pytest.raises(InputError, match="aten.poisson.default at model.py:9, which runs on the host, refused.*rate"):
        program(-torch.ones(3))
    assert_matches(program(torch.zeros(3)), torch.zeros(3))


@pytest.mark.parametrize("op", ["aten.alias.default", "aten.abs_.default"])
def test_a_host_operator_neither_changes_nor_returns_the_callers_memory(op):
    x = np.array([-1, -2], np.float32)
    assert not np.shares_memory(Program(plans.bundle(plans.on_host(op)))(x), x)
    assert x.tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("aten.isnan.default", "gave bool where float32"),
        ("aten.sort.default", "2 results"),
        ("aten.sum.default", "shape"),
    ],
)
def test_a_result_that_is_not_as_traced_goes_no_further(op, message):
    with pytest.raises(PumiceError, match=message):
        Program(plans.bundle(plans.on_host(op)))(np.ones(2, np.float32))


def test_an_operator_that_this_pytorch_lacks():
    with pytest.raises(FileFormatError, match="no such operator"):
        Program(plans.bundle(plans.on_host("aten.linalg_from_the_future.default")))
