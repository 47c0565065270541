"""Which tensors of a kernel share a storage binding.

Each tensor has a binding of its own where there are enough. Phones promise only four, so there one window spans
several neighbours, and the kernel is told their offsets. A tensor larger than a binding takes one for each part.
"""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, fields, replace
from typing import Self

from pumice.ir.graph import STATUS, Check, Node, Role, Tensor
from pumice.ir.index import Index, product
from pumice.ir.index_ranges import ample, interval
from pumice.ir.scalar import Apply
from pumice.plan.dtypes import DType
from pumice.plan.target import Limits, Target

_PLENTY = 16  # With this many bindings, fusion simply stops when they run out.
_SIZES = 8  # Push constants that are kept for dynamic sizes.


@dataclass(frozen=True, eq=False, repr=False)
class Apart(Tensor):
    """A run of a tensor that has a binding to itself, however small the tensor usually is."""

    @classmethod
    def of(cls, tensor: Tensor, start: Index, length: Index) -> Self:
        same = {field.name: getattr(tensor, field.name) for field in fields(tensor)}
        return replace(cls(**same), shape=(length,), part_of=tensor.whole, start=tensor.start + start)


def shares_bindings(limits: Limits) -> bool:
    return limits.bindings < _PLENTY


def is_small(tensor: Tensor, limits: Limits) -> bool:
    """Small tensors of one kind are kept close together, so that a window can span any of them."""
    small = ample(tensor.whole.numel) * tensor.dtype.itemsize <= _small(limits)
    return small and not isinstance(tensor, Apart) and not tensor.whole.grows


def grows_large(tensor: Tensor, limits: Limits) -> bool:
    """Whether it is dynamic, and not small for every size."""
    return not isinstance(tensor.numel, int) and interval(tensor.numel)[1] * tensor.dtype.itemsize > _small(limits)


def _small(limits: Limits) -> int:
    return limits.buffer_range // 8


def part_length(tensor: Tensor, limits: Limits) -> int | None:
    """The elements in each part of a static tensor that is too large for one binding."""
    too_large = isinstance(tensor.numel, int) and tensor.numel * tensor.dtype.itemsize > limits.buffer_range
    return longest_part(tensor, limits) if too_large else None


def longest_part(tensor: Tensor, limits: Limits) -> int:
    """Of whole rows if that can be, and of whole tiles of rows if little is lost by it."""
    most, row = limits.buffer_range // tensor.dtype.itemsize, row_length(tensor, limits)
    # Any multiple of 256 elements starts at an offset that every device can bind.
    units = [unit for rows in (256, 16, 1) if (unit := math.lcm(rows * row, 256)) <= most] or [256]
    unit = next((unit for unit in units if most % unit <= most // 8), units[-1])
    return most // unit * unit


def row_length(tensor: Tensor, limits: Limits) -> int:
    """The elements along as many of its last axes as fit a binding, but not all of them."""
    extents = [extent for extent in tensor.whole.shape if extent != 1]
    rows = (ample(product(extents[first:])) for first in range(1, len(extents)))
    return next((row for row in rows if 0 < row * tensor.dtype.itemsize <= limits.buffer_range), 1)


def group_tensors(node: Node, tensors: Collection[Tensor], limits: Limits) -> list[list[Tensor]]:
    """The tensors of each binding, sharing no more than the limit makes necessary."""
    replaced = {store.tensor for store in node.stores if store.base}
    own = [x for x in tensors if x not in replaced and x is not STATUS]
    written = {store.base or store.tensor for store in node.stores}
    status = [[STATUS]] if _uses_status(node) else []

    def small(tensor: Tensor, *roles: Role) -> bool:
        return tensor.role in roles and is_small(tensor, limits)

    rules: list[Callable[[Tensor], Hashable]] = [
        lambda x: x.role if small(x, Role.CONSTANT) else x,
        lambda x: x.role if small(x, Role.CONSTANT, Role.TEMPORARY) and x not in written else x,
        lambda x: x.role if small(x, Role.CONSTANT, Role.TEMPORARY, Role.STATE) else x,
    ]
    groups = [[x] for x in own]
    for rule in rules if shares_bindings(limits) and len(own) <= limits.push_constant_bytes // 4 - _SIZES else ():
        if _count(groups + status, limits) > limits.bindings:
            by_key: dict[Hashable, list[Tensor]] = {}
            for tensor in own:
                by_key.setdefault(rule(tensor), []).append(tensor)
            groups = list(by_key.values())
    return groups + status


def _uses_status(node: Node) -> bool:
    """Checks and halves that overflow report there, and writes to state test it if the method has checks."""
    narrows = any(isinstance(x.value, Apply) and x.value.op == "narrow" for x in node.stores)
    halves = narrows or getattr(node, "precision", None) is DType.F16
    return halves or isinstance(node, Check) or any(x.role is Role.STATE for x in node.writes)


def bindings_needed(node: Node, tensors: Collection[Tensor], target: Target) -> int:
    """For a node that reads and writes these tensors."""
    return _count(group_tensors(node, tensors, target.limits), target.limits)


def fits_bindings(node: Node, target: Target) -> bool:
    return bindings_needed(node, dict.fromkeys(node.reads + node.writes), target) <= target.limits.bindings


def spare_bindings(node: Node, limits: Limits) -> int:
    """How many are left once all the tensors that can share one do."""
    fewest = replace(limits, bindings=1) if shares_bindings(limits) else limits
    return limits.bindings - _count(group_tensors(node, dict.fromkeys(node.reads + node.writes), fewest), limits)


def _count(groups: list[list[Tensor]], limits: Limits) -> int:
    lengths = ((ample(group[0].numel), part_length(group[0], limits)) for group in groups)
    return sum(-(-numel // length) if length else 1 for numel, length in lengths)
