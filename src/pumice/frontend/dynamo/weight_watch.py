"""Noticing, in microseconds, that weights are no longer those that were compiled in."""

import weakref
from collections.abc import Callable, Sequence

import torch

from pumice.frontend import private

# PyTorch counts a tensor's in-place changes, but not those made through `.data` or in inference mode. So the bytes are
# compared too: all of a small model's, and evenly spread windows of a large one's.
_COMPARED_BYTES = 1 << 18
_WINDOWS = 8


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else private.version(tensor)


def _windows(tensor: torch.Tensor, budget: int) -> list[memoryview]:
    if not tensor.numel() or not tensor.is_cpu:
        return []
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    data = tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy().data
    if len(data) <= budget:
        return [data]
    width = budget // _WINDOWS
    starts = (number * (len(data) - width) // (_WINDOWS - 1) for number in range(_WINDOWS))
    return [data[start : start + width] for start in starts]


class WeightWatch:
    """Calls `on_death` when any of the tensors is collected."""

    def __init__(self, weights: Sequence[torch.Tensor], on_death: Callable[[], object]) -> None:
        budget = max(_COMPARED_BYTES // max(len(weights), 1), 8 * _WINDOWS)
        self._references = [weakref.ref(weight, lambda _: on_death()) for weight in weights]
        self._stamps = list(map(_stamp, weights))
        self._windows = [_windows(weight, budget) for weight in weights]
        self._bytes = list(map(b"".join, self._windows))

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The numbers of the weights that differ from when the watch began."""
        return [
            number
            for number, weight in enumerate(weights)
            if _stamp(weight) != self._stamps[number] or b"".join(self._windows[number]) != self._bytes[number]
        ]
