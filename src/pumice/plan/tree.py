"""The nesting of a call's arguments or results, and the Python constants in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pumice.errors import FileFormatError


class LiteralKind(Enum):
    NONE = "none"
    BOOL = "bool"
    INT = "int"
    FLOAT = "float"
    COMPLEX = "complex"
    STR = "str"
    DTYPE = "dtype"
    DEVICE = "device"
    LAYOUT = "layout"
    MEMORY_FORMAT = "memory_format"


@dataclass(frozen=True)
class Literal:
    """A constant as text, which JSON carries exactly: infinities, NaN and 64-bit integers included."""

    kind: LiteralKind
    text: str

    @staticmethod
    def of(value: object) -> "Literal | None":
        """None if the value is of a type that has no literal."""
        if value is None:
            return Literal(LiteralKind.NONE, "None")
        for kind, python_type in _PYTHON_TYPES.items():
            if isinstance(value, python_type):
                return Literal(kind, str.__str__(value) if isinstance(value, str) else repr(python_type(value)))
        if type(value).__module__ == "torch" and type(value).__name__ in _TORCH_KINDS:
            return Literal(LiteralKind(type(value).__name__), str(value).removeprefix("torch."))
        return None

    @property
    def needs_torch(self) -> bool:
        return self.kind.value in _TORCH_KINDS

    def value(self) -> Any:
        """Raises ValueError if the text of a number does not suit its kind."""
        if self.kind is LiteralKind.NONE:
            return None
        if self.kind is LiteralKind.BOOL:
            return bool(("False", "True").index(self.text))
        if not self.needs_torch:
            return _PYTHON_TYPES[self.kind](self.text)
        import torch

        if self.kind is LiteralKind.DEVICE:
            return torch.device("cpu")  # Whatever the model was exported on, host calls run here.
        value = vars(torch).get(self.text)
        if not isinstance(value, getattr(torch, self.kind.value)):
            raise FileFormatError(
                f"The program names torch.{self.text}, which is not a {self.kind.value} in this PyTorch."
            )
        return value

    def __str__(self) -> str:
        return repr(self.text) if self.kind is LiteralKind.STR else self.text


_PYTHON_TYPES: dict[LiteralKind, Any] = {
    LiteralKind.BOOL: bool,
    LiteralKind.INT: int,
    LiteralKind.FLOAT: float,
    LiteralKind.COMPLEX: complex,
    LiteralKind.STR: str,
}
_TORCH_KINDS = ("dtype", "device", "layout", "memory_format")


class Kind(Enum):
    LEAF = "leaf"  # A tensor, or a number that changes from call to call.
    LITERAL = "literal"
    TUPLE = "tuple"
    LIST = "list"
    DICT = "dict"
    NAMED_TUPLE = "named_tuple"
    RECORD = "record"  # Another class with named fields: a dataclass, a Hugging Face output.
    OBJECT = "object"  # Any other class that is registered with PyTorch. Only its `codec` can take one apart.
    CALL = "call"  # A tuple of positional arguments and a dict of keyword arguments. Its keys name the parameters.


@dataclass(frozen=True)
class Codec:
    """How PyTorch takes a class apart and puts it together. `split` gives None for an object that does not match."""

    split: Callable[[Any], Sequence[Any] | None]
    join: Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Tree:
    kind: Kind
    children: tuple["Tree", ...] = ()
    keys: tuple[Literal, ...] = ()
    literal: Literal | None = None
    class_name: str = ""  # "module:qualified.name"
    defaults: "Tree | None" = None  # Of a call: a dict of the parameters' default values, where they are constants.
    codec: Codec | None = field(default=None, compare=False, repr=False)  # Not saved.

    @property
    def leaves(self) -> int:
        return 1 if self.kind is Kind.LEAF else sum(child.leaves for child in self.children)


LEAF = Tree(Kind.LEAF)


def tuple_tree(count: int) -> Tree:
    return Tree(Kind.TUPLE, (LEAF,) * count)


def positional_tree(count: int) -> Tree:
    """The arguments of a call that takes this many leaves by position."""
    return Tree(Kind.CALL, (tuple_tree(count), Tree(Kind.DICT)))
