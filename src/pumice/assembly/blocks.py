"""The memory that lasts as long as a program: its weights and its state."""

import itertools
from collections.abc import Sequence

from pumice.ir.graph import Tensor
from pumice.ir.index_ranges import typical
from pumice.plan.model import PADDING, Block, Image, Placement
from pumice.plan.target import Limits
from pumice.weights.binding import State
from pumice.weights.recipes import Recipe, join

_ALIGNMENT = 256  # Whole cache lines, on any device.
_BLOCK_BYTES = 1 << 28  # Smaller blocks upload in smaller pieces, and still find room in a fragmented heap.


def recipe_of(tensor: Tensor) -> Recipe:
    """Of its bytes, whatever its shape."""
    if tensor.pieces:
        return join([recipe_of(piece) for piece in tensor.pieces])
    assert tensor.data is not None
    return tensor.data.flatten()


def add_recipe(recipes: dict[str, Recipe], recipe: Recipe) -> str:
    """Gives the name of its blob, until binding knows the bytes."""
    recipes[recipe.key] = recipe
    return recipe.key


class WeightImages:
    """Each constant is an image of its own, with the same bytes that it would have in a buffer."""

    def __init__(self, recipes: dict[str, Recipe]) -> None:
        self._recipes = recipes
        self._numbers: dict[Image, int] = {}
        self._known: dict[Tensor, int] = {}

    def place(self, tensor: Tensor) -> int:
        if tensor not in self._known:
            recipe = recipe_of(tensor)
            image = Image(recipe.nbytes, PADDING, add_recipe(self._recipes, recipe))
            self._known[tensor] = self._numbers.setdefault(image, len(self._numbers))
        return self._known[tensor]

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(self._numbers)


class Blocks:
    """Lays tensors end to end in buffers, in the order in which kernels first use them."""

    def __init__(self, limits: Limits, recipes: dict[str, Recipe], *, shared: bool) -> None:
        """With `shared`, tensors of one recipe take one place."""
        self._limits, self._recipes, self._shared = limits, recipes, shared
        self._blocks: list[Block] = []
        self._places: dict[Tensor | Recipe | str, tuple[int, int]] = {}

    def place(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor's block and offset."""
        if tensor.pieces:
            return self._place_in_a_row(tensor.pieces)
        if tensor.grows:
            return self.place_apart(tensor.name)
        if tensor not in self._places:
            key = recipe_of(tensor) if self._shared else tensor
            if key not in self._places:
                self._places[key] = self._append(recipe_of(tensor))
            self._places[tensor] = self._places[key]
        return self._places[tensor]

    def place_together(self, tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Places that one window can span. Constants that already lie too far apart are laid down again."""
        places = [self.place(tensor) for tensor in tensors]
        if len(tensors) == 1:
            return places
        sizes = [self._aligned(typical(tensor.numel) * tensor.dtype.itemsize) for tensor in tensors]
        span = max(offset + size for (_, offset), size in zip(places, sizes, strict=True)) - min(x for _, x in places)
        if len({block for block, _ in places}) > 1 or span > self._limits.buffer_range:
            self._make_room(sum(sizes))
            self._lay_down([piece for tensor in tensors for piece in tensor.pieces or (tensor,)])
        return [self.place(tensor) for tensor in tensors]

    def place_apart(self, name: str, *, scratch: bool = False) -> tuple[int, int]:
        """A block that grows."""
        if name not in self._places:
            self._places[name] = len(self._blocks), 0
            self._blocks.append(Block(0, (), grows=True, scratch=scratch))
        return self._places[name]

    def _place_in_a_row(self, pieces: Sequence[Tensor]) -> tuple[int, int]:
        """Each piece fills whole lines. Those that are new fall into a row by themselves."""
        sizes = [recipe_of(piece).nbytes for piece in pieces]
        if not any(recipe_of(piece) in self._places for piece in pieces):
            self._make_room(sum(sizes))
        places = [self.place(piece) for piece in pieces]
        block, start = places[0]
        if places != [(block, start + offset) for offset in itertools.accumulate(sizes[:-1], initial=0)]:
            self._make_room(sum(sizes))
            self._lay_down(pieces)
        return self._places[pieces[0]]

    def _lay_down(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._places[tensor] = self._append(recipe_of(tensor))

    def _aligned(self, size: int) -> int:
        alignment = max(self._limits.offset_alignment, _ALIGNMENT)
        return -(-max(size, 1) // alignment) * alignment

    def _make_room(self, size: int) -> None:
        if not self._blocks or self._blocks[-1].grows:
            self._blocks.append(Block(0, ()))
        if self._blocks[-1].size + size > min(self._limits.allocation, _BLOCK_BYTES):
            self._blocks += [] if not self._blocks[-1].size else [Block(0, ())]

    def _append(self, recipe: Recipe) -> tuple[int, int]:
        size = self._aligned(recipe.nbytes)
        self._make_room(size)
        last = self._blocks[-1]
        self._blocks[-1] = Block(
            last.size + size, (*last.contents, Placement(add_recipe(self._recipes, recipe), last.size))
        )
        return len(self._blocks) - 1, last.size

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(self._blocks)

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(State(x.name, recipe_of(x), *place) for x, place in self._places.items() if isinstance(x, Tensor))
