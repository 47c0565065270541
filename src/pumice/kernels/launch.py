"""What a kernel generator gives back."""

from dataclasses import dataclass

from pumice.ir.graph import Condition, Tensor
from pumice.ir.index import Index


@dataclass(frozen=True)
class Binding:
    tensor: Tensor
    writes: bool
    neighbours: tuple[Tensor, ...] = ()  # Others that the same window must span.
    image: bool = False


@dataclass(frozen=True)
class Launch:
    """A kernel's text, and what to run it on. The text names no tensor, so like layers share one kernel."""

    name: str
    source: str
    bindings: tuple[Binding, ...]
    constants: tuple[Index | Tensor, ...]  # A tensor stands for its offset in a shared window, in units of 16 bytes.
    groups: tuple[Index, Index, Index]
    invocations: int
    subgroup_size: int | None = None
    flops: Index = 0
    conditions: tuple[Condition, ...] = ()
    narrowest_stores: tuple[tuple[Tensor, int], ...] = ()  # In bytes, for each tensor that it writes.
    larger: "tuple[Index, Launch] | None" = None  # What runs instead where this size is positive.
    steps_at_once: int = 0  # If set, the first two constants are a range, which a runtime runs in parts no longer.
