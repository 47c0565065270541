"""Calls that depend on where their arguments lie in memory, which Dynamo does not guard.

A graph is traced as if its arguments shared no memory. For a call that changes one which overlaps another, it is traced
again as a function of their whole storage. So it is if it addresses the storage of an argument that starts elsewhere.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from pumice.errors import InputError
from pumice.frontend import private
from pumice.frontend.dynamo.source import Source, copy_of, storage_of
from pumice.vulkan.memory import Foreign

_MOST_LAYOUTS = 8


class _Place(NamedTuple):
    """Where a tensor lies in the storage that it shares with the argument `owner`."""

    owner: int
    storage_bytes: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    conjugated: bool
    negated: bool


class Layouts:
    def __init__(
        self, source: Source, mutated: Collection[int], backend: Callable[[fx.GraphModule, Sequence[Any]], Any]
    ) -> None:
        self._mutated, self._names = mutated, [node.name for node in source.module.graph.find_nodes(op="placeholder")]
        tensors = [at for at, x in enumerate(source.examples) if storage_of(x)]
        # Looking at every weight would cost more than the rest of a call.
        apart = {at for at in source.weights if at not in mutated and not source.shares_memory(source.inputs[at])}
        self._watched = [at for at in tensors if mutated and at not in apart]
        addresses = any("as_strided" in str(node.target) for node in source.module.graph.nodes)
        self._offsets = {at: source.examples[at].storage_offset() for at in tensors if addresses}
        self.matter = len(self._watched) > 1 or bool(self._offsets)
        self._compiled = functools.lru_cache(_MOST_LAYOUTS)(functools.partial(_on_storages, source.module, backend))

    def special(self, arguments: Sequence[Any]) -> Any:
        """What to run instead of the usual graph, if that would be wrong."""
        moved = [at for at, offset in self._offsets.items() if arguments[at].storage_offset() != offset]
        if not (storages := {storage_of(arguments[at]) for at in (*moved, *self._overlapping(arguments))}):
            return None
        owners: dict[object, int] = {}
        places = tuple(
            _Place(
                owners.setdefault(storage_of(x), at), x.untyped_storage().nbytes(), x.dtype,
                x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg(),
            )
            if storage_of(x) in storages
            else None
            for at, x in enumerate(arguments)
        )  # fmt: skip
        return self._compiled(places, tuple(getattr(x, "shape", x) for x in arguments))

    def _overlapping(self, arguments: Sequence[Any]) -> Iterator[int]:
        storages = ((arguments[at].untyped_storage(), at) for at in self._watched)
        spans = sorted((storage.data_ptr(), storage.nbytes(), at) for storage, at in storages)
        for number, (start, size, first) in enumerate(spans):
            for other, _, second in itertools.islice(spans, number + 1, None):
                if other >= start + size:
                    break
                a, b = arguments[first], arguments[second]
                if (first in self._mutated or second in self._mutated) and np.shares_memory(_memory(a), _memory(b)):
                    if storage_of(a) != storage_of(b):
                        raise InputError(
                            f"The model changes {self._names[first]} or {self._names[second]}, which overlap in memory "
                            "though PyTorch does not know them as views of one tensor. Pass a copy of one of them."
                        )
                    yield first


def _on_storages(module: fx.GraphModule, backend: Any, places: Sequence[_Place | None], _sizes: object) -> Any:
    """Dynamo traces its own graph again, with each placed argument cut from its storage."""
    module = copy_of(module)
    graph, nodes = module.graph, module.graph.find_nodes(op="placeholder")
    users = [list(node.users) for node in nodes]
    with graph.inserting_before(nodes[-1].next):
        for node, its_users, place in zip(nodes, users, places, strict=True):
            if place:
                view = nodes[place.owner]
                if place.dtype is not places[place.owner].dtype:  # type: ignore[union-attr]
                    view = graph.call_method("view", (view, place.dtype))
                view = graph.call_method("as_strided", (view, tuple(place.shape), place.strides, place.offset))
                view = graph.call_method("conj", (view,)) if place.conjugated else view
                view = graph.call_function(private.neg_view, (view,)) if place.negated else view
                for user in its_users:
                    user.replace_input_with(node, view)
    module.recompile()
    compiled = torch.compile(module, backend=backend, dynamic=False)

    def run(*given: Any) -> Any:
        whole = [
            x.detach().as_strided((place.storage_bytes // x.itemsize,), (1,), 0) if place else x
            for x, place in zip(map(_as_stored, given, places), places, strict=True)
        ]
        with private.dynamo_config.patch(capture_scalar_outputs=True):
            return compiled(*whole)

    return run


def _as_stored(x: Any, place: _Place | None) -> Any:
    x = x.conj() if place and place.conjugated else x
    return private.neg_view(x) if place and place.negated else x


def _memory(x: torch.Tensor) -> Any:
    strides = tuple(stride * x.itemsize for stride in x.stride())
    return np.asarray(Foreign(x, x.data_ptr(), tuple(x.shape), f"|V{x.itemsize}", strides)) if x.numel() else ()
