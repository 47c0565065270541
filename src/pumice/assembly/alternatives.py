"""The dispatches of one node, each with the sizes for which it is the one that runs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pumice.assembly.cutting import Pieces, cut
from pumice.assembly.reach import at_bounds, is_bounded
from pumice.assembly.sizes import plan_size
from pumice.assembly.windows import Windows
from pumice.ir.graph import Condition, Node, Tensor
from pumice.ir.index import INT32_MAX, Atom, Index
from pumice.ir.index_ranges import known_le, maximum, minimum, with_sizes
from pumice.kernels.launch import Launch
from pumice.plan import model
from pumice.plan.sizes import Size, SizeOp
from pumice.plan.target import Target


@dataclass(frozen=True)
class Variant:
    node: Node
    launch: Launch
    guard: Size = 1
    loops: tuple[model.Loop, ...] = ()


def variants(
    node: Node,
    generate: Callable[[Node], list[Variant]],
    windows: Windows,
    target: Target,
    images: Mapping[Tensor, int],
) -> list[Variant]:
    """The node runs whole wherever its windows fit, so a generous bound costs a small call nothing.

    If it cannot be cut either, it is the call that is refused, and not the model.
    """
    whole, limits = generate(node), target.limits
    launch = whole[0].launch
    lengths = [x for x in windows.dynamic_lengths(launch) if is_bounded(x) and at_bounds(x) > limits.buffer_range]
    if (
        not lengths
        or node.counts
        or limits.allocation <= limits.buffer_range
        or (pieces := cut(node, target, images)) is None
    ):
        return whole
    piece = generate(pieces.node)[-1].launch  # That for the largest sizes.
    if 4 * len(piece.constants) > limits.push_constant_bytes or windows.bind(piece) is None:
        return whole
    excess = functools.reduce(maximum, lengths) - limits.buffer_range
    loops = tuple(model.Loop(plan_size(loop.end), plan_size(loop.step)) for loop in pieces.loops)
    piece = replace(piece, conditions=_conditions(node, piece, pieces))
    in_pieces = _only(Variant(pieces.node, piece, loops=loops), 1 - excess)
    return [in_pieces] if known_le(1, excess) else [*(_only(x, excess) for x in whole), in_pieces]


def _conditions(node: Node, piece: Launch, pieces: Pieces) -> tuple[Condition, ...]:
    """What the largest piece needs. Offsets are still worked out from the start of a tensor."""
    largest: dict[Atom, Index] = {loop.start: 0 for loop in pieces.loops}
    largest |= {loop.count: minimum(loop.step, loop.end) for loop in pieces.loops}
    counts = (x.numel for x in node.reads + node.writes if is_bounded(x.numel) and at_bounds(x.numel) > INT32_MAX)
    return (
        *(replace(x, margin=with_sizes(x.margin, largest)) for x in piece.conditions),
        *(Condition(INT32_MAX - count, "a tensor has too many elements for 32-bit indices") for count in counts),
    )


def _only(variant: Variant, unless: Index) -> Variant:
    """Where `unless` is positive, it neither runs nor asks anything of the sizes."""
    guard = _not_positive(unless) if variant.guard == 1 else SizeOp("mul", (variant.guard, _not_positive(unless)))
    conditions = tuple(replace(x, margin=maximum(x.margin, unless - 1)) for x in variant.launch.conditions)
    return replace(variant, guard=guard, launch=replace(variant.launch, conditions=conditions))


def _not_positive(size: Index) -> Size:
    return SizeOp("le", (plan_size(size), 0))
