"""How tangled indices are. Each view in a chain wraps the index of the last, so without bounds nothing is linear."""

import functools
from collections.abc import Iterable

from pumice.ir.index import Binary, Expr, Index, Lookup
from pumice.ir.index_ranges import CACHE_SIZE
from pumice.ir.scalar import Scalar, walk

DEEPEST = 12
"""Past this a view is copied, and fusion stops. Dividing so often for each element costs as much as the copy."""

MOST_DIVISIONS = 96
"""In one kernel. Where each link of a chain reads the last twice, as a concatenation may, they double each time."""


def indices_in(steps: Iterable[Scalar]) -> set[Expr]:
    return {index for step in steps for index in step.indices if isinstance(index, Expr)}


@functools.lru_cache(CACHE_SIZE)
def depth(index: Index) -> int:
    """The longest chain of divisions, remainders, clamps and look-ups in it. The host works out sizes."""
    if isinstance(index, int) or index.is_size:
        return 0
    inner = indices_in(walk(index.value)) if isinstance(index, Lookup) else index.operands
    return isinstance(index, Binary | Lookup) + max(map(depth, inner), default=0)


@functools.lru_cache(CACHE_SIZE)
def divisions(index: Index) -> frozenset[Binary]:
    """Its divisions, remainders and clamps, but for those of sizes or inside look-ups."""
    if isinstance(index, int) or index.is_size:
        return frozenset()
    return frozenset([index] if isinstance(index, Binary) else []).union(*map(divisions, index.operands))


def is_tangled(value: Scalar) -> bool:
    return any(depth(index) > DEEPEST for index in indices_in(walk(value)))
