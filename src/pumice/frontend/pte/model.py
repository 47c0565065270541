"""What a .pte file says, as plain data. Instructions and lists refer to values by number."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch

VULKAN = "VulkanBackend"

# Bytes in the file, or the key under which the file or a .ptd file beside it keeps them.
Data: TypeAlias = memoryview | str


@dataclass(frozen=True)
class Slot:
    """A place in the memory plan."""

    arena: int
    offset: int


@dataclass(frozen=True)
class TensorValue:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]
    """The axes as they lie in memory, outermost first."""
    bounded: bool = False
    """Whether some of the sizes, and the file does not say which, are upper limits."""
    data: Data | None = None
    """A constant's content, or a mutable buffer's initial one."""
    slot: Slot | None = None
    name: str = ""
    halved: bool = False
    """Whether this is a float32 tensor that ``force_fp16`` stores as float16."""

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        sizes = ", ".join(f"<={size}" if self.bounded and size > 1 else str(size) for size in self.sizes)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


@dataclass(frozen=True)
class ValueList:
    """A list of other values, by number; -1 stands for none."""

    items: tuple[int, ...]


@dataclass(frozen=True)
class SymbolicInt:
    """An integer that a blob computes or is given."""


Literal: TypeAlias = bool | int | float | str | tuple[bool | int | float, ...] | None
Value: TypeAlias = Literal | TensorValue | ValueList | SymbolicInt


@dataclass(frozen=True)
class Call:
    """An operator, such as ``aten.add.Tensor``, with its arguments in the schema's order and then its result."""

    operator: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Blob:
    """The graph that ExecuTorch handed to its Vulkan backend."""

    values: tuple[Value, ...]
    calls: tuple[Call, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    narrowed: bool
    """Whether 64-bit types are written as their 32-bit ones."""


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    blob: Blob | None
    """None for a backend other than Vulkan."""
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    source: int
    target: int


@dataclass(frozen=True)
class Jump:
    """Goes on at another instruction, unless the condition holds."""

    condition: int
    destination: int


@dataclass(frozen=True)
class Free:
    """It means nothing here, but jumps count it."""


Instruction: TypeAlias = Call | DelegateCall | Move | Jump | Free


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    input_tree: str
    output_tree: str

    @property
    def is_metadata(self) -> bool:
        """Whether this is one of ``constant_methods``, such as ``get_max_seq_len``, which compute nothing."""
        return not self.inputs and not self.instructions


@dataclass(frozen=True)
class Program:
    methods: tuple[Method, ...]
    named_data: dict[str, memoryview]
