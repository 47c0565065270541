"""Keeps export from unrolling recurrent layers.

To learn the shapes of a layer's results, PyTorch traces every step. That takes seconds and fixes the length, though
the graph keeps only the one operator, which Pumice always lowers or leaves to the host whole.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pumice.frontend import private

_LAYERS = [getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_KEYS = private.DispatchKey.CompositeImplicitAutograd, private.DispatchKey.Autograd
_lock = threading.RLock()


def _shapes_only(traced: Callable[..., Any], owner: int, *arguments: Any) -> Any:
    x, initial, *_, bidirectional, _batch_first = arguments
    if threading.get_ident() != owner or not private.is_fake(x):
        return traced(*arguments)
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    y = x.new_empty((x.shape[0], x.shape[1], states[0].shape[2] * (1 + bidirectional)))
    return y, *(state.new_empty(state.shape) for state in states)


@contextmanager
def layers_kept_whole() -> Iterator[None]:
    places = [(op.py_kernels, key) for op in _LAYERS for key in _KEYS]
    places += [(private.decomposition_table, op) for op in _LAYERS]

    def install(entries: list[tuple[Any, Any, Any]]) -> None:
        for table, key, function in entries:
            table[key] = function
        for op in _LAYERS:
            private.forget_dispatch(op)

    with _lock:
        usual, owner = [(table, key, table[key]) for table, key in places if key in table], threading.get_ident()
        install([(table, key, functools.partial(_shapes_only, traced, owner)) for table, key, traced in usual])
        try:
            yield
        finally:
            install(usual)
