"""The table of lowerings. An operator is supported exactly when its function here returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverloadPacket

aten = torch.ops.aten
prims = torch.ops.prims

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    linear: bool = False  # Serves complex tensors too, a part at a time.


LOWERINGS: dict[Any, Lowering] = {}
COMPLEX_LOWERINGS: dict[Any, Lowering] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def lowers(*operators: Any, linear: bool = False) -> Callable[[F], F]:
    """Registers a function that takes an operator's arguments and gives its results, or raises `Declined`.

    Tensors arrive as `Value`, sizes as `Index`, and dynamic floats and Booleans as `Scalar`. Arguments come in the
    schema's order, with defaults filled in; keyword-only ones come by name, if the function names them. Results are
    converted to the dtype that PyTorch gives them, and one that nothing uses may be None. An operator of a library
    that need not be installed is given by its name.
    """
    return _register(LOWERINGS, operators, linear)


def lowers_complex(*operators: Any) -> Callable[[F], F]:
    """As `lowers`, for calls with a `Complex` among their arguments or results."""
    return _register(COMPLEX_LOWERINGS, operators, linear=False)


def decomposes(*operators: Any) -> Callable[[F], F]:
    """Registers a PyTorch function that says an operator in terms of others. It is traced while capturing."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(operators), function))
        return function

    return register


def borrow_decompositions(*operators: Any) -> None:
    """Uses PyTorch's own decompositions of operators that export would leave whole."""
    DECOMPOSITIONS.update(torch._decomp.get_decompositions(list(_overloads(operators))))


def _register(table: dict[Any, Lowering], operators: tuple[Any, ...], linear: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        for operator in _overloads(operators):
            if operator in table:
                raise ValueError(f"{operator} is lowered twice")
            table[operator] = Lowering(function, linear)
        return function

    return register


def _overloads(operators: tuple[Any, ...]) -> Iterator[Any]:
    """A packet stands for its overloads that work on tensors and change nothing."""
    for operator in operators:
        if not isinstance(operator, OpOverloadPacket):
            yield operator
            continue
        for name in operator.overloads():
            schema = (overload := getattr(operator, name))._schema
            known = torch._C._dispatch_has_kernel(overload.name())
            if known and not schema.is_mutable and "Dimname" not in str(schema) and "names" not in name:
                yield overload
