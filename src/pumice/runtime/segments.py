"""What it takes to run a segment at one set of sizes, however its inputs and outputs travel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pumice.errors import InputError
from pumice.plan.hazards import find_hazards
from pumice.plan.model import FIRST_OVERFLOW, STATUS_BYTES, Overflow, Segment, Space
from pumice.plan.sizes import evaluate
from pumice.plan.steps import Span, Step, steps
from pumice.runtime.engine import Engine
from pumice.runtime.launches import check_limits, launch_of
from pumice.runtime.workspace import ImageSlot, Layout, Place
from pumice.vulkan import validation
from pumice.vulkan.commands import Launch
from pumice.vulkan.images import Image
from pumice.vulkan.memory import Range

ALL_CLEAR = bytes(STATUS_BYTES)


def prepared_steps(engine: Engine, segment: Segment, sizes: Mapping[str, int]) -> list[Step]:
    """Checked against the device's limits, and with room in the state for what they touch."""
    found = list(steps(segment.dispatches, sizes))
    for step in found:
        check_limits(step, engine.device, sizes, engine.unbounded[id(segment)])
    if engine.device.adapter.instance.validate:
        for hazard in find_hazards(segment, sizes):
            validation.report(f"Hazard in the plan: {hazard}")
    if engine.growing:
        engine.grow(span for step in found for span in step.spans)
    return found


class Scratch(NamedTuple):
    """Where a segment's temporaries are, in the workspace."""

    arenas: Sequence[Place]
    images: Sequence[ImageSlot]

    @staticmethod
    def of(segment: Segment, sizes: Mapping[str, int], layout: Layout) -> "Scratch":
        arenas = [layout.arena(number, evaluate(size, sizes)) for number, size in enumerate(segment.arenas)]
        return Scratch(arenas, [layout.image(evaluate(image.size, sizes), image.texel) for image in segment.images])


def launches_of(
    engine: Engine, found: Sequence[Step], scratch: Scratch, inputs: Sequence[Range], outputs: Sequence[Range]
) -> list[Launch]:
    """The scratch must have been reserved."""
    ranges: dict[Space, Sequence[Range | Image]] = {
        Space.WEIGHT_IMAGE: engine.weights.images,
        Space.IMAGE: [engine.workspace.images[slot] for slot in scratch.images],
        **engine.lasting,
        Space.ARENA: [engine.workspace[place] for place in scratch.arenas],
        Space.INPUT: inputs,
        Space.OUTPUT: outputs,
    }

    def whole(span: Span) -> Range | Image:
        if span.space is Space.WEIGHTS:
            return engine.weights.around(span.buffer, span.offset if span.size else 0)
        return ranges[span.space][span.buffer]

    return [launch_of(step, *engine.kernel(step.dispatch.kernel), whole) for step in found]


def take_status(status: NDArray[np.uint32], segment: Segment, sizes: Mapping[str, int]) -> Overflow | None:
    """Clears it, and raises if a check has failed. Otherwise it gives what overflowed first."""
    words = status.copy()
    status[:] = 0
    if words[0] and segment.checks:
        check = segment.checks[min(int(words[0]), len(segment.checks)) - 1]
        value, bound = words[1:3].view(np.int64)[0], evaluate(check.bound, sizes)
        raise InputError(check.message.replace("{value}", str(value)).replace("{bound}", str(bound)))
    number = FIRST_OVERFLOW - int(words[3])
    return segment.overflows[number] if number < len(segment.overflows) else None
