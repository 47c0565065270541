"""Keeps torchvision's `batched_nms` whole while a model is traced.

It is no operator, but Python that chooses its method by the number of boxes and may loop over the classes. Neither can
be traced where the boxes were selected by their scores.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pumice.frontend import private

_lock = threading.RLock()


@torch.library.custom_op("pumice::batched_nms", mutates_args=())
def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in idxs.unique():
        (members,) = torch.where(idxs == group)
        is_kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)]] = True
    ranking = scores.argsort(descending=True, stable=True)
    return ranking[is_kept[ranking]]


@_batched_nms.register_fake
def _(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    private.check(boxes.dim() == 2 and scores.dim() == idxs.dim() == 1, lambda: "it takes a matrix and two vectors")
    for given, wanted in ((boxes.shape[1], 4), (scores.shape[0], boxes.shape[0]), (idxs.shape[0], boxes.shape[0])):
        private.check(given == wanted, lambda: "it takes four coordinates, a score and a class for each box")
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _as_an_operator(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> object:
    return torch.ops.pumice.batched_nms(boxes, scores, idxs, iou_threshold)


@contextmanager
def batched_nms_kept_whole() -> Iterator[None]:
    """Models hold the function under names of their own, so it is its code that is replaced."""
    function = getattr(sys.modules.get("torchvision.ops.boxes"), "batched_nms", None)
    if function is None or getattr(function, "__closure__", True):
        yield
        return
    with _lock:
        usual, function.__code__ = function.__code__, _as_an_operator.__code__
        try:
            yield
        finally:
            function.__code__ = usual
