"""One call of an entry point, taken apart."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from pumice.integrations import lora
from pumice.integrations.optimizing.forms import Joiner, Outcome, Splitter

in_pytorch = ContextVar("in_pytorch", default=False)
"""While it is set, optimized modules run their own Python, as if they were not."""


@contextlib.contextmanager
def left_to_pytorch() -> Iterator[None]:
    token = in_pytorch.set(True)
    try:
        yield
    finally:
        in_pytorch.reset(token)


class Call:
    def __init__(
        self,
        method: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scaling: str | None,
    ) -> None:
        """`scaling` names the argument that may give the strength of the model's adapters. Raises `Opaque`."""
        self.method, self.function, self._scaling = method, function, scaling
        kwargs, self.strength = lora.without_strength(kwargs, scaling) if scaling else (kwargs, 1.0)
        splitter = Splitter()
        self.form = splitter.form((args, kwargs))
        self.leaves, self.objects = splitter.leaves, splitter.objects
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.numbers = {at: x for at, x in enumerate(self.leaves) if not isinstance(x, torch.Tensor)}
        self.shapes = tuple(x.shape for x in self.tensors)
        self.autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        leaves = tuple((x.dtype, x.dim()) if isinstance(x, torch.Tensor) else type(x) for x in self.leaves)
        self.kind = self.form, leaves, self.autocast  # All but the sizes and the values.

    @property
    def indices(self) -> list[torch.Tensor]:
        return [x for x in self.tensors if x.dtype in (torch.int64, torch.int32)]

    def in_pytorch(self, leaves: Iterable[Any], instead: Callable[..., Any] | None = None) -> tuple[Outcome, list[Any]]:
        """What a program should give for these leaves, or what another function does. The caller's objects stay."""
        joiner = Joiner(leaves)
        args, kwargs = joiner.value(self.form)
        if self._scaling and self.strength != 1:
            kwargs = kwargs | {self._scaling: {**kwargs.get(self._scaling, {}), "scale": self.strength}}
        splitter = Splitter(joiner.objects)
        with left_to_pytorch(), torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            return splitter.outcome((instead or self.function)(*args, **kwargs)), splitter.leaves
