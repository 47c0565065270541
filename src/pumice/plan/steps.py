"""A segment at given sizes: which dispatches run, on which bytes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pumice.plan.model import PADDING, Dispatch, HostValue, Method, Segment, Space, Window
from pumice.plan.sizes import Evaluator, evaluate

_LARGE = 1 << 20


class Span(NamedTuple):
    """A window, in numbers."""

    space: Space
    buffer: int
    offset: int
    size: int
    writes: bool


class Step(NamedTuple):
    """A dispatch that runs, in numbers."""

    dispatch: Dispatch
    spans: Sequence[Span]
    constants: Sequence[int]
    groups: Sequence[int] | Span
    barrier: bool  # Its own, or that of a dispatch just before it that had no groups.
    flops: int


def steps(dispatches: Sequence[Dispatch], sizes: Mapping[str, int]) -> Iterator[Step]:
    value = Evaluator(sizes.items())

    def span(window: Window) -> Span:
        return Span(window.space, window.buffer, value[window.offset], value[window.size], window.writes)

    barrier = False
    for dispatch in dispatches:
        if not value[dispatch.guard]:
            continue
        barrier |= dispatch.barrier
        groups = [value[count] for count in dispatch.groups]
        if dispatch.indirect or min(groups) > 0:
            spans = [span(window) for window in dispatch.windows]
            constants = [value[constant] for constant in dispatch.constants]
            grid = span(dispatch.indirect) if dispatch.indirect else groups
            yield Step(dispatch, spans, constants, grid, barrier, value[dispatch.flops])
            barrier = False


def shape_of(value: HostValue, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(extent, sizes) for extent in value.shape)


def bytes_of(value: HostValue, sizes: Mapping[str, int]) -> int:
    return math.prod(shape_of(value, sizes)) * value.dtype.itemsize


def padded(size: int) -> int:
    return max(-(-size // PADDING), 1) * PADDING


def largest_sizes(method: Method) -> dict[str, int]:
    """Each symbol at its upper bound, or at a large number where it has none."""
    return {s.name: max(s.low, _LARGE) if s.high is None else s.high for s in method.symbols}


def written_state(segment: Segment) -> frozenset[int]:
    windows = (window for dispatch in segment.dispatches for window in dispatch.windows)
    return frozenset(window.buffer for window in windows if window.space is Space.STATE and window.writes)
