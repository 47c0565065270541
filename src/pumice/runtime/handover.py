"""What a program needs of the compiler to take other weights, and how its running state outlives the change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pumice.plan.model import Blob, Bundle, Space
from pumice.plan.steps import padded
from pumice.runtime.courier import courier_of
from pumice.runtime.engine import Engine
from pumice.vulkan.memory import Range


class Keys(NamedTuple):
    """What `load_state_dict` returns, as in PyTorch."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(frozen=True)
class Place:
    """Bytes of a plan's state."""

    block: int
    offset: int
    size: int


@dataclass(frozen=True)
class Move:
    old: Place
    new: Place
    convert: Callable[[Blob], Blob] | None = None  # If the new plan keeps it in another dtype.


@dataclass(frozen=True)
class Binding:
    """A bundle whose weights are still to be made, from tensors that the user may soon change."""

    source: "Source"
    bundle: Bundle
    # The state that carries on, given the number of a plan in the binding before, and of one in this.
    moves: Callable[[int, int], Sequence[Move]] = lambda old, new: ()


class Source(Protocol):
    """The model that a program was compiled from."""

    def bundle(self) -> Bundle:
        """Reading a weight raises if its tensors have changed."""

    def updated(self, state: Any, *, strict: bool) -> tuple[Binding, Keys]: ...

    def tensors(self, method: str) -> Mapping[str, Any]:
        """Those that the program has in place of a method's own, by the method's names."""


def carry_over(old: Engine, new: Engine, moves: Sequence[Move]) -> None:
    def part(engine: Engine, place: Place) -> Range:
        return engine.lasting[Space.STATE][place.block].part(place.offset, padded(place.size))

    if copies := [(part(old, x.old), part(new, x.new)) for x in moves if not x.convert]:
        new.stream.copy(*copies)
    courier = courier_of(new.device)
    for move in moves:
        if move.convert:
            courier.write(part(new, move.new), [(0, move.convert(courier.read(part(old, move.old))[: move.old.size]))])
