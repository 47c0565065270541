"""How many turns of a loop go to the device together."""

from collections.abc import Sequence

from pumice.plan.model import Dispatch, Segment, Stage
from pumice.plan.sizes import Size, SizeOp, evaluate, symbols_in
from pumice.plan.target import Target

_DISPATCHES = 256  # Beside so many, a trip to the host is lost. More would only take longer to record.
_WORK, _SOFTWARE_WORK = 2 * 10**10, 25 * 10**7  # A few tenths of a second on a slow device, which Ctrl-C waits for.


def turns_at_once(body: Sequence[Stage], target: Target) -> Size:
    if len(body) != 1 or not isinstance(segment := body[0], Segment):
        return 1
    budget = _SOFTWARE_WORK if target.software else _WORK

    def work(dispatch: Dispatch) -> Size:
        whole = budget if dispatch.loops else dispatch.work or 0
        return whole if dispatch.guard == 1 else SizeOp("mul", (dispatch.guard, whole))

    fitting = SizeOp("floordiv", (budget, SizeOp("add", (1, *map(work, segment.dispatches)))))
    turns = SizeOp("max", (1, SizeOp("min", (fitting, _DISPATCHES // len(segment.dispatches)))))
    return turns if symbols_in(turns) else evaluate(turns, {})
