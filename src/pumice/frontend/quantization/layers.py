"""Finds the constants that are the weights of linear, embedding and expert layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from pumice.frontend.aten.origins import operator_name
from pumice.weights.recipes import Recipe

# The arguments that are the input and the weight, and whether the weight is summed along the axis before its last.
_PRODUCTS = {
    "aten.linear.default": (0, 1, False),
    "aten.mm.default": (0, 1, True),
    "aten.addmm.default": (1, 2, True),
    "aten.matmul.default": (0, 1, True),
    "aten.bmm.default": (0, 1, True),
    "aten.baddbmm.default": (1, 2, True),
    "aten._grouped_mm.default": (0, 1, True),
    "transformers.grouped_mm_fallback.default": (0, 1, True),
}


@dataclass(frozen=True)
class Layer:
    node: fx.Node  # The constant.
    user: fx.Node
    rows: Recipe  # The weight as a matrix whose rows are what is summed along, or looked up.
    source: fx.Node | None  # What it multiplies. A look-up has none.
    transposed: bool  # The constant's last two axes are the other way round.
    experts: int | None  # Of a stack of matrices.


def find_layers(known: Mapping[fx.Node, Any]) -> Iterator[Layer]:
    for node, data in known.items():
        if not isinstance(data, Recipe) or not data.dtype.is_floating_point or not data.numel:
            continue
        # A constant of three axes may also be a broadcast matrix, or a table that the model works out.
        is_stack = len(data.shape) == 3 and data.replaceable and data.compact is data
        for user in node.users if len(data.shape) == 2 or is_stack else ():
            if user not in known and (use := _use(node, user) or (_gathered_use(node, user) if is_stack else None)):
                source, transposed = use
                upright = data.permute((*range(len(data.shape) - 2), -1, -2)) if transposed else data
                rows = upright.reshape((data.numel // upright.shape[-1], upright.shape[-1]))
                yield Layer(node, user, rows, source, transposed, data.shape[0] if is_stack else None)


def _use(node: fx.Node, user: fx.Node) -> tuple[Any, bool] | None:
    """What the user multiplies this weight with, and whether the weight is transposed for it."""
    name = operator_name(user.target)
    if name == "aten.embedding.default" and user.args[0] is node:
        return None, False
    source, weight, transposed = _PRODUCTS.get(name, (0, 0, False))
    transposed ^= bool(user.meta.get("custom", {}).get("backward"))  # A gradient goes back through the same weight.
    return (user.args[source], transposed) if name in _PRODUCTS and user.args[weight] is node else None


def _gathered_use(stack: fx.Node, user: fx.Node) -> tuple[Any, bool] | None:
    """For `stack[chosen]` that goes into a product, on either side, and transposed or not."""
    match operator_name(user.target), user.args:
        case ("aten.index.Tensor", (x, [_])) | ("aten.index_select.default", (x, 0, _)) if x is stack:
            return _side(user, transposed=False)
    return None


def _side(matrices: fx.Node, *, transposed: bool) -> tuple[Any, bool] | None:
    for user in matrices.users:
        match operator_name(user.target), user.args:
            case "aten.bmm.default" | "aten.matmul.default", (left, right):
                return (right, transposed) if left is matrices else (left, not transposed)
            case "aten.permute.default", (_, list(order)):
                swaps = [dim % len(order) for dim in order[-2:]] == [len(order) - 1, len(order) - 2]
                return _side(user, transposed=not transposed) if swaps else None
    return None
