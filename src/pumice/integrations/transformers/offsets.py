"""Some families count positions with `arange(start, start + n)`, or slice a table so.

Where the start is a tensor, export cannot tell how long that is. This follows the sums, and so can.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SUMS = ("add", "__add__", "__radd__")


class Offsets(TorchFunctionMode):
    def __init__(self, start: torch.Tensor) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, Any]] = {id(start): (start, 0)}  # With what was added to the start.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.arange and len(args) == 2 and (counted := self._range(*args)) is not None:
            return counted.to(kwargs.get("dtype") or counted.dtype)
        if name == "__getitem__":
            args = args[0], tuple(map(self._index, args[1])) if type(args[1]) is tuple else self._index(args[1])
        result = func(*args, **kwargs)
        is_sum = name in _SUMS and len(args) == 2 and not kwargs and isinstance(args[1], int | torch.SymInt)
        if is_sum and id(args[0]) in self._known:
            self._known[id(result)] = result, self._known[id(args[0])][1] + args[1]
        return result

    def _range(self, start: Any, stop: Any) -> torch.Tensor | None:
        if id(start) not in self._known or id(stop) not in self._known:
            return None
        counted: torch.Tensor = torch.arange(self._known[id(stop)][1] - self._known[id(start)][1]) + start
        return counted

    def _index(self, index: Any) -> Any:
        counted = self._range(index.start, index.stop) if isinstance(index, slice) and index.step is None else None
        return index if counted is None else counted
