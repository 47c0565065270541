"""What the generated bindings are built on."""

import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

if sys.platform == "win32":
    prototype = ctypes.WINFUNCTYPE
else:
    prototype = ctypes.CFUNCTYPE


class Struct(ctypes.Structure):
    """A Vulkan structure that fills in its own `sType`. It has slots, so that a misspelt member is an error."""

    __slots__ = ()
    TYPE: ClassVar[int | None] = None

    def __init__(self, *values: Any, **members: Any) -> None:
        super().__init__(*values, **members)
        if self.TYPE is not None:
            self.sType = self.TYPE


class Commands:
    """The entry points of one instance or device."""

    def __init__(self, address_of: Callable[[bytes], int | None]) -> None:
        self.address_of = address_of


class Command:
    """An entry point that is looked up on first use, and is a plain attribute from then on."""

    def __init__(self, result: Any, *parameters: Any) -> None:
        self._signature = (result, *parameters)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, commands: Commands, owner: type) -> Callable[..., Any]:
        address = commands.address_of(self._name.encode())
        if not address:
            raise AttributeError(f"the Vulkan driver has no {self._name}")
        function = vars(commands)[self._name] = prototype(*self._signature)(address)
        return function


def array(element: Any, items: Sequence[Any]) -> Any:
    """Give structures, not tuples: ctypes turns a Ctrl-C into a RuntimeError while it converts one."""
    return (element * len(items))(*items)


def names(items: Sequence[str]) -> Any:
    return array(ctypes.c_char_p, [item.encode() for item in items])


def chain(*structs: Struct) -> Any:
    """Link structures by `pNext` and refer to the first. The caller keeps the others alive."""
    for struct, following in itertools.pairwise(structs):
        struct.pNext = ctypes.addressof(following)
    return ctypes.byref(structs[0])
