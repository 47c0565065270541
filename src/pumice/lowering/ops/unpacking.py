"""Keeps float8 and packed integers as they are on the device: kernels do what a model does to unpack them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core.registry import LOWERINGS
from pumice.lowering.core.value import Value, constant, dtype_of
from pumice.plan.dtypes import DType
from pumice.weights.recipes import Reads, Recipe
from pumice.weights.steps import step

_FEWEST = 1024  # Elements. A smaller constant is not worth the arithmetic.
_NAN = 0x7E00  # As a half.

_PLAIN = {
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16,
    torch.float32,
}  # fmt: skip
_MOVES = {
    "_unsafe_view", "alias", "cat", "clone", "detach", "expand", "getitem", "permute", "repeat", "reshape", "select",
    "slice", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view",
}  # fmt: skip
_SHIFTS = {"__rshift__", "bitwise_right_shift"}
_ARITHMETIC = _SHIFTS | {
    "__and__", "__lshift__", "__or__", "__xor__", "_to_copy", "add", "bitwise_and", "bitwise_left_shift", "bitwise_or",
    "bitwise_xor", "convert_element_type", "div", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub", "where",
}  # fmt: skip


def _half(bits: Scalar) -> Scalar:
    return ops.cast(ops.bitcast(bits, DType.F16), DType.F32)


def _e4m3(byte: Scalar, is_nan: Scalar, scale: float) -> Scalar:
    """In a half's fields, subnormals too are right but for a power of two."""
    return _half(ops.where(is_nan, _NAN, byte << 7 & 0xBF80)) * scale


def _e5m2_fnuz(byte: Scalar) -> Scalar:
    halved = _half(ops.where(ops.eq(byte, -128), _NAN, byte << 8)) * 0.5
    return ops.where(ops.eq(byte & 0x7C, 0x7C), _half(byte - 4 << 8), halved)  # Its top exponent is finite.


def _e8m0(byte: Scalar) -> Scalar:
    edge = ops.where(ops.eq(byte, 0) | ops.eq(byte, -1), ops.const(1 << 22, DType.I32), 0)  # 2 ** -127, and NaN.
    return ops.bitcast((byte & 0xFF) << 23 | edge, DType.F32)


# Each takes the byte with its sign extended.
_FLOAT8 = {
    torch.float8_e4m3fn: lambda byte: _e4m3(byte, ops.eq(byte & 0x7F, 0x7F), 256.0),
    torch.float8_e4m3fnuz: lambda byte: _e4m3(byte, ops.eq(byte, -128), 128.0),
    torch.float8_e5m2: lambda byte: _half(byte << 8),
    torch.float8_e5m2fnuz: _e5m2_fnuz,
    torch.float8_e8m0fnu: _e8m0,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Widened(Value):
    """A constant in a wider dtype than it is stored in."""

    source: Recipe

    def laid_out(self, order: Sequence[int]) -> Value:
        packed = _widened(self.source.permute(order), self.dtype)
        return packed.reindex(self.shape, lambda position: [position[dim] for dim in order])


@step(Reads.ELEMENTS)
def _signed_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int8)


def _widened(source: Recipe, dtype: DType) -> Value:
    if decode := _FLOAT8.get(source.dtype):
        held = constant(_signed_bytes(source.compact).expand(source.shape)).widened()
        return _Widened(source.shape, dtype, lambda at: ops.cast(decode(held[at]), dtype), source=source)
    return _Widened(source.shape, dtype, constant(source).to(dtype).at, source=source)


def left_packed(graph: fx.Graph, known: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
    """What is `known`, less the floats that are larger than the packed constants which they are made from."""
    packed, unpacking = _survey(graph, known)
    result, undone = dict(known), set[fx.Node]()
    for node in reversed(unpacking):
        is_weight = node in packed and all(x.is_floating_point() for x in _examples(node))
        if node not in known or not any(x in undone or (is_weight and x not in known) for x in node.users):
            continue
        source = node.args[0]
        if _is_cast(node) and isinstance(source, fx.Node) and source in known and source not in unpacking:
            result[node] = _widened(known[source], dtype_of(known[node].dtype))
        else:
            undone.add(node)
            del result[node]
    return result


def _survey(graph: fx.Graph, known: Mapping[fx.Node, Any]) -> tuple[set[fx.Node], dict[fx.Node, set[fx.Node]]]:
    """What comes from packed constants; and what takes less room if computed, with the constants that it reads."""
    packed: set[fx.Node] = set()
    unpacking: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if _holds_packed(node, known.get(node)) or not packed.isdisjoint(sources):
            packed.add(node)
        if node not in known or not _can_compute(node):
            continue
        read = set[fx.Node]().union(*(unpacking.get(x, {x}) for x in sources))
        growth = _bytes(known[node]) - sum(_bytes(known.get(x)) for x in read)
        # Each of a byte's two nibbles would take as much room as both.
        follows, moves = any(x in unpacking for x in sources), _name(node) in _MOVES
        takes_apart = node in packed and growth == 0 and (follows or not moves)
        # The slices of an unpacked weight are small, but add up to it.
        slices = follows and moves and all(x.is_floating_point() for x in _examples(node))
        if growth > 0 or takes_apart or slices:
            unpacking[node] = read
    return packed, unpacking


def _holds_packed(node: fx.Node, data: Any) -> bool:
    if not isinstance(data, Recipe) or data.compact.numel < _FEWEST or data.dtype is torch.bool:
        return False
    return data.dtype.itemsize == 1 or (data.dtype is torch.int32 and any(_name(x) in _SHIFTS for x in node.users))


def _can_compute(node: fx.Node) -> bool:
    name = _name(node)
    lowered = name == "getitem" or node.target in LOWERINGS or str(node.target) in LOWERINGS
    readable = _PLAIN | _FLOAT8.keys() if _is_cast(node) else _PLAIN
    plain = all(x.dtype in readable for source in node.all_input_nodes for x in _examples(source))
    return name in _MOVES | _ARITHMETIC and lowered and plain and all(x.dtype in _PLAIN for x in _examples(node))


def _is_cast(node: fx.Node) -> bool:
    return _name(node) in ("_to_copy", "convert_element_type")


def _name(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", ""))


def _examples(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _bytes(data: Any) -> int:
    return sum(x.compact.nbytes for x in pytree.tree_leaves(data) if isinstance(x, Recipe))
