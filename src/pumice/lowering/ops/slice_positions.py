"""Integers read out of a tensor only to say where to slice, as in `cache.narrow(2, start.item(), n)`.

No shape depends on such a number, so the host need not know it. It stays on the device, as an index that is data.
"""

from typing import Any

import torch
from torch import fx

from pumice.ir import ops
from pumice.ir.index import Index, Lookup
from pumice.lowering.core.builder import check
from pumice.lowering.core.registry import aten
from pumice.lowering.core.value import Value
from pumice.plan.dtypes import DType

_LIMIT = 1 << 29  # Leaves room to add sizes in 32 bits.
_SLICING = (aten.select.int, aten.slice.Tensor, aten.select_scatter.default, aten.slice_scatter.default)
_ASSERTING = (aten._assert_scalar.default, aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)


def is_only_a_position(node: fx.Node) -> bool:
    if node.target is not aten._local_scalar_dense.default or not isinstance(number := node.meta["val"], torch.SymInt):
        return False
    return bool(number.node.expr.is_Symbol) and _only_places(node, number.node.expr)


def _only_places(node: fx.Node, symbol: Any) -> bool:
    for user in node.users:
        example: Any = user.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymBool):
            fine = not user.meta.get("unbacked_bindings") and _only_places(user, symbol)
        elif user.target in (*_SLICING, aten.arange.start, aten.arange.start_step):
            sized_by_it = any(symbol in n.node.expr.free_symbols for n in example.shape if isinstance(n, torch.SymInt))
            # What might be left to the host would need the number there.
            fine = not sized_by_it and not binds_a_size(user) and example.dtype not in (torch.float64, torch.complex128)
        else:
            fine = user.target in _ASSERTING
        if not fine:
            return False
    return True


def binds_a_size(node: fx.Node) -> bool:
    """Whether a node brings in a number that depends on data, other than the storage offset of a slice."""
    paths = node.meta.get("unbacked_bindings", {}).values()
    return any(node.target not in _SLICING or "storage_offset" not in str(path) for path in paths)


def position_in(x: Value) -> Index:
    number = x.reshape(()).to(DType.I64 if x.dtype is DType.I64 else DType.I32)
    check(number, lambda i: (i < -_LIMIT) | (i > _LIMIT), "position {value} is out of range")
    return Lookup(ops.minimum(ops.maximum(ops.cast(number[()], DType.I32), -_LIMIT), _LIMIT), -_LIMIT, _LIMIT)
