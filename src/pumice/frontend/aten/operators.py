"""PyTorch's operators by name, whether or not this release has them.

Releases add and drop operators. One that is missing cannot be in any graph, so naming it must do no harm.
"""

from dataclasses import dataclass
from typing import Any

import torch

from pumice.errors import LoweringError


@dataclass(frozen=True)
class Missing:
    """Stands for an operator or overload that this release lacks. It equals no node's target."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LoweringError(f"PyTorch {torch.__version__} has no {self.name}.")


class Packet:
    """All overloads of one name. Each attribute is PyTorch's own overload, or `Missing`."""

    def __init__(self, namespace: str, name: str) -> None:
        self._name = f"{namespace}.{name}"
        self._packet = getattr(getattr(torch.ops, namespace), name, Missing(self._name))

    def __getattr__(self, overload: str) -> Any:
        found = getattr(self._packet, overload, None) or Missing(f"{self._name}.{overload}")
        setattr(self, overload, found)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._packet(*args, **kwargs)

    def overloads(self) -> list[Any]:
        if isinstance(self._packet, Missing):
            return [self._packet]
        return [getattr(self, name) for name in self._packet.overloads()]


class _Namespace:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, packet := Packet(self._name, name))
        return packet


aten: Any = _Namespace("aten")
prims: Any = _Namespace("prims")
