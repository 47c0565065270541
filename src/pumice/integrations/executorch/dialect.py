"""Between ExecuTorch's Edge dialect and the ATen graphs that the compiler takes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.dim_order_utils import get_memory_format
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.utils import _pytree as pytree

from pumice.frontend.aten.operators import aten

_WITH_DIM_ORDER = {
    "dim_order_ops._to_dim_order_copy.default": aten._to_copy.default,
    "dim_order_ops._clone_dim_order.default": aten.clone.default,
    "dim_order_ops._empty_dim_order.default": aten.empty.memory_format,
}
_ARGUMENTS: dict[type, Any] = {
    torch.Tensor: signatures.TensorArgument,
    torch.SymInt: signatures.SymIntArgument,
    torch.SymFloat: signatures.SymFloatArgument,
    torch.SymBool: signatures.SymBoolArgument,
}


def plain(target: Any) -> Any:
    """PyTorch's own operator for an Edge one. Anything else stays as it is."""
    return target._op if isinstance(target, EdgeOpOverload) else target


def quantizes(node: fx.Node) -> bool:
    """Whether it converts to or from quantized values, or chooses their scales."""
    return getattr(node.target, "namespace", "") in ("quantized_decomposed", "torchao")


def in_aten(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that has the same nodes in the same order."""
    other = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in other.named_children():
        if isinstance(child, fx.GraphModule):
            other.add_module(name, in_aten(child))
    for node in other.graph.nodes:
        node.target = plain(node.target)
        if str(node.target) in _WITH_DIM_ORDER:
            node.target, order = _WITH_DIM_ORDER[str(node.target)], node.kwargs.get("dim_order")
            kept = {name: value for name, value in node.kwargs.items() if name not in ("dim_order", "non_blocking")}
            node.kwargs = kept | {"memory_format": get_memory_format(order)}
        elif node.op == "get_attr" and getattr(found := getattr(other, node.target), "shape", None) == ():
            # A number in a branch or loop, where ExecuTorch leaves it a tensor of the module's.
            node.op, node.target = "call_function", aten.scalar_tensor.default
            node.args, node.kwargs = (found.item(),), {"dtype": found.dtype}
    return fx.GraphModule(other, copy.deepcopy(other.graph))  # A graph indexes its nodes by their first targets.


def program_of(
    root: torch.nn.Module,
    graph: fx.Graph,
    ranges: Mapping[Any, Any],
    call: ModuleCallSignature | None = None,
    buffer: torch.Tensor | None = None,
) -> ExportedProgram:
    """A graph whose nodes have their examples, as a program. By default it is called flat.

    With a `buffer`, that is the first input, and the first result is its new value.
    """
    returned: Any = graph.output_node().args[0]
    inputs = [InputSpec(InputKind.USER_INPUT, _argument(x), None) for x in graph.find_nodes(op="placeholder")]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in returned]
    state = {} if buffer is None else {inputs[0].arg.name: buffer}
    for name in state:
        inputs[0] = InputSpec(InputKind.BUFFER, inputs[0].arg, name, persistent=True)
        outputs[0] = OutputSpec(OutputKind.BUFFER_MUTATION, outputs[0].arg, name)
    nestings = pytree.tree_structure(((0,) * len(inputs), {})), pytree.tree_structure((0,) * len(outputs))
    entry = ModuleCallEntry("", call or ModuleCallSignature([], [], *nestings))
    return ExportedProgram(root, graph, signatures.ExportGraphSignature(inputs, outputs), state, dict(ranges), [entry])


def _argument(value: Any) -> Any:
    name, example = (value.name, value.meta["val"]) if isinstance(value, fx.Node) else ("", value)
    kind = next((kind for base, kind in _ARGUMENTS.items() if isinstance(example, base)), None)
    return kind(name) if kind else signatures.ConstantArgument(name, example)
