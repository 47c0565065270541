"""What export notes about each node, its stack and its tensor's metadata, worked out once for all that are alike."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch.fx import proxy
from torch.fx.experimental import proxy_tensor

from pumice.frontend import private
from pumice.frontend.aten.likeness import Unusual, layout


@contextmanager
def annotating_once(forward: Callable[..., Any]) -> Iterator[None]:
    """Other threads that trace meanwhile get the notes that they always do."""
    with (
        mock.patch.object(proxy, private.CapturedTraceback.__name__, _Stacks(forward)),
        mock.patch.object(proxy_tensor, private.tensor_metadata.__name__, _by_layout(private.tensor_metadata)),
    ):
        yield


class _Stacks:
    """Stands for PyTorch's `CapturedTraceback`, which looks up the text of a hundred frames for every node."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        """Export keeps only the frames that are named "forward", so this function's get that name."""
        while isinstance(forward := inspect.unwrap(forward), functools.partial):
            forward = forward.func
        self._forward = getattr(forward, "__code__", None)
        self._lines: dict[tuple[int, int], tuple[CodeType, traceback.FrameSummary]] = {}  # The code keeps its id.

    def extract(self) -> "_Stacks":
        return self

    def summary(self) -> traceback.StackSummary:
        lines = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            if (key := (id(code), frame.f_lasti)) not in self._lines:
                name = "forward" if code is self._forward else code.co_name
                self._lines[key] = code, traceback.FrameSummary(code.co_filename, frame.f_lineno, name)
            lines.append(self._lines[key][1])
            frame = frame.f_back
        return traceback.StackSummary(reversed(lines))


def _by_layout(extract: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    known: dict[Hashable, Any] = {}

    @functools.wraps(extract)
    def metadata(x: Any) -> Any:
        if type(x) is not private.FakeTensor:
            return extract(x)
        try:
            key = layout(x), x.requires_grad, x.fake_mode
        except Unusual:
            return extract(x)
        if key not in known:
            known[key] = extract(x)
        return known[key]

    return metadata
