"""Lowers one captured method to a graph and its signature."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from pumice.errors import LoweringError
from pumice.frontend import quantized  # noqa: F401  It registers the operator.
from pumice.frontend.capture import Captured
from pumice.frontend.folding import fold_constants
from pumice.frontend.origins import names_operator, operator_name
from pumice.frontend.quantizer import QuantizedUse, adopt
from pumice.ir.graph import Condition, Graph, Role, Signature, Tensor
from pumice.ir.ranges import known_le
from pumice.lowering.boundary import Boundary, join_complex, split_complex
from pumice.lowering.builder import Builder, whole_tensor
from pumice.lowering.interpreter import Interpreter
from pumice.lowering.sizes import Sizes
from pumice.lowering.value import Complex, Declined, dtype_of, stored, to_numpy
from pumice.options import Options
from pumice.plan.model import Origin


def find_states(methods: Sequence[Captured]) -> dict[fx.Node, Tensor]:
    """The tensor on the device for each buffer that any method changes.

    Methods share a buffer if it is the same memory, or has the same name, shape and dtype in each.
    """
    shared: dict[object, Tensor] = {}
    for method in methods:
        for node in method.mutated_buffers:
            name, data = method.stored[node]
            keys = _identities(name, data)
            real = torch.view_as_real(data) if data.is_complex() else data
            fresh = Tensor(name, tuple(real.shape), dtype_of(real.dtype), Role.STATE, to_numpy(real))
            shared.update(dict.fromkeys(keys, next((shared[key] for key in keys if key in shared), fresh)))
    held = (item for method in methods for item in method.stored.items())
    return {node: shared[key] for node, (name, data) in held for key in _identities(name, data)[::-1] if key in shared}


def _identities(name: str, data: torch.Tensor) -> list[object]:
    kind = (data.shape, data.dtype)
    plain = type(data) is torch.Tensor and data.layout is torch.strided and data.numel() > 0
    return [(data.data_ptr(), data.stride(), kind), (name, kind)] if plain else [(name, kind)]


def find_constants(method: Captured, states: Mapping[fx.Node, Tensor], options: Options) -> dict[fx.Node, Any]:
    """What is known while compiling. A quantized weight is never expanded, so nothing after it is folded."""

    def keep(node: fx.Node) -> bool:
        return any(names_operator(choice, operator_name(node.target)) for choice in options.host_ops)

    graph, dequantize = method.module.graph, torch.ops.pumice.dequantize.default
    given = {node: data for node, (_, data) in method.stored.items() if node not in states}
    known = fold_constants(graph, given, lambda node: node.target is dequantize or keep(node))
    for node in graph.find_nodes(op="call_function", target=dequantize):
        if all(source in known for source in node.all_input_nodes):
            known[node] = QuantizedUse(adopt(*fx.map_arg(node.args, known.__getitem__)))
    return known


def lower(
    method: Captured,
    constants: Mapping[fx.Node, Any],
    states: Mapping[fx.Node, Tensor],
    builder: Builder,
    fixed: Mapping[str, int] | None = None,
) -> tuple[Graph, Signature]:
    """`fixed` gives some of the dynamic sizes one value, by name."""
    sizes = Sizes(method.ranges, fixed or {})
    boundary = Boundary(builder, sizes)
    interpreter = Interpreter(builder, sizes, boundary)
    values = interpreter.values
    with builder.installed():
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

    conditions = (*_assumptions(method, sizes), *builder.conditions)
    signature = Signature(
        method.name, method.arguments, tuple(inputs.values()), method.results, outputs, write_backs, conditions
    )
    return Graph(tuple(builder.nodes), updates, tuple(builder.notes)), signature


def _assumptions(method: Captured, sizes: Sizes) -> list[Condition]:
    """What export assumed of the sizes, apart from their not being 0 or 1, which it assumes only while tracing."""
    conditions = []
    for guard in dict.fromkeys(method.guards):
        holds = sizes.relation(guard)
        about_one = type(guard).__name__ == "Unequality" and {0, 1} & set(guard.args) and "Mod" not in str(guard)
        if holds is not None and not about_one and not known_le(1, holds):
            conditions.append(Condition(holds - 1, f"the model was exported for sizes with {guard}"))
    return conditions
