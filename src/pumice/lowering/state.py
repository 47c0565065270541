"""Which of a program's buffers are state, and which of those are one and the same."""

import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend.capture import Captured
from pumice.frontend.constants.deferred import Deferred
from pumice.ir.graph import Role, Tensor
from pumice.lowering.core.value import as_pairs, dtype_of
from pumice.weights.recipes import Recipe
from pumice.weights.references import in_memory


def find_states(methods: Sequence[Captured], sources: Mapping[fx.Node, Recipe]) -> dict[fx.Node, Tensor]:
    """The tensor on the device for each buffer that any method, or variant of one, changes."""
    traced = [each for method in methods for each in (method, *method.variants)]
    same = _Sameness(traced)
    shared: dict[Hashable, Tensor] = {}
    memory: dict[Tensor, torch.Tensor] = {}
    for method in traced:
        for node in method.mutated_buffers:
            name, data = method.stored[node]
            if (key := same.key(name, data)) not in shared:
                first = as_pairs(sources[node])
                # A name says which state is which when the program is compiled again for other weights.
                name = f"{method.name}.{name}" if any(x.name == name for x in shared.values()) else name
                shared[key] = state = Tensor(name, first.shape, dtype_of(first.dtype), Role.STATE, first)
                memory[state] = data
    if not shared:
        return {}
    keys = {node: same.key(*held) for method in traced for node, held in method.stored.items()}
    states = {node: shared[key] for node, key in keys.items() if key in shared}
    for method in traced:
        _refuse_aliases(method, states, memory)
    _warn_of_namesakes(methods, states)
    return states


class _Sameness:
    """Two buffers are one if they are the same memory.

    Copies, as from files, cannot show that. They are one if they have the same name and values, and so have the other
    tensors that both methods name.
    """

    def __init__(self, methods: Sequence[Captured]) -> None:
        self._earlier: dict[Hashable, Hashable] = {}
        for first, second in itertools.combinations(methods, 2):
            if (first.is_copy or second.is_copy) and any(method.mutated_buffers for method in methods):
                pairs = [(first.stored[a], second.stored[b]) for _, a, b in _namesakes(first, second)]
                if all(in_memory(a).digest == in_memory(b).digest for (_, a), (_, b) in pairs):
                    for a, b in pairs:
                        if (old := self.key(*a)) != (new := self.key(*b)):
                            self._earlier[new] = old

    def key(self, name: str, data: torch.Tensor) -> Hashable:
        place = (data.data_ptr(), data.stride()) if _is_plain(data) else name
        key: Hashable = data.place if isinstance(data, Deferred) else place, data.shape, data.dtype
        while key in self._earlier:
            key = self._earlier[key]
        return key


def _is_plain(data: torch.Tensor) -> bool:
    return type(data) is torch.Tensor and data.layout is torch.strided and data.is_cpu and data.numel() > 0


def _namesakes(first: Captured, second: Captured) -> list[tuple[str, fx.Node, fx.Node]]:
    """Export numbers the tensors that `forward` makes, so their names mean nothing."""
    ours, theirs = (
        {(name, x.shape, x.dtype): node for node, (name, x) in method.stored.items() if "lifted_tensor" not in name}
        for method in (first, second)
    )
    return [(kind[0], node, theirs[kind]) for kind, node in ours.items() if kind in theirs]


def _refuse_aliases(method: Captured, states: Mapping[fx.Node, Tensor], held: Mapping[Tensor, torch.Tensor]) -> None:
    """Export traces each name as a tensor of its own, so a write by one would not show through the other."""
    used = ((node, *held) for node, held in method.stored.items() if node.users)
    memory = {node: (name, _bytes(data)) for node, name, data in used if _is_plain(data)}
    written = {states[node]: node for node in method.mutated_buffers}
    for state in dict.fromkeys(states.values()):
        own = _bytes(held[state]) if _is_plain(held[state]) else None
        for node, (name, data) in memory.items():
            if states.get(node) is state:
                clashes = written.get(state, node) is not node
            else:
                clashes = own is not None and np.shares_memory(data, own)
            if clashes:
                raise LoweringError(
                    f"{name} shares memory with {state.name}, which the model changes. Keep one buffer, and take "
                    "views of it in forward."
                )


def _bytes(data: torch.Tensor) -> NDArray[np.uint8]:
    """Its memory, whatever its dtype."""
    size = data.element_size()
    flat = torch.empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    strides = [stride * size for stride in data.stride()]
    return flat.as_strided((*data.shape, size), (*strides, 1), data.storage_offset() * size).numpy()


def _warn_of_namesakes(methods: Sequence[Captured], states: Mapping[fx.Node, Tensor]) -> None:
    for first, second in itertools.combinations(methods, 2):
        if apart := [name for name, a, b in _namesakes(first, second) if states.get(a) is not states.get(b)]:
            warnings.warn(
                f"The methods {first.name!r} and {second.name!r} each keep their own {apart[0]}, since they come from "
                "different modules. To share it, export both from one module.",
                PumiceWarning,
                stacklevel=5,
            )
