"""The table of operators whose meaning is written out here, because ATen lacks them or spells them otherwise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Meaning:
    """A pure function of an operator's arguments, in the schema's order and without the ``out`` ones.

    The caller converts each result to the dtype that the file states. After the operator's own results come the new
    values of the arguments at the positions ``mutates``.
    """

    function: Callable[..., Any]
    mutates: tuple[int, ...] = ()


MEANINGS: dict[str, Meaning] = {}


def means(*names: str, mutates: tuple[int, ...] = ()) -> Callable[[F], F]:
    """Register a function for every overload of the operators ``names``."""

    def register(function: F) -> F:
        MEANINGS.update(dict.fromkeys(names, Meaning(function, mutates)))
        return function

    return register
