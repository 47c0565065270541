"""Where a segment's tensors lie, as the windows that its kernels bind."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pumice.assembly.blocks import Blocks, WeightImages
from pumice.assembly.sizes import plan_size
from pumice.assembly.values import HostValues
from pumice.ir.graph import Held, Role, Tensor
from pumice.ir.index import Index
from pumice.ir.index_ranges import maximum, minimum
from pumice.kernels.launch import Binding, Launch
from pumice.passes.buffers.memory import Memory, padded_bytes
from pumice.plan.model import PADDING, Space, Window
from pumice.plan.sizes import Size


@dataclass(frozen=True)
class Windows:
    weights: Blocks
    state: Blocks
    memory: Memory
    values: HostValues
    edges: dict[Role, list[int]]  # The values that the segment takes and gives, added to as they are met.
    weight_images: WeightImages
    first_image: int  # The number in the segment of the first of the memory's images.
    held: Mapping[Held, int]

    def bind(self, launch: Launch) -> tuple[tuple[Window, ...], tuple[Size, ...]] | None:
        """A launch's windows and push constants, or None if tensors that must share a window lie too far apart."""
        windows, offsets = [], {}
        for binding in launch.bindings:
            tensors = (binding.tensor, *binding.neighbours)
            space, places = self._places(binding)
            if len({buffer for buffer, _ in places}) > 1:
                return None
            start, end = _span(tensors, places)
            offsets.update({x: (at - start) // PADDING for x, (_, at) in zip(tensors, places, strict=True)})
            windows.append(Window(space, places[0][0], plan_size(start), plan_size(end - start), binding.writes))
        return tuple(windows), tuple(plan_size(offsets[x] if isinstance(x, Tensor) else x) for x in launch.constants)

    def dynamic_lengths(self, launch: Launch) -> Iterator[Index]:
        """The bytes of each of its windows into a buffer that depends on the sizes."""
        for binding in launch.bindings:
            tensors = (binding.tensor, *binding.neighbours)
            if not binding.image and not all(isinstance(x.numel, int) for x in tensors):
                start, end = _span(tensors, self._places(binding)[1])
                yield end - start

    def _places(self, binding: Binding) -> tuple[Space, list[tuple[int, Index]]]:
        tensors, role = (binding.tensor, *binding.neighbours), binding.tensor.role
        wholes = [tensor.whole for tensor in tensors]
        found: list[tuple[int, Index]]
        if binding.image and role is Role.CONSTANT:
            space, found = Space.WEIGHT_IMAGE, [(self.weight_images.place(wholes[0]), 0)]
        elif binding.image:
            space, found = Space.IMAGE, [(self.first_image + self.memory.places[wholes[0]][0], 0)]
        elif held := binding.tensor.held:
            space, found = Space.STATE, [self.state.place_apart(f"held {self.held[held]}", scratch=True)]
        elif role is Role.TEMPORARY:
            space, found = Space.ARENA, [*map(self.memory.place, tensors)]
        elif role is Role.CONSTANT:
            space, found = Space.WEIGHTS, [*self.weights.place_together(wholes)]
        elif role is Role.STATE:
            space, found = Space.STATE, [self.state.place(x) for x in wholes]
        elif role is Role.STATUS:
            space, found = Space.STATUS, [(0, 0)]
        else:
            numbers, number = self.edges[role], self.values.number(binding.tensor)
            numbers += [] if number in numbers else [number]
            space, found = Space(role.value), [(numbers.index(number), 0)]
        return space, [
            (buffer, at + x.start * x.dtype.itemsize) for x, (buffer, at) in zip(tensors, found, strict=True)
        ]


def _span(tensors: Sequence[Tensor], places: Sequence[tuple[int, Index]]) -> tuple[Index, Index]:
    ends = (at + padded_bytes(x) for x, (_, at) in zip(tensors, places, strict=True))
    return functools.reduce(minimum, (at for _, at in places)), functools.reduce(maximum, ends)
