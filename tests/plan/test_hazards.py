"""Both of the checks on barriers can fail: ours, and the validation layer's."""

import numpy as np
import pytest

from pumice.plan.hazards import find_hazards
from pumice.plan.model import Segment, Space
from pumice.plan.sizes import SizeOp
from pumice.runtime import Program
from pumice.vulkan import drain_validation_messages, open_device
from tests.runtime import plans
from tests.runtime.plans import ADD, dispatch, read, write
from tests.support import require

ARENA, STATUS = Space.ARENA, Space.STATUS
WRITER = dispatch(ADD, write(ARENA))


@pytest.mark.parametrize(
    ("dispatches", "hazards"),
    [
        ([WRITER, dispatch(ADD, read(ARENA))], 1),
        ([dispatch(ADD, read(ARENA)), WRITER], 1),
        ([WRITER, dispatch(ADD, read(ARENA, 1)), WRITER], 1),
        ([WRITER, dispatch(ADD, read(ARENA), barrier=True)], 0),
        ([dispatch(ADD, read(ARENA))] * 2, 0),
        ([dispatch(ADD, read(ARENA), write(ARENA))], 0),
        ([WRITER, dispatch(ADD, read(ARENA, offset=64))], 0),
        ([WRITER, dispatch(ADD, read(ARENA, offset=60))], 1),
        ([WRITER, dispatch(ADD, read(ARENA), guard=SizeOp("eq", ("n", 1)))], 0),
        ([WRITER, dispatch(ADD, barrier=True, guard=0), dispatch(ADD, read(ARENA))], 1),
        ([WRITER, dispatch(ADD, barrier=True, n=0), dispatch(ADD, read(ARENA))], 0),
        ([WRITER, dispatch(ADD, indirect=read(ARENA, size=12))], 1),
        ([dispatch(ADD, write(STATUS, size=16))] * 2, 0),
        ([dispatch(ADD, write(STATUS, size=16)), dispatch(ADD, read(STATUS, size=16))], 1),
    ],
)
def test_hazards(dispatches, hazards):
    assert len(list(find_hazards(Segment((), (), (), tuple(dispatches)), {"n": 16}))) == hazards


def test_our_checker_finds_a_removed_barrier():
    assert not list(find_hazards(plans.twice_plus().stages[0], {"n": 16}))
    (hazard,) = find_hazards(plans.twice_plus(barrier=False).stages[0], {"n": 16})
    assert "in arena 0, kernel 0 (test.add) writes bytes 0 to 64 and kernel 0 (test.add) reads" in str(hazard)


def test_validation_finds_a_removed_barrier_both_ways():
    require(open_device().adapter.instance.validate, "the validation layer")
    program = Program(plans.bundle(plans.twice_plus(barrier=False)))
    for n in range(1, 14):  # More often than the layer repeats itself by default.
        program(*np.ones((2, n), np.float32))
        ours, *layers = drain_validation_messages()
        assert "Hazard in the plan" in ours
        assert any("READ-AFTER-WRITE" in message for message in layers)
