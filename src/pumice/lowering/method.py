"""Lowers one captured method to a graph and its signature."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from pumice.errors import LoweringError
from pumice.frontend.aten.bodies import bodies_in
from pumice.frontend.aten.origins import names_operator, operator_name
from pumice.frontend.capture import Captured
from pumice.frontend.constants.folding import fold_constants
from pumice.frontend.quantization import dequantize_op  # noqa: F401  It registers the operator.
from pumice.frontend.quantization.quantizer import QuantizedUse, adopt, block_layers
from pumice.ir.graph import Graph, Signature, Tensor
from pumice.lowering.boundary import Boundary, join_complex, split_complex
from pumice.lowering.core.builder import Builder, whole_tensor
from pumice.lowering.core.sizes import Sizes
from pumice.lowering.core.value import Complex, Declined, stored
from pumice.lowering.guards import assumptions, known_factors
from pumice.lowering.interpreter import Interpreter
from pumice.lowering.ops.unpacking import left_packed
from pumice.options import Options
from pumice.plan.model import Origin


def find_constants(
    method: Captured, recipes: Mapping[fx.Node, Any], states: Mapping[fx.Node, Tensor], options: Options
) -> dict[fx.Node, Any]:
    """What is known while compiling. A quantized weight is never expanded, so nothing after it is folded."""

    def keep(node: fx.Node) -> bool:
        return any(names_operator(choice, operator_name(node.target)) for choice in options.host_ops)

    def within(module: fx.GraphModule, given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        graph, dequantize = module.graph, torch.ops.pumice.dequantize.default
        known = fold_constants(graph, given, lambda node: node.target is dequantize or keep(node))
        inside: dict[fx.Node, Any] = {}
        for body, shared in bodies_in(module):
            inside |= within(body, {node: known[outer] for node, outer in shared.items() if outer in known})
        for node in graph.find_nodes(op="call_function", target=dequantize):
            if all(source in known for source in node.all_input_nodes):
                known[node] = QuantizedUse(adopt(*fx.map_arg(node.args, known.__getitem__)))
        return (known if options.quantize else left_packed(graph, known)) | block_layers(known) | inside

    return within(method.module, {node: recipes[node] for node in method.stored if node not in states})


def lower(
    method: Captured,
    constants: Mapping[fx.Node, Any],
    states: Mapping[fx.Node, Tensor],
    builder: Builder,
    fixed: Mapping[str, int] | None = None,
) -> tuple[Graph, Signature]:
    """`fixed` gives some of the dynamic sizes one value, by name."""
    sizes = Sizes(method.ranges, fixed or {}, known_factors(method))
    boundary = Boundary(builder, sizes)
    interpreter = Interpreter(builder, sizes, boundary)
    values = interpreter.values
    with builder.installed():
        for example in (node.meta["val"] for node in method.inputs):
            if isinstance(example, torch.Tensor):  # First, since an integer that is also an extent has fewer bits.
                with contextlib.suppress(Declined):
                    sizes.shape(example)
        inputs = {}
        for node in method.inputs:
            try:
                inputs[node], values[node] = boundary.receive(node.name, node.meta["val"])
            except Declined as declined:
                raise LoweringError(f"the input {node.name} {declined}.") from None
        for node in method.inputs:
            if isinstance(node.meta["val"], torch.Tensor):
                sizes.fix_layout(node.meta["val"])
        for node, (_, data) in method.stored.items():
            if node in states:
                values[node] = split_complex(stored(states[node])) if data.is_complex() else stored(states[node])
        interpreter.run(method.module, constants)

        builder.origin = Origin("output")
        results, final_inputs, final_buffers = ([values[x] for x in group] for group in method.returned)
        outputs = tuple(boundary.send(f"out{i}", value) for i, value in enumerate(results))
        changed = zip(method.mutated_inputs, final_inputs, strict=True)
        write_backs = tuple((inputs[node], boundary.send(f"new_{node.name}", value)) for node, value in changed)
        for node, value in zip(method.mutated_buffers, final_buffers, strict=True):
            builder.updates[states[node]] = join_complex(value) if isinstance(value, Complex) else value
        updates = tuple((state, whole_tensor(value.to(state.dtype))) for state, value in builder.updates.items())

    conditions = (*assumptions(method, sizes), *builder.conditions)
    signature = Signature(
        method.name, method.arguments, tuple(inputs.values()), method.results, outputs, write_backs, conditions
    )
    return Graph(tuple(builder.nodes), updates, tuple(builder.notes)), signature
