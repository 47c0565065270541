"""The parts of a plan's weights that can lie anywhere on a device, apart from one another."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from pumice.plan.model import Plan, Space
from pumice.plan.steps import padded

ALIGNMENT = 256
"""Of a run's start. No device asks more of a binding."""


class Item(NamedTuple):
    offset: int
    size: int
    blob: str


class Run(NamedTuple):
    """One blob, or neighbours that some window spans. Equal runs hold equal bytes, in whatever plan."""

    size: int
    items: tuple[Item, ...]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def runs_of(plan: Plan, sizes: Mapping[str, int]) -> list[dict[int, Run]]:
    """For each block of weights, its runs by their offsets, in order. `sizes` are those of the blobs."""
    spans = [
        {(x.offset, x.offset + sizes[x.blob]) for x in block.contents} or {(0, block.size)} for block in plan.weights
    ]
    dispatches = (dispatch for segment in plan.segments for dispatch in segment.dispatches)
    for window in (x for dispatch in dispatches for x in (*dispatch.windows, dispatch.indirect)):
        if window and window.space is Space.WEIGHTS:
            start, size = window.offset, window.size
            if not isinstance(start, int) or not isinstance(size, int):  # It may then be anywhere in its block.
                start, size = 0, plan.weights[window.buffer].size
            spans[window.buffer].add((start, start + size))
    found = []
    for block, wanted in zip(plan.weights, spans, strict=True):
        ends = _merged(wanted | {(0, 0)})
        starts = list(ends)
        items: dict[int, list[Item]] = {start: [] for start in starts}
        for each in block.contents:
            start = starts[bisect.bisect_right(starts, each.offset) - 1]
            items[start].append(Item(each.offset - start, sizes[each.blob], each.blob))
        found.append({x: Run(min(ends[x], padded(block.size)) - x, tuple(sorted(items[x]))) for x in starts})
    return found


def _merged(spans: set[tuple[int, int]]) -> dict[int, int]:
    """The end for each start, of aligned spans that cover these and do not overlap."""
    ends: dict[int, int] = {}
    last = 0
    for start, end in sorted(spans):
        if start >= ends.get(last, 0):
            last = start // ALIGNMENT * ALIGNMENT
        ends[last] = max(ends.get(last, 0), aligned(max(end, start + 1)))
    return ends
