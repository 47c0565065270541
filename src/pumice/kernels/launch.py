"""What a kernel generator gives back."""

from dataclasses import dataclass

from pumice.ir.graph import Condition, Role, Tensor
from pumice.ir.index import Index
from pumice.plan.dtypes import DType
from pumice.plan.model import STATUS_BYTES

STATUS = Tensor("status", (STATUS_BYTES // 4,), DType.U32, Role.STATE)
"""Stands for the buffer in which a failed check is recorded."""


@dataclass(frozen=True)
class Binding:
    tensor: Tensor
    writes: bool


@dataclass(frozen=True)
class Launch:
    """A kernel's text, and what to run it on. The text names no tensor, so like layers share one kernel."""

    name: str
    source: str
    bindings: tuple[Binding, ...]
    constants: tuple[Index, ...]
    groups: tuple[Index, Index, Index]
    invocations: int
    subgroup_size: int | None = None
    flops: Index = 0
    conditions: tuple[Condition, ...] = ()
