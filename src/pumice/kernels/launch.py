"""What a kernel generator gives back."""

from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir.graph import Condition, Tensor
from pumice.ir.index import INT32_MAX, Index, Symbol

Site: TypeAlias = Tensor | None
"""Where a kernel may find a value too large for a half: a whole tensor that it stores, or None for its operands."""

FIRST_SITE = Symbol("first_site", 0, INT32_MAX, 0)
"""Among a launch's constants: the number in its segment of the first of its sites."""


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
    sites: tuple[Site, ...] = ()
    steps_at_once: int = 0  # If set, its first two constants are a first step and a count, to be cut this short.
