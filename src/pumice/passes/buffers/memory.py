"""Places a segment's temporaries in arenas. Memory is reused only across a barrier, so it never adds one."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pumice.ir.algebra import round_up
from pumice.ir.graph import Node, Role, Tensor
from pumice.ir.index import Index
from pumice.ir.index_ranges import interval, maximum, typical
from pumice.ir.rooms import room
from pumice.ir.shared_bindings import grows_large, is_small, shares_bindings
from pumice.plan.model import PADDING
from pumice.plan.target import Limits


@dataclass(frozen=True)
class Memory:
    arenas: tuple[Index, ...]  # Their sizes in bytes.
    places: dict[Tensor, tuple[int, Index]]  # Each temporary's arena and offset; or its image, and zero.
    images: tuple[tuple[Index, int], ...] = ()  # Their sizes, and those of their texels, in bytes.

    def place(self, tensor: Tensor) -> tuple[int, Index]:
        """Where its whole begins; or would, if it is a part that lies by itself."""
        if tensor.whole in self.places:
            return self.places[tensor.whole]
        arena, offset = self.places[tensor]
        return arena, offset - tensor.start * tensor.dtype.itemsize


@dataclass
class _Allocation:
    size: Index
    first: int
    last: int
    tensors: list[Tensor]

    @property
    def waves(self) -> int:
        """A bit for each wave in which it is live."""
        return (2 << self.last) - (1 << self.first)


def padded_bytes(tensor: Tensor, multiple: int = PADDING) -> Index:
    return round_up(maximum(room(tensor.numel) * tensor.dtype.itemsize, 1), multiple)


def plan_memory(waves: Sequence[Sequence[Node]], limits: Limits, texels: Mapping[Tensor, int]) -> Memory:
    """`texels` names the tensors that live in images."""
    allocations = sorted(_allocations(waves, limits), key=lambda x: -typical(x.size))
    memory = _place_in_arenas([x for x in allocations if x.tensors[0] not in texels], limits)
    images: list[tuple[Index, int]] = []
    for texel in sorted(set(texels.values())):
        for slot in _share_slots([x for x in allocations if texels.get(x.tensors[0]) == texel]):
            memory.places.update({x.tensors[0]: (len(images), 0) for x in slot})
            images.append((functools.reduce(maximum, dict.fromkeys(padded_bytes(x.tensors[0]) for x in slot)), texel))
    return dataclasses.replace(memory, images=tuple(images))


def _place_in_arenas(allocations: Sequence[_Allocation], limits: Limits) -> Memory:
    if not shares_bindings(limits):
        return _place(allocations, limits)
    # A window may have to span any of the small tensors, so they get one arena to themselves.
    small = [x for x in allocations if is_small(x.tensors[0], limits)]
    near = _place(small, dataclasses.replace(limits, allocation=sys.maxsize))
    far = _place([x for x in allocations if not is_small(x.tensors[0], limits)], limits)
    moved = {tensor: (arena + len(near.arenas), offset) for tensor, (arena, offset) in far.places.items()}
    return Memory(near.arenas + far.arenas, near.places | moved)


def _place(allocations: Sequence[_Allocation], limits: Limits) -> Memory:
    memory = _pack_static([x for x in allocations if isinstance(x.size, int)], limits)
    dynamic = [x for x in allocations if not isinstance(x.size, int)]
    # Those that can grow large go last, or they would come between tensors that one window has to span.
    for last in (False, True):
        group = [x for x in dynamic if last == (shares_bindings(limits) and grows_large(x.tensors[0], limits))]
        memory = _stack_dynamic(group, memory, limits)
    return memory


def _allocations(waves: Sequence[Sequence[Node]], limits: Limits) -> list[_Allocation]:
    alignment = max(limits.offset_alignment, PADDING)

    def unit(tensor: Tensor) -> Tensor:
        """The parts of a tensor lie end to end, unless no buffer could hold them all."""
        numel = tensor.whole.numel
        return tensor if isinstance(numel, int) and numel * tensor.dtype.itemsize > limits.allocation else tensor.whole

    found: list[_Allocation] = []
    holding: dict[Tensor, _Allocation] = {}
    for number, wave in enumerate(waves):
        for node in wave:
            for store in node.stores:
                if store.base and unit(store.base) in holding:
                    holding[unit(store.tensor)] = holding[unit(store.base)]
                    holding[unit(store.tensor)].tensors.append(unit(store.tensor))
            for tensor in map(unit, node.reads + node.writes):
                if tensor.role is Role.TEMPORARY and tensor not in holding:
                    found.append(_Allocation(padded_bytes(tensor, alignment), number, number, [tensor]))
                    holding[tensor] = found[-1]
                if tensor in holding:
                    holding[tensor].last = number
    return found


def _pack_static(allocations: Sequence[_Allocation], limits: Limits) -> Memory:
    """Largest first, each into the lowest gap among those it is live with."""
    arenas: list[list[tuple[int, int, int]]] = []
    places: dict[Tensor, tuple[int, Index]] = {}
    for allocation in allocations:
        size, live = typical(allocation.size), allocation.waves
        for number, taken in enumerate([*arenas, []]):
            offset = 0
            for start, end, _ in sorted(x for x in taken if x[2] & live):
                if start - offset >= size:
                    break
                offset = max(offset, end)
            if offset + size <= limits.allocation or not taken:
                arenas += [taken] if not taken else []
                taken.append((offset, offset + size, live))
                places.update(dict.fromkeys(allocation.tensors, (number, offset)))
                break
    return Memory(tuple(max(end for _, end, _ in taken) for taken in arenas), places)


def _share_slots(allocations: Sequence[_Allocation]) -> list[list[_Allocation]]:
    """Groups of tensors that are never live together."""
    slots: list[list[_Allocation]] = []
    occupied: list[int] = []
    for allocation in allocations:
        number = next((i for i, live in enumerate(occupied) if not live & allocation.waves), len(slots))
        if number == len(slots):
            slots.append([])
            occupied.append(0)
        slots[number].append(allocation)
        occupied[number] |= allocation.waves
    return slots


def _stack_dynamic(allocations: Sequence[_Allocation], static: Memory, limits: Limits) -> Memory:
    """Gaps cannot be compared when sizes are unknown, so each slot is as large as its largest tensor."""
    arenas, places = list(static.arenas), dict(static.places)
    for slot in _share_slots(allocations):
        size = functools.reduce(maximum, dict.fromkeys(allocation.size for allocation in slot))
        if not arenas or min(interval(arenas[-1] + size)[1], sys.maxsize) > limits.allocation:
            arenas.append(0)
        places.update({x: (len(arenas) - 1, arenas[-1]) for allocation in slot for x in allocation.tensors})
        arenas[-1] += size
    return Memory(tuple(arenas), places)
