"""Places what a method holds on the device between stages. Tensors that never live together share a block."""

import itertools
from collections.abc import Iterator

from pumice.ir.control import Nest, Repeat, Stages
from pumice.ir.graph import Graph, Held
from pumice.ir.index_ranges import typical


def share_blocks(stages: Stages) -> dict[Held, int]:
    """Each takes the free block that is nearest its size, since a block grows to the largest that it is given."""
    lives: dict[Held, range] = {}
    sizes: dict[Held, int] = {}
    _follow(stages, itertools.count(), lives, sizes)
    blocks: list[tuple[int, int]] = []  # When each is free again, and its size.
    numbers = {}
    for held in sorted(lives, key=lambda held: (lives[held].start, -sizes[held])):
        free = (number for number, (end, _) in enumerate(blocks) if end <= lives[held].start)
        number = numbers[held] = min(free, key=lambda n: abs(blocks[n][1] - sizes[held]), default=len(blocks))
        blocks += [(0, 0)] * (number == len(blocks))
        blocks[number] = lives[held].stop, max(blocks[number][1], sizes[held])
    return numbers


def _follow(stages: Stages, clock: Iterator[int], lives: dict[Held, range], sizes: dict[Held, int]) -> None:
    def live(held: Held, start: int, stop: int) -> None:
        known = lives.get(held, range(start, stop))
        lives[held] = range(min(start, known.start), max(stop, known.stop))

    for stage in stages:
        start = next(clock)
        if isinstance(stage, Graph):
            for tensor in (x.whole for node in stage.nodes for x in node.reads + node.writes):
                if held := tensor.held:
                    live(held, start, start + 1)
                    sizes[held] = max(sizes.get(held, 0), typical(tensor.numel) * tensor.dtype.itemsize)
        elif isinstance(stage, Nest):
            for body in stage.bodies:
                _follow(body, clock, lives, sizes)
            stop = next(clock)
            for tensor in stage.inputs + stage.outputs if isinstance(stage, Repeat) else ():
                if tensor.held in lives:  # The next turn needs it too.
                    live(tensor.held, start, stop)
