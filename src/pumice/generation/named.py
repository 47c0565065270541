"""Operators that read and write any of a decoder's tensors by its name, so that a method can be plain PyTorch."""

from collections.abc import Sequence

import torch

from pumice.generation.kept import Kept
from pumice.generation.operators import operator
from pumice.ir.index import Index
from pumice.lowering.core.builder import current
from pumice.lowering.core.value import Value, dtype_of
from pumice.plan.dtypes import DType


@operator(
    "(Tensor any, str name, SymInt[] shape, ScalarType kind) -> Tensor",
    lambda x, _name, shape, kind: x.new_empty(shape, dtype=kind),
)
def kept(_any: Value, name: str, shape: Sequence[Index], kind: torch.dtype) -> Value:
    """A method that writes it must come earlier in the program. PyTorch needs a tensor, any, to dispatch by."""
    return Kept(name, shape, dtype_of(kind)).value


@operator("(str name, Tensor value, bool narrows) -> ()")
def keep(name: str, value: Value, narrows: bool) -> None:
    """What `narrows` is kept in the precision of the cache."""
    builder = current()
    half = builder.options.half if narrows and value.dtype is DType.F32 and not builder.keep_fp32 else None
    Kept(name, value.shape, half or value.dtype).assign(value)
