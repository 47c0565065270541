"""An exported program as the compiler takes it: one functional ATen graph, with its constants and state named."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend.effects import drop_effect_tokens
from pumice.frontend.predictions import corrected_predictions
from pumice.frontend.recurrent import layers_kept_whole
from pumice.frontend.trees import argument_tree, tree_of
from pumice.plan.tree import Tree

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True)
class Captured:
    name: str
    module: fx.GraphModule
    arguments: Tree
    inputs: tuple[fx.Node, ...]
    stored: Mapping[fx.Node, tuple[str, torch.Tensor]]  # Each parameter and buffer, with its name.
    results: Tree
    mutated_inputs: tuple[fx.Node, ...]
    mutated_buffers: tuple[fx.Node, ...]
    ranges: Mapping[Any, tuple[int | None, int | None]]  # By SymPy symbol.
    guards: tuple[Any, ...]  # What export assumed of the sizes, as SymPy relations.

    @property
    def returned(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The graph's results, the final values of the mutated inputs, and those of the mutated buffers."""
        groups: Any = self.module.graph.output_node().args[0]
        results, inputs, buffers = groups
        return list(results), list(inputs), list(buffers)


def capture(
    name: str,
    program: ExportedProgram,
    decompositions: Mapping[OpOverload, Callable[..., Any]],
    dynamic_shapes: Any = None,
) -> Captured:
    guards = _guards(program)
    program = _decomposed(name, program, decompositions)
    graph, signature = program.graph, program.graph_signature
    nodes = {node.name: node for node in graph.find_nodes(op="placeholder")}

    stored, leaves = {}, []
    for spec in signature.input_specs:
        if spec.kind in _STORED:
            data = (
                program.state_dict[spec.target] if spec.target in program.state_dict else program.constants[spec.target]
            )
            stored[nodes[spec.arg.name]] = (spec.target, _on_host(spec.target, data))
        elif spec.kind is InputKind.USER_INPUT:
            leaves.append(spec.arg)
        elif spec.kind is not InputKind.TOKEN:
            raise LoweringError(f"{name} uses {spec.target}, a TorchScript object, which cannot be compiled.")
    literals = {i: leaf.value for i, leaf in enumerate(leaves) if isinstance(leaf, ConstantArgument)}
    inputs = tuple(nodes[leaf.name] for i, leaf in enumerate(leaves) if i not in literals)

    results, input_values, buffer_values = [], {}, {}
    by_target = {target: node for node, (target, _) in stored.items()}
    output = graph.output_node()
    for out, value in zip(signature.output_specs, output.args[0], strict=True):
        if out.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif out.kind is OutputKind.USER_INPUT_MUTATION:
            input_values[nodes[out.target]] = value
        elif out.target in by_target:
            buffer_values[by_target[out.target]] = value
    constants = {i: value for i, value in enumerate(results) if not isinstance(value, fx.Node)}
    computed = [value for value in results if isinstance(value, fx.Node)]
    output.args = ((computed, list(input_values.values()), list(buffer_values.values())),)
    drop_effect_tokens(graph)

    return Captured(
        name=name,
        module=program.graph_module,
        arguments=argument_tree(program.call_spec.in_spec, literals, _parameter_names(program)),
        inputs=inputs,
        stored=stored,
        results=tree_of(program.call_spec.out_spec, constants),
        mutated_inputs=tuple(input_values),
        mutated_buffers=tuple(buffer_values),
        ranges=_ranges(program, dynamic_shapes),
        guards=guards,
    )


def _decomposed(name: str, program: ExportedProgram, table: Mapping[OpOverload, Callable[..., Any]]) -> ExportedProgram:
    try:
        with warnings.catch_warnings(), layers_kept_whole(), corrected_predictions():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
            decomposed: ExportedProgram = program.run_decompositions(dict(table))
            return decomposed
    except Exception as error:
        raise LoweringError(f"PyTorch could not decompose {name}. {type(error).__name__}: {error}") from error


def _on_host(name: str, data: Any) -> torch.Tensor:
    if data.is_meta:
        raise LoweringError(f"{name} is on the meta device and has no values. Load the model's weights first.")
    on_host: torch.Tensor = data.detach().cpu()
    return on_host


def _parameter_names(program: ExportedProgram) -> list[str]:
    """The names of the arguments that were given by position."""
    signature = program.module_call_graph[0].signature
    names = signature.forward_arg_names if signature else None
    return [name for name in names or () if name.isidentifier()][: program.call_spec.in_spec.child(0).num_children]


def _ranges(program: ExportedProgram, dynamic_shapes: Any) -> dict[Any, tuple[int | None, int | None]]:
    """Export reports a least size of 2 where it only means that it did not trace 0 and 1, and itself accepts 1."""
    asked_for_two = any(getattr(dim, "min", None) == 2 for dim in pytree.tree_leaves(dynamic_shapes))
    ranges = {}
    for symbol, bounds in program.range_constraints.items():
        low, high = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
        ranges[symbol] = (1 if low == 2 and not asked_for_two else low), high
    return ranges


def _guards(program: ExportedProgram) -> tuple[Any, ...]:
    for node in program.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        for size in example.shape if isinstance(example, torch.Tensor) else (example,):
            if isinstance(size, torch.SymInt) and (environment := size.node.shape_env):
                return tuple(environment.replace(guard.expr) for guard in environment.guards)
    return ()
