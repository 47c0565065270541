"""A kernel that can stop and go on, as a loop of short dispatches."""

from dataclasses import replace

from pumice.plan.model import Dispatch, Loop, loop_symbols
from pumice.plan.sizes import Size, SizeOp


def in_runs(dispatch: Dispatch, steps_at_once: int) -> Dispatch:
    """If that is set, its first two constants are the first of its steps, which is zero, and how many there are."""
    if not steps_at_once or (isinstance(length := dispatch.constants[1], int) and length <= steps_at_once):
        return dispatch
    start, count = loop_symbols(len(dispatch.loops))

    def share(whole: Size) -> Size:
        return SizeOp("mul", (SizeOp("floordiv", (whole, length)), count))

    return replace(
        dispatch,
        constants=(start, count, *dispatch.constants[2:]),
        flops=share(dispatch.flops),
        work=dispatch.work and share(dispatch.work),
        loops=(*dispatch.loops, Loop(length, steps_at_once)),
    )
