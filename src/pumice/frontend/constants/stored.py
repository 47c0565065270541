"""Names the tensors that a program's methods hold, so that recipes can refer to them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.errors import LoweringError
from pumice.frontend.capture import Captured
from pumice.frontend.constants.deferred import Deferred
from pumice.frontend.tracing.assignments import ADOPTED
from pumice.weights.boxes import without_repeats
from pumice.weights.checkpoints import Checkpoint
from pumice.weights.questions import Values, identical, peek, question
from pumice.weights.recipes import Reads, Recipe, Source, ancestry
from pumice.weights.references import Reference, in_memory
from pumice.weights.steps import step
from pumice.weights.subclasses import is_wrapper, scheme_of, unwrapped

_WORTH_SHARING = 1 << 16  # Elements. Smaller buffers, such as a new norm's statistics, are equal only by accident.


@dataclass(frozen=True)
class _Held:
    method: Captured
    owner: Captured  # The method, or the one that it is a variant of.
    node: fx.Node
    name: str
    tensor: torch.Tensor
    key: str | None  # Its name in a state dict, if it is in one.

    @property
    def place(self) -> Hashable:
        return _address(self.tensor) or (self.owner.name, self.name, self.tensor.shape, self.tensor.dtype)

    @property
    def is_buffer(self) -> bool:
        source = self.method.source
        return source is not None and self.name in source.graph_signature.buffers


class StoredTensors:
    """`sources` has one source for each piece of memory, or for each name where the methods hold copies.

    A deferred tensor has its recipe there, whose sources keep the names that they have in their checkpoint.
    """

    def __init__(self, methods: Sequence[Captured]) -> None:
        every = list(_all_held(methods))
        self._held = held = [x for x in every if not isinstance(x.tensor, Deferred)]
        deferred = {x.node: x.tensor for x in every if isinstance(x.tensor, Deferred)}
        self._deferred = {node: x.recipe for node, x in deferred.items()}
        found = {place: in_memory(tensor) for place, tensor in {x.place: x.tensor for x in held}.items()}
        listed = [x for x in held if x.key]
        apart = _are_different_models(listed, found)
        names: dict[str, str] = {}
        schemes: dict[str, object] = {}
        named: dict[Hashable, str] = {}
        for owner in methods:
            prefix, state = f"{owner.name}." if apart else "", owner.source.state_dict if owner.source else {}
            schemes |= {prefix + key: scheme_of(x) for key, x in state.items() if is_wrapper(x)}
            keys = [(f"{prefix}{x.key}", x.place) for x in listed if x.owner is owner]
            for key, place in sorted(keys, key=lambda pair: pair[0] not in names):
                named.setdefault(place, names.get(key, key))
                names.setdefault(key, named[place])
        self._sources: dict[fx.Node, Source] = {}
        references: dict[str, Reference] = {}
        uses: dict[str, dict[str, str]] = {each.name: {} for x in methods for each in (x, *x.variants)}
        for x in held:
            reference = found[x.place]
            name = uses[x.method.name][x.name] = named.get(x.place) or f"constant {reference.digest}"
            references.setdefault(name, reference)
            self._sources[x.node] = Source(reference.shape, reference.dtype, name, replaceable=x.place in named)
        self._mutable = frozenset(self._sources[x.node].name for x in held if x.node in x.method.mutated_buffers)
        for name, reference in _references(deferred.values()):
            if references.setdefault(name, reference) is not reference:
                raise LoweringError(f"The model reads {name} from two checkpoints. Compile each one's part alone.")
            names[name] = name
        self.sources: dict[fx.Node, Recipe] = {**self._sources, **self._deferred}
        self.checkpoint = Checkpoint({}, names, uses, self._mutable, schemes).holding(references)

    def constants(self) -> dict[fx.Node, Any]:
        """The recipe of each node. A sparse tensor, which no program can hold, is there as itself."""
        first: dict[Hashable, Source] = {}
        found: dict[fx.Node, Any] = dict(self._deferred)
        listed: dict[int, list[_Held]] = {}
        for x in self._held:
            if x.key and _address(x.tensor) and self._sources[x.node].name not in self._mutable:
                listed.setdefault(x.tensor.untyped_storage().data_ptr(), []).append(x)
        for x in self._held:
            source = self._sources[x.node]
            if x.tensor.layout is not torch.strided:
                found[x.node] = x.tensor
                continue
            bases = () if source.replaceable else listed.get(x.tensor.untyped_storage().data_ptr(), ())
            if view := next(filter(None, (_view(x.tensor, y.tensor, self._sources[y.node]) for y in bases)), None):
                found[x.node] = view
                continue
            if source.numel >= _WORTH_SHARING and source.replaceable and source.name not in self._mutable:
                # Each layer may have its own copy of a mask. Equal parameters are only waiting for a checkpoint.
                earlier = first.setdefault((peek(source).name, "" if x.is_buffer else x.key), source)
                source = earlier if earlier != source and identical(earlier, source) else source
            found[x.node] = _without_repeats(source, without_repeats(x.tensor).shape)
        return found


def _all_held(methods: Sequence[Captured]) -> Iterator[_Held]:
    for owner in methods:
        for method in (owner, *owner.variants):
            state = method.source.state_dict if method.source else {}
            wrapped = (part for name, x in state.items() if is_wrapper(x) for part in unwrapped(name, x))
            parts = {address: key for key, x in wrapped if isinstance(x, torch.Tensor) and (address := _address(x))}
            for node, (name, tensor) in method.stored.items():
                # Under torch.compile, whatever is an input of the graph may be replaced.
                is_listed = name in state and not name.endswith(ADOPTED) if method.source else node.op == "placeholder"
                yield _Held(method, owner, node, name, tensor, name if is_listed else parts.get(_address(tensor)))


def _references(tensors: Iterable[Deferred]) -> Iterator[tuple[str, Reference]]:
    for tensor in tensors:
        yield from ((x.name, tensor.references[x.name]) for x in ancestry([tensor.recipe]) if isinstance(x, Source))


def _address(x: torch.Tensor) -> Hashable | None:
    has_memory = x.layout is torch.strided and x.numel() and not isinstance(x, Deferred)
    return (x.device, x.data_ptr(), x.stride(), x.shape, x.dtype) if has_memory else None


def _are_different_models(listed: Sequence[_Held], references: Mapping[Hashable, Reference]) -> bool:
    """Whether two methods mean different tensors by one name. Copies, as from files, show that only by their values."""
    first: dict[str | None, _Held] = {}
    for x in listed:
        other = first.setdefault(x.key, x)
        if other.owner is not x.owner and other.place != x.place:
            are_copies = x.method.is_copy or other.method.is_copy or not _address(x.tensor)
            if not are_copies or references[x.place].digest != references[other.place].digest:
                return True
    return False


def _view(view: torch.Tensor, base: torch.Tensor, source: Source) -> Recipe | None:
    """An attribute such as `weight.T` is in no state dict, but changes when one is loaded."""
    start = int(view.storage_offset() - base.storage_offset())
    stop = start + 1 + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True))
    if view.dtype is not base.dtype or not view.numel() or start < 0 or stop > base.numel() or not _is_dense(base):
        return None
    memory, order = source.permute(_memory_order(base)).flatten().slice(0, start, stop), _memory_order(view)
    if not _is_dense(view):
        return _strided(memory, view.shape, view.stride())
    return memory.reshape([view.shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


def _memory_order(x: torch.Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])


def _is_dense(x: torch.Tensor) -> bool:
    return x.permute(_memory_order(x)).is_contiguous()


@step(Reads.WHOLE)
def _strided(memory: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return memory.contiguous().as_strided(shape, strides)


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
