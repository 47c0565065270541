"""Finds sizes near a trace's example that it does not take, though the model may.

A trace follows one path through the model's Python. A UNet asks whether its input is a multiple of 8, and a ViT whether
it is square. Either answer is common, so `dynamic_shapes=True` traces the other one too.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from pumice.frontend import private
from pumice.frontend.aten.shapes import contains, evaluate, expression, extents
from pumice.frontend.tracing.decisions import Decision
from pumice.frontend.tracing.examples import axes_of
from pumice.frontend.tracing.small_sizes import SmallSizes

_NEAR = 32  # Sizes count as near from half the example's, up to twice it or this.
_FARTHEST = 512  # Steps from the example.


def other_paths(sizes: SmallSizes, decisions: Sequence[Decision], given: Sequence[Any]) -> Iterator[list[int]]:
    """Each is a value for every extent of the arguments. `given` are the user's own."""
    inputs = sizes.shapes.inputs
    traced = [x.node.hint if isinstance(x, torch.SymInt) else x for x in extents(inputs)]
    yield list(extents(given))
    for changes in (*_coincidences(inputs, decisions), *_broadcasts(inputs, given)):
        yield [changes.get(number, size) for number, size in enumerate(traced)]
    for point in _beyond_guards(sizes):
        yield [evaluate(expression(size), point) for size in extents(inputs)]


def moving_with(symbol: Any, inputs: Sequence[Any], apart: Collection[Any] = ()) -> list[int]:
    """The extent for which a symbol was made, and those that the trace ties to it, by their numbers.

    A size that has become a constant no longer says what it is tied to, and the ties to the symbols `apart` are to be
    broken. Then only the same axis of other tensors goes along.
    """
    sizes, axes = list(extents(inputs)), axes_of(inputs)
    made = {i: private.first_expression(size) for i, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    own = next((i for i, first in made.items() if first == symbol), None)
    if own is None:
        return []
    tied = [i for i, first in made.items() if expression(sizes[i]) == expression(sizes[own]) and first not in apart]
    if expression(sizes[own]).free_symbols and not apart:
        return tied
    return [i for i in tied if set(axes[i] or ()) & set(axes[own] or ())]


def _coincidences(inputs: Sequence[Any], decisions: Sequence[Decision]) -> Iterator[dict[int, int]]:
    """Where the model found two sizes equal, or one equal to a constant, the trace has one symbol fewer."""
    sizes = list(extents(inputs))
    for decision in decisions:
        a, b = map(expression, decision.operands)
        if decision.question in (operator.eq, operator.ne) and decision.asked and a == b:
            *others, symbol = sorted(decision.asked, key=str)
            if moved := moving_with(symbol, inputs, others):
                yield {i: 2 * sizes[i].node.hint for i in moved}  # Which keeps it a multiple of whatever it was.


def _broadcasts(inputs: Sequence[Any], given: Sequence[Any]) -> Iterator[dict[int, int]]:
    """A tensor of one element that was traced with one for each sample may as well be meant for them all."""
    sizes, start = list(map(expression, extents(inputs))), 0
    for leaf in given:
        own = range(start, start := start + len(list(extents([leaf]))))
        others = {size for i, size in enumerate(sizes) if i not in own and size.free_symbols}
        if isinstance(leaf, torch.Tensor) and leaf.numel() == 1 and any(sizes[i] in others for i in own):
            yield dict.fromkeys(own, 1)


def _beyond_guards(sizes: SmallSizes) -> Iterator[dict[Any, int]]:
    """For each guard, the nearest point along one symbol at which it is the first that fails."""
    example, broken = sizes.shapes.example, set()
    for symbol, value in example.items():
        guards = [x for x in sizes.guards if symbol in x.relation.free_symbols]
        near = (
            range(max(value - _FARTHEST, value // 2, 2), min(max(2 * value, _NEAR), value + _FARTHEST) + 1)
            if guards
            else ()
        )
        for other in sorted(near, key=lambda x: (x < value, abs(x - value))):
            point = {**example, symbol: other}
            checked = (x for x in guards if contains(x.within or {}, point) or not sizes.shapes.in_range(point))
            failing = (x for x in checked if evaluate(x.relation, point) is not True)
            if (guard := next(failing, None)) and guard.relation not in broken:
                broken.add(guard.relation)
                yield point
