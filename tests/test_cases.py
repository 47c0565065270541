"""The traps that GPU backends fall into, on this device and on the least that a phone promises."""

import pytest
import torch

import pumice
from tests.cases import CASES
from tests.support import assert_matches


@pytest.mark.parametrize("target", ["local", "android"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    ours, theirs = CASES[name](), CASES[name]()
    options = {"dynamic_shapes": ours.dynamic_shapes, "precision": ours.precision, "targets": [target]}
    program = pumice.compile(ours.module, ours.inputs, fallback="error", **options)
    assert program.report().segments == 1
    for a, b in zip((ours.inputs, *ours.more_inputs), (theirs.inputs, *theirs.more_inputs), strict=True):
        with torch.no_grad():
            assert_matches(program(*a), theirs.module(*b), ours.rtol, ours.atol)
