"""Two variants of a method as one segment. See `passes.variants`."""

import itertools
from dataclasses import replace

from pumice.ir.graph import Signature, Tensor
from pumice.plan.model import Segment
from pumice.plan.sizes import Size, SizeOp


def host_tensors(signature: Signature) -> list[Tensor]:
    return [*signature.inputs, *signature.outputs, *(new for _, new in signature.write_backs)]


def host_pattern(signature: Signature) -> list[object]:
    """Which of a method's values the host supplies, and which are one and the same."""
    tensors = host_tensors(signature)
    return [(tensors.index(x), x.role, x.dtype) for x in tensors]


def either(length: Size, general: Segment, step: Segment) -> Segment:
    """Runs `step` where the length is one. It already numbers both segments' inputs, outputs and checks."""
    is_step = SizeOp("mul", (SizeOp("le", (length, 1)), SizeOp("le", (1, length))))
    guarded = ((general, SizeOp("le", (is_step, 0))), (step, is_step))
    return replace(
        step,
        arenas=tuple(SizeOp("max", pair) for pair in itertools.zip_longest(general.arenas, step.arenas, fillvalue=0)),
        dispatches=tuple(
            replace(dispatch, guard=guard if dispatch.guard == 1 else SizeOp("mul", (guard, dispatch.guard)))
            for segment, guard in guarded
            for dispatch in segment.dispatches
        ),
        late_checks=general.late_checks or step.late_checks,
    )
