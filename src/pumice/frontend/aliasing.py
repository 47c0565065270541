"""Results of a Dynamo graph that share memory with its inputs or with each other.

A program returns fresh tensors, but the code after a graph break may write through one view and read another.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def _memory(tensor: torch.Tensor) -> tuple[StorageWeakRef, torch.dtype]:
    return StorageWeakRef(tensor.untyped_storage()), tensor.dtype


class Aliases:
    """Made from the fake tensors and symbolic sizes that Dynamo traced with."""

    def __init__(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        self._inputs, self._results = inputs, results
        self._symbols = {x.node.expr: at for at, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        owners = {_memory(x): at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        groups: dict[object, list[int]] = {}
        for at, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                groups.setdefault(_memory(result), []).append(at)
        self._views_of_inputs = [(at, owners[key]) for key in owners.keys() & groups.keys() for at in groups[key]]
        self._siblings = [group for key, group in groups.items() if key not in owners and len(group) > 1]

    def restore(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        sizes = {symbol: arguments[at] for symbol, at in self._symbols.items()}

        def value(size: Any) -> int:
            return int(size.node.expr.xreplace(sizes)) if isinstance(size, torch.SymInt) else int(size)

        def view(base: torch.Tensor, at: int, shift: int = 0) -> torch.Tensor:
            fake = self._results[at]
            strides = [value(stride) for stride in fake.stride()]
            return base.as_strided(results[at].shape, strides, value(fake.storage_offset()) + shift)

        for at, owner in self._views_of_inputs:
            shift = arguments[owner].storage_offset() - value(self._inputs[owner].storage_offset())
            results[at] = view(arguments[owner], at, shift)
        for group in self._siblings:
            try:
                size = value(self._results[group[0]].untyped_storage().nbytes())
            except TypeError:  # It depends on data, so only the program knew it.
                continue
            memory = torch.empty(size, dtype=torch.uint8).view(results[group[0]].dtype)
            for at in group:
                shared = view(memory, at)
                once = tuple(slice(None if stride else 1) for stride in shared.stride())  # Undoes any `expand`.
                shared[once] = results[at][once]
                results[at] = shared
        return results
