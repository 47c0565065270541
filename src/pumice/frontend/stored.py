"""Names the tensors that a program's methods hold, so that recipes can refer to them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.frontend.assignments import ADOPTED
from pumice.frontend.capture import Captured
from pumice.weights.boxes import without_repeats
from pumice.weights.checkpoints import Checkpoint
from pumice.weights.questions import Values, identical, peek, question
from pumice.weights.recipes import Recipe, Source
from pumice.weights.references import Reference, in_memory

_WORTH_SHARING = 1 << 16  # Elements. Smaller buffers, such as a new norm's statistics, are equal only by accident.


@dataclass(frozen=True)
class _Held:
    method: Captured
    owner: Captured  # The method, or the one that it is a variant of.
    node: fx.Node
    name: str
    tensor: torch.Tensor

    @property
    def place(self) -> Hashable:
        x = self.tensor
        has_address = x.layout is torch.strided and x.numel()
        return (x.device, x.data_ptr(), x.stride()) if has_address else (self.owner.name, self.name), x.shape, x.dtype

    @property
    def is_listed(self) -> bool:
        """Whether a state dict has it. Under torch.compile, that is whatever is an input of the graph."""
        if self.method.source is None:
            return self.node.op == "placeholder"
        return self.name in self.method.source.state_dict and not self.name.endswith(ADOPTED)

    @property
    def is_buffer(self) -> bool:
        source = self.method.source
        return source is not None and not isinstance(source.state_dict.get(self.name), torch.nn.Parameter)


class StoredTensors:
    """`sources` has one source for each piece of memory, or for each name where the methods hold copies."""

    def __init__(self, methods: Sequence[Captured]) -> None:
        self._held = held = list(_all_held(methods))
        found = {place: in_memory(tensor) for place, tensor in {x.place: x.tensor for x in held}.items()}
        listed = [x for x in held if x.is_listed]
        apart = _are_different_models(listed, found)
        names: dict[str, str] = {}
        named: dict[Hashable, str] = {}
        for owner in methods:
            keys = [(f"{owner.name}.{x.name}" if apart else x.name, x.place) for x in listed if x.owner is owner]
            for key, place in sorted(keys, key=lambda pair: pair[0] not in names):
                named.setdefault(place, names.get(key, key))
                names.setdefault(key, named[place])
        self.sources: dict[fx.Node, Source] = {}
        references: dict[str, Reference] = {}
        uses: dict[str, dict[str, str]] = {each.name: {} for x in methods for each in (x, *x.variants)}
        for x in held:
            reference = found[x.place]
            name = uses[x.method.name][x.name] = named.get(x.place) or f"constant {reference.digest}"
            references.setdefault(name, reference)
            self.sources[x.node] = Source(reference.shape, reference.dtype, name, replaceable=x.place in named)
        self._mutable = frozenset(self.sources[x.node].name for x in held if x.node in x.method.mutated_buffers)
        self.checkpoint = Checkpoint({}, names, uses, self._mutable).holding(references)

    def constants(self) -> dict[fx.Node, Any]:
        """The recipe of each node. A sparse tensor, which no program can hold, is there as itself."""
        first: dict[Hashable, Source] = {}
        found: dict[fx.Node, Any] = {}
        for x in self._held:
            source = self.sources[x.node]
            if x.tensor.layout is not torch.strided:
                found[x.node] = x.tensor
                continue
            if source.numel >= _WORTH_SHARING and source.replaceable and source.name not in self._mutable:
                # Each layer may have its own copy of a mask. Equal parameters are only waiting for a checkpoint.
                earlier = first.setdefault((peek(source).name, "" if x.is_buffer else x.name), source)
                source = earlier if earlier != source and identical(earlier, source) else source
            found[x.node] = _without_repeats(source, without_repeats(x.tensor).shape)
        return found


def _all_held(methods: Sequence[Captured]) -> Iterator[_Held]:
    for owner in methods:
        for method in (owner, *owner.variants):
            yield from (_Held(method, owner, node, name, tensor) for node, (name, tensor) in method.stored.items())


def _are_different_models(listed: Sequence[_Held], references: Mapping[Hashable, Reference]) -> bool:
    """Whether two methods mean different tensors by one name. Copies, as from files, show that only by their values."""
    first: dict[str, _Held] = {}
    for x in listed:
        other = first.setdefault(x.name, x)
        if other.owner is not x.owner and other.place != x.place:
            has_address = x.tensor.layout is torch.strided and x.tensor.numel()
            are_copies = x.method.is_copy or other.method.is_copy or not has_address
            if not are_copies or references[x.place].digest != references[other.place].digest:
                return True
    return False


def _without_repeats(source: Source, shape: Sequence[int]) -> Recipe:
    """A buffer that was made by `expand` stays broadcast."""
    compact: Recipe = source
    for dim, extent in enumerate(shape):
        compact = compact.slice(dim, 0, extent)
    expanded = compact.expand(source.shape)
    return expanded if compact is not source and _are_equal(expanded, source) else source


@question(safe=(False,))
def _are_equal(a: Values, b: Values) -> bool:
    return all(torch.equal(x.flatten(), y.flatten()) for x, y in zip(a.pieces(), b.pieces(), strict=True))
