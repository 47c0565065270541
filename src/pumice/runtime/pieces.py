"""Cutting work into submissions that end long before a driver's watchdog would end them.

No cut changes what a thread computes, so the results are the same bits however the work is cut.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pumice.errors import DeviceError
from pumice.vulkan.commands import Launch
from pumice.vulkan.device import Device
from pumice.vulkan.memory import Range

_MOST_DISPATCHES = 2048  # In a piece. Each takes some microseconds, however little it does.


class Part(NamedTuple):
    number: int  # Of the launch that it is, or is a part of.
    launch: Launch


def piece_flops(device: Device) -> int:
    """What the slowest devices of its kind do in a few tenths of a second. Watchdogs allow two seconds or more."""
    setting = os.environ.get("PUMICE_SPLIT") or "1"
    if not setting.isdecimal() or not int(setting):
        raise DeviceError(f"PUMICE_SPLIT is {setting!r}. Set it to a positive whole number, such as 8, or unset it.")
    target = device.target
    strong = not device.unified or target.family == "apple"
    for_each_core = 25 * 10**7 if target.software else 10**10 if strong else 25 * 10**8
    return max(target.cores * for_each_core // int(setting), 1)


def cut(launches: Sequence[Launch], budget: int, cores: int) -> list[list[Part]]:
    """The work of each submission, at most `budget` flops' worth where it can be. There is at least one."""
    found: list[list[Part]] = [[]]
    spent = 0.0
    for number, launch in enumerate(launches):
        for part, cost in _parts(launch, budget, cores):
            if found[-1] and (spent + cost > budget or len(found[-1]) >= _MOST_DISPATCHES):
                found.append([])
                spent = 0.0
            found[-1].append(Part(number, part))
            spent += cost
    return found


def _parts(launch: Launch, budget: int, cores: int) -> Iterator[tuple[Launch, float]]:
    """Each with its cost, in which a core that it leaves idle counts as a busy one."""
    if isinstance(grid := launch.groups, Range):  # Only the device knows its size.
        yield launch, launch.work
        return
    count = math.prod(grid)
    each = launch.work / count
    most = max(budget * count // max(launch.work, 1), cores)  # With fewer, a part would take no less time.
    if count <= most:
        yield launch, each * max(count, cores)
        return
    for base, box in _boxes(grid, most):
        # The parts touch different bytes, but the validation layer cannot tell.
        part = launch._replace(groups=box, base=base, barrier=launch.barrier or any(base))
        yield part, each * max(math.prod(box), cores)


def _boxes(grid: Sequence[int], most: int) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """The corner and size of boxes of at most so many workgroups, which fill the grid and are about equal."""
    spans = []
    for extent in grid:
        side = math.ceil(extent / math.ceil(extent / max(most, 1)))
        spans.append([(start, min(side, extent - start)) for start in range(0, extent, side)])
        most //= extent
    for box in itertools.product(*spans):
        yield [start for start, _ in box], [size for _, size in box]
