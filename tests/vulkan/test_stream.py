"""Waiting for work by an event, as on NVIDIA's GPUs."""

import os

from tests.support import require, run_python

EVENTS = """
import gc, warnings
import numpy as np
from pumice.runtime import Program
from pumice.vulkan import drain_validation_messages, open_device, quirks, stream
from tests.runtime import plans

warnings.simplefilter("ignore")
quirks.fences_interrupt = lambda vendor: True
device, fenced = open_device(), []
wait = device.api.vkWaitForFences
device.api.vkWaitForFences = lambda *arguments: fenced.append(1) or wait(*arguments)
with Program(plans.bundle(plans.twice_plus()), device) as program:
    for stream._SIGNAL_SECONDS in (60, 0, 60):  # With no time to poll, the fence takes over.
        fenced.clear()
        for step in range(20):
            x = np.full(300_000 if step % 2 else 10, step, np.float32)
            assert np.array_equal(program(x, x), 3 * x)
        print(bool(fenced))
    events = device.live_objects()["event"]
print(events - device.live_objects()["event"], *drain_validation_messages())
"""


def test_events_mark_the_end_of_each_call():
    assert run_python(EVENTS, PUMICE_VALIDATE="0").split() == ["False", "True", "False", "2"]


def test_the_validation_layer_sees_them_and_agrees():
    """It learns that work has ended only from a fence, so one follows each event."""
    require(os.environ.get("PUMICE_VALIDATE") == "1", "the validation layer")
    assert run_python(EVENTS).split() == ["True", "True", "True", "2"]
