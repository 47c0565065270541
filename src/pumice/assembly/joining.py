"""Two variants of a method as one segment. See `passes.graph.specialization`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pumice.assembly.sizes import plan_size
from pumice.ir.graph import Signature, Tensor
from pumice.ir.index import Index
from pumice.plan.model import Method, Segment
from pumice.plan.sizes import Size, SizeOp


def host_tensors(signature: Signature) -> list[Tensor]:
    return [*signature.inputs, *signature.outputs, *(new for _, new in signature.write_backs)]


def host_pattern(signature: Signature) -> list[object]:
    """Which of a method's values the host supplies, and which are one and the same."""
    tensors = host_tensors(signature)
    return [(tensors.index(x), x.role, x.dtype) for x in tensors]


def with_strides(method: Method, strides: Mapping[int, Sequence[Index]]) -> Method:
    """Requires them of some of its arguments, by number."""
    required = {method.inputs[number]: tuple(map(plan_size, each)) for number, each in strides.items()}
    values = (replace(value, strides=required.get(number)) for number, value in enumerate(method.values))
    return replace(method, values=tuple(values))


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
