"""Checks a plan's barriers against the bytes that its dispatches touch, apart from the pass that placed them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pumice.plan.model import Dispatch, Segment, Space
from pumice.plan.steps import Span, steps


@dataclass(frozen=True)
class Hazard:
    """Two dispatches with no barrier between them that touch the same bytes, one of them writing."""

    earlier: Dispatch
    later: Dispatch
    earlier_span: Span
    later_span: Span

    def __str__(self) -> str:
        def describe(dispatch: Dispatch, span: Span) -> str:
            verb = "writes" if span.writes else "reads"
            operators = ", ".join(origin.op for origin in dispatch.origins)
            return f"kernel {dispatch.kernel} ({operators}) {verb} bytes {span.offset} to {span.offset + span.size}"

        return (
            f"in {self.later_span.space.value} {self.later_span.buffer}, {describe(self.earlier, self.earlier_span)} "
            f"and {describe(self.later, self.later_span)}, with no barrier between them"
        )


def find_hazards(segment: Segment, sizes: Mapping[str, int]) -> Iterator[Hazard]:
    since_barrier: dict[tuple[Space, int], list[tuple[Dispatch, Span]]] = {}
    for step in steps(segment.dispatches, sizes):
        if step.barrier:
            since_barrier.clear()
        spans = [*step.spans, step.groups] if isinstance(step.groups, Span) else step.spans
        for span in spans:
            for earlier, other in since_barrier.get((span.space, span.buffer), ()):
                if _conflict(other, span):
                    yield Hazard(earlier, step.dispatch, other, span)
        for span in spans:
            since_barrier.setdefault((span.space, span.buffer), []).append((step.dispatch, span))


def _conflict(a: Span, b: Span) -> bool:
    if a.space is Space.STATUS and a.writes and b.writes:
        return False  # Checks claim the error word with an atomic operation.
    return (a.writes or b.writes) and max(a.offset, b.offset) < min(a.offset + a.size, b.offset + b.size)
