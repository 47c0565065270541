"""How many of a device's storage bindings a kernel takes."""

from collections.abc import Collection

from pumice.ir.graph import Check, Node, Role, Tensor
from pumice.plan.target import Target


def bindings_needed(node: Node, tensors: Collection[Tensor], target: Target) -> int:
    """For a node that reads and writes these tensors. Checks, and writes to state, also bind the status."""
    status = isinstance(node, Check) or any(x.role is Role.STATE for x in node.writes)
    return len(tensors) + status - sum(store.base is not None for store in node.stores)
