"""Gives a node with dynamic sizes a few kernels, and says for which sizes each is the one that runs.

No tile suits both 16 rows and 8,000. So the generators are asked what they would choose at a spread of sizes, and
what each such choice would cost at the others. The fewest are kept that leave no size much slower than it could be,
and a small tree of comparisons tells them apart. Every choice is correct at any size, so all this is only about speed.
"""

import contextlib
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pumice.ir.forms import form_of
from pumice.ir.graph import Attention, Loops, MatMul, Node
from pumice.ir.index import Atom, Index, Symbol, counts, symbols, total
from pumice.ir.index_ranges import at_most, evaluate, hint, planned_for
from pumice.kernels.generate import candidates, generate, slowness
from pumice.kernels.launch import Launch
from pumice.kernels.loops.schedules import nest_of
from pumice.plan.target import Target

Point: TypeAlias = tuple[tuple[Symbol, int], ...]
"""Values for some dynamic sizes. The others are as in the example."""

Table: TypeAlias = NDArray[np.float64]

_MOST_KERNELS = 8  # For one node.
_SPARE_KERNELS = 84  # For the templates of a whole program, each of which takes time to compile.
_TOLERATED = 0.05  # Of a dispatch's time. The cost models are no more exact than this.
_REACH = 64  # How many times the example's a size is planned up to.
_LARGEST = 1 << 28  # Positions of a node. Its best kernel has long stopped changing.
_NEAR_OCTAVES = 5  # So far from the example, a loss counts half.
_DRAWN = 600
_POINTS_PER_KERNEL, _ASKED_PER_KERNEL = 16, 6
_DEEPEST = 5


@dataclass(frozen=True)
class Range:
    """Of a node's ranges, exactly one has `holds` one, and the others have it zero."""

    holds: Index
    choice: Hashable
    planned: Point | None  # The sizes that the choice was made for, if it was for any in particular.

    def launch(self, node: Node, target: Target) -> Launch:
        with contextlib.nullcontext() if self.planned is None else planned_for(dict(self.planned)):
            return generate(node, target, self.choice)


def at_example(target: Target) -> contextlib.AbstractContextManager[None]:
    """Where a node's first choice is made. On a software driver that is its only one, and so must suit larger sizes."""
    return contextlib.nullcontext() if target.software else planned_for({})


def kernels_for_each(nodes: Iterable[Node]) -> int:
    """A transformer has five kinds of product, and can afford more kernels for each than a UNet with fifty."""
    kinds = {form_of(node).key for node in nodes if node.operands and _measures(node)}
    return min(2 + _SPARE_KERNELS // max(len(kinds), 1) // 2, _MOST_KERNELS)


def ranges(node: Node, target: Target, first: Hashable, most: int) -> tuple[Range, ...]:
    """At most so many, those for the smallest sizes first. `first` runs at the example's sizes."""
    measures = _measures(node)
    if target.software or not measures:
        return (Range(1, first, None),)
    points = _spread(node, measures, _POINTS_PER_KERNEL * most)
    planned: dict[Hashable, Point] = {first: ()}
    for point in _some(points, _ASKED_PER_KERNEL * most):
        with planned_for(dict(point)):
            planned.setdefault(next(candidates(node, target)), point)
    choices = list(planned)
    if len(choices) == 1:
        return (Range(1, first, ()),)

    values = np.array([[evaluate(x, dict(point)) for x in measures] for point in points], np.float64)
    losses = _losses(node, target, choices, points) * _likelihood(values[:, :1], hint(measures[0]))
    kept = _fewest(losses, most, [0] if () in points else [])
    leaves = list(_leaves(losses[:, kept], values, measures, 1, _DEEPEST))
    used = [(choices[kept[number]], number) for number in dict.fromkeys(number for _, number in leaves)]
    return tuple(
        Range(total(x for x, leaf in leaves if leaf == number) if len(used) > 1 else 1, choice, planned[choice])
        for choice, number in used
    )


def _measures(node: Node) -> list[Index]:
    """The dynamic sizes that its kernel's speed depends on, of those that the host knows."""
    sizes: list[Index] = []
    if isinstance(node, MatMul | Attention):
        sizes = [node.size] if sum(bool(symbols(x.extent)) for x in node.axes) > 1 else []
        sizes += (x.extent for x in (*node.axes, node.k if isinstance(node, MatMul) else node.j))
    elif isinstance(node, Loops) and (node.has_loops or symbols(node.size)):
        nest = nest_of(node)
        sizes = [nest.row_count, nest.inner_count, *(x.var.extent for x in nest.reductions)]
    return [size for size in dict.fromkeys(sizes) if symbols(size) and not counts(size)]


def _spread(node: Node, measures: Sequence[Index], most: int) -> list[Point]:
    """Points at which the node runs, no two with nearly equal measures. The example is among them if it can be.

    Of those that are nearly equal the largest stays, since a range ends at a point.
    """
    varying = sorted(frozenset().union(*map(symbols, (*measures, node.when))), key=str)
    steps = [_steps(symbol) for symbol in varying]
    if math.prod(map(len, steps)) <= _DRAWN:
        drawn = list(itertools.product(*steps))
    else:
        choose = random.Random(0).choice
        powers = [[x for x in own if x.bit_count() == 1] or own for own in steps]
        drawn = [tuple(x[0] for x in steps), *(tuple(map(choose, x)) for x in (steps, powers) * (_DRAWN // 2))]
    fineness = 4 if isinstance(node, MatMul) else 1 if node.operands else 0.5  # Points to an octave.
    distinct: dict[tuple[int, ...], list[tuple[float, Point]]] = defaultdict(list)
    for point in ((), *(tuple(zip(varying, values, strict=True)) for values in drawn)):
        sizes: dict[Atom, int] = dict(point)
        found = [evaluate(x, sizes) for x in measures]
        if evaluate(node.when, sizes) and (not point or 0 < min(found) <= max(found) <= _LARGEST):
            near = tuple(math.ceil(fineness * math.log2(max(x, 1))) for x in found)
            distinct[near].append((math.prod(found) if point else math.inf, point))
    return _some([max(distinct[near], key=lambda x: x[0])[1] for near in sorted(distinct)], most)


def _steps(symbol: Symbol) -> list[int]:
    """1 to 8, 10, 12, 14, 16, 20 and so on, as far as the size may go."""
    low, high = max(symbol.low, 1), min(symbol.high, max(_REACH * symbol.hint, 512))
    round_numbers = (factor << shift for shift in range(high.bit_length()) for factor in (2, 3, 5, 7))
    return sorted({low, max(low, high), *(x for x in round_numbers if low <= x <= high)})


def _some(points: list[Point], most: int) -> list[Point]:
    chosen = set(np.linspace(0, len(points) - 1, most).round().astype(int).tolist())
    return [point for number, point in enumerate(points) if number in chosen or not point]


def _likelihood(sizes: Table, example: int) -> Table:
    """How much each counts. Calls are mostly near the example, and often at a power of two."""
    octaves = np.log2(np.maximum(sizes, 1))
    weights: Table = (1 + 3 * (octaves % 1 == 0)) / (1 + ((octaves - math.log2(max(example, 1))) / _NEAR_OCTAVES) ** 2)
    return weights


def _losses(node: Node, target: Target, choices: Sequence[Hashable], points: Sequence[Point]) -> Table:
    """For each point and choice, the square of the share of time that is lost to the best choice."""
    rows = []
    for point in points:
        with planned_for(dict(point)):
            times = np.minimum(slowness(node, target, choices), 1e30)
        lost = np.minimum(times / times.min() - 1, 3) ** 2
        rows.append(lost if point else np.array([0, *[1e6] * (len(choices) - 1)]))
    return np.array(rows)


def _fewest(losses: Table, most: int, kept: list[int]) -> list[int]:
    """Adds the choice that helps most, until no point needs one."""
    kept = kept or [int(losses.sum(0).argmin())]
    while len(kept) < most and (least := losses[:, kept].min(1)).max() > _TOLERATED**2:
        kept.append(int(np.minimum(losses, least[:, None]).sum(0).argmin()))
    return kept


def _leaves(
    losses: Table, values: Table, measures: Sequence[Index], holds: Index, depth: int
) -> Iterator[tuple[Index, int]]:
    """Cuts the points at one value of one measure, again and again. Gives each part's condition and choice."""
    best, cut = losses.sum(0).min() - _TOLERATED**2 / 4, None
    for number, column in enumerate(values.T if depth else ()):
        for bound in np.unique(column)[:-1]:
            below = column <= bound
            if (loss := losses[below].sum(0).min() + losses[~below].sum(0).min()) < best:
                best, cut = loss, (measures[number], int(bound), below)
    if cut is None:
        yield holds, int(losses.sum(0).argmin())
        return
    measure, last, below = cut
    for side, test in ((below, at_most(measure, last)), (~below, at_most(last + 1, measure))):
        yield from _leaves(losses[side], values[side], measures, holds * test, depth - 1)
