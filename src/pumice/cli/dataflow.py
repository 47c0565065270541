"""Which dispatch feeds which, recovered from the bytes that each reads and writes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from pumice.plan.model import Dispatch, HostCall, Method, Origin, Plan, Segment, Space, Window, leaves
from pumice.plan.sizes import evaluate

_WHOLE = 0, 1 << 62


@dataclass(frozen=True)
class Step:
    kind: str  # "input", "kernel", "host" or "output"
    title: str
    origins: tuple[Origin, ...] = ()
    place: tuple[int, int] | None = None  # The numbers of the stage and of the dispatch in it.
    sources: frozenset[int] = frozenset()  # The steps whose results it reads.


class _Memory:
    """Who last wrote each range of each buffer."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)

    def writers(self, buffer: Hashable, start: int, end: int) -> set[int]:
        return {writer for low, high, writer in self._ranges[buffer] if low < end and start < high}

    def write(self, writer: int, buffer: Hashable, start: int, end: int) -> None:
        old = self._ranges[buffer]
        before = [(low, min(high, start), who) for low, high, who in old if low < start]
        after = [(max(low, end), high, who) for low, high, who in old if high > end]
        self._ranges[buffer] = [*before, (start, end, writer), *after]


def _extent(window: Window, segment: Segment, sizes: Mapping[str, int]) -> tuple[Hashable, int, int]:
    start = evaluate(window.offset, sizes)
    values = {Space.INPUT: segment.inputs, Space.OUTPUT: segment.outputs}.get(window.space)
    buffer = values[window.buffer] if values else (window.space, window.buffer)
    return buffer, start, start + evaluate(window.size, sizes)


def dataflow(plan: Plan, method: Method, sizes: Mapping[str, int]) -> list[Step]:
    """The steps that run at these sizes, in order."""
    steps: list[Step] = []
    memory = _Memory()

    def writers(values: tuple[int, ...]) -> frozenset[int]:
        return frozenset(writer for value in values for writer in memory.writers(value, *_WHOLE))

    def add_dispatch(dispatch: Dispatch, segment: Segment, place: tuple[int, int]) -> None:
        windows = [(w.writes, _extent(w, segment, sizes)) for w in dispatch.windows if w.space is not Space.STATUS]
        sources = frozenset(who for writes, extent in windows if not writes for who in memory.writers(*extent))
        for extent in (extent for writes, extent in windows if writes):
            memory.write(len(steps), *extent)
        steps.append(Step("kernel", plan.kernels[dispatch.kernel].name, dispatch.origins, place, sources))

    for value in method.inputs:
        memory.write(len(steps), value, *_WHOLE)
        steps.append(Step("input", method.values[value].name))
    for number, stage in enumerate(leaves(method.stages)):
        if isinstance(stage, HostCall):
            step = Step("host", stage.origin.op, (stage.origin,), sources=writers(stage.inputs))
            for value in stage.outputs:
                memory.write(len(steps), value, *_WHOLE)
            steps.append(step)
            continue
        for position, dispatch in enumerate(stage.dispatches):
            if evaluate(dispatch.guard, sizes):
                add_dispatch(dispatch, stage, (number, position))
    return steps + [Step("output", f"out{n}", sources=writers((value,))) for n, value in enumerate(method.outputs)]
