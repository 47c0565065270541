"""A segment at given sizes: which dispatches run, on which bytes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pumice.errors import FileFormatError, InputError
from pumice.plan.model import (
    MOST_ROUNDS,
    PADDING,
    Dispatch,
    HostValue,
    Loop,
    Method,
    Segment,
    Space,
    Window,
    loop_symbols,
)
from pumice.plan.sizes import Evaluator, Size, evaluate, symbols_in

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
    work: int | None


def steps(dispatches: Sequence[Dispatch], sizes: Mapping[str, int]) -> Iterator[Step]:
    outside, barrier = Evaluator(sizes.items()), False
    for dispatch in dispatches:
        if not outside[dispatch.guard]:
            continue
        barrier |= dispatch.barrier
        ran = False
        for value in _rounds(dispatch, sizes) if dispatch.loops else (outside,):
            groups = [value[count] for count in dispatch.groups]
            if dispatch.indirect or min(groups) > 0:
                spans = [_span(window, value) for window in dispatch.windows]
                constants = [value[constant] for constant in dispatch.constants]
                grid = _span(dispatch.indirect, value) if dispatch.indirect else groups
                work = None if dispatch.work is None else value[dispatch.work]
                yield Step(dispatch, spans, constants, grid, barrier or ran, value[dispatch.flops], work)
                barrier, ran = False, True


def _span(window: Window, value: Evaluator) -> Span:
    return Span(window.space, window.buffer, value[window.offset], value[window.size], window.writes)


def loop_starts(loops: Sequence[Loop], sizes: Mapping[str, int]) -> list[range]:
    bounds = [(evaluate(loop.end, sizes), evaluate(loop.step, sizes)) for loop in loops]
    if any(step < 1 <= end for end, step in bounds):
        raise FileFormatError("The plan is damaged: a loop never ends. Compile the model again.")
    return [range(0, end, max(step, 1)) for end, step in bounds]


def _rounds(dispatch: Dispatch, sizes: Mapping[str, int]) -> Iterator[Evaluator]:
    loops = loop_starts(dispatch.loops, sizes)
    rounds = math.prod(max(-(-loop.stop // loop.step), 0) for loop in loops)
    if rounds > MOST_ROUNDS:
        raise InputError(f"The inputs are too large: a kernel would run {rounds:,} times. Pass them in smaller parts.")
    for starts in itertools.product(*loops) if rounds else ():
        value = Evaluator(sizes.items())
        for number, (loop, start) in enumerate(zip(loops, starts, strict=True)):
            value.update(zip(loop_symbols(number), (start, min(loop.step, loop.stop - start)), strict=True))
        yield value


def shape_in_segment(value: HostValue) -> tuple[Size, ...]:
    return value.shape if value.room is None else (value.room,)


def shape_of(value: HostValue, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(extent, sizes) for extent in shape_in_segment(value))


def bytes_of(value: HostValue, sizes: Mapping[str, int]) -> int:
    return math.prod(shape_of(value, sizes)) * value.dtype.itemsize


def padded(size: int) -> int:
    return max(-(-size // PADDING), 1) * PADDING


def largest_sizes(method: Method) -> dict[str, int]:
    """Each symbol at its upper bound, or at a large number where it has none."""
    return {s.name: max(s.low, _LARGE) if s.high is None else s.high for s in method.symbols}


def symbols_used(segment: Segment, values: Sequence[HostValue]) -> frozenset[str]:
    """Those that a recording of it depends on."""
    sizes = [*segment.arenas, *(x.size for x in segment.images), *(x.bound for x in segment.checks)]
    sizes += (extent for index in segment.inputs + segment.outputs for extent in shape_in_segment(values[index]))
    for each in segment.dispatches:
        sizes += (each.guard, each.flops, each.work or 0, *each.groups, *each.constants)
        sizes += (size for x in each.loops for size in (x.end, x.step))
        sizes += (size for x in (*each.windows, each.indirect) if x for size in (x.offset, x.size))
    return frozenset().union(*map(symbols_in, sizes))


def written_state(segment: Segment) -> frozenset[int]:
    windows = (window for dispatch in segment.dispatches for window in dispatch.windows)
    return frozenset(window.buffer for window in windows if window.space is Space.STATE and window.writes)
