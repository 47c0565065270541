"""Inputs that only graphs from torch.compile have. Each is what a placeholder has in place of a fake tensor."""

from dataclasses import dataclass
from typing import Any

from pumice.plan.dtypes import DType


@dataclass(frozen=True)
class Number:
    """A Python number. Kernels read it as a `dtype`. Without one it is a size or a position."""

    traced: Any  # PyTorch's symbolic number.
    dtype: DType | None


@dataclass(frozen=True)
class Seed:
    """Random words, from which the program draws instead of keeping a generator of its own."""

    words: int = 4
