"""An exported program as the compiler takes it: one functional ATen graph, with its constants and state named."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pumice.errors import LoweringError
from pumice.frontend.aten.bodies import bodies_may_write
from pumice.frontend.aten.custom import following_rules
from pumice.frontend.aten.effects import drop_effect_tokens
from pumice.frontend.aten.expansions import expanded
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.predictions import corrected_predictions
from pumice.frontend.aten.recurrent import layers_kept_whole
from pumice.frontend.aten.shapes import SYMBOLIC, Exclusion, Guard, Point
from pumice.frontend.aten.trees import argument_tree, tree_of
from pumice.frontend.aten.writes import Writes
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
    guards: tuple[Guard, ...]
    exclusions: tuple[Exclusion, ...] = ()
    example: Point = field(default_factory=dict)  # The sizes that were traced.
    variants: tuple["Captured", ...] = ()  # For sizes that are excluded.
    strided: frozenset[fx.Node] = frozenset()  # The inputs that must have the strides that were traced.
    source: ExportedProgram | None = None
    is_copy: bool = False  # Its tensors are not the model's own, so their addresses say nothing.

    @property
    def returned(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The graph's results, the final values of the mutated inputs, and those of the mutated buffers."""
        groups: Any = self.module.graph.output_node().args[0]
        results, inputs, buffers = groups
        return list(results), list(inputs), list(buffers)


def capture(name: str, source: ExportedProgram, program: ExportedProgram, like: Captured | None = None) -> Captured:
    """Takes over `program`, the `source` made functional. A variant meets its caller `like` the general method."""
    graph, signature = program.graph, program.graph_signature
    nodes = {node.name: node for node in graph.find_nodes(op="placeholder")}

    stored, leaves = {}, []
    for spec in signature.input_specs:
        if spec.kind in _STORED:
            data = (
                program.state_dict[spec.target] if spec.target in program.state_dict else program.constants[spec.target]
            )
            stored[nodes[spec.arg.name]] = (spec.target, _held(spec.target, data))
        elif spec.kind is InputKind.USER_INPUT:
            leaves.append(spec.arg)
        elif spec.kind is not InputKind.TOKEN:
            raise LoweringError(f"{name} uses {spec.target}, a TorchScript object, which cannot be compiled.")
    literals = {i: leaf.value for i, leaf in enumerate(leaves) if isinstance(leaf, ConstantArgument)}
    if like and like.source:  # An integer may be fixed here, but is still an argument.
        general = [x.arg for x in like.source.graph_signature.input_specs if x.kind is InputKind.USER_INPUT]
        literals = {i: value for i, value in literals.items() if isinstance(general[i], ConstantArgument)}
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
    if like and like.source:
        results = _computed_like(results, like.source, graph)
    constants = {i: value for i, value in enumerate(results) if not isinstance(value, fx.Node)}
    computed = [value for value in results if isinstance(value, fx.Node)]
    output.args = ((computed, list(input_values.values()), list(buffer_values.values())),)
    drop_effect_tokens(graph)
    for alias in graph.find_nodes(op="call_function", target=aten.alias.default):
        alias.replace_all_uses_with(alias.args[0])
        graph.erase_node(alias)

    arguments = argument_tree(program.call_spec.in_spec, literals, _parameter_names(program))
    strided = Writes(source.graph_module).strides_that_matter()
    given = [x.arg.name for x in source.graph_signature.input_specs if x.kind is InputKind.USER_INPUT]
    method = Captured(
        name=name,
        module=program.graph_module,
        arguments=like.arguments if like else arguments,
        inputs=inputs,
        stored=stored,
        results=tree_of(program.call_spec.out_spec, constants),
        mutated_inputs=tuple(input_values),
        mutated_buffers=tuple(buffer_values),
        ranges={},
        guards=(),
        strided=frozenset(nodes[leaf.name] for leaf, old in zip(leaves, given, strict=True) if old in strided),
        source=source,
        is_copy=_holds_copies(source),
    )
    if like and (method.results, _result_types(method)) != (like.results, _result_types(like)):
        raise LoweringError(f"{name} returns other kinds of results than {like.name}.")
    return method


def functional(program: ExportedProgram, decompositions: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """The same program, changing nothing in place."""
    table = {**decompositions, aten.copy.default: _copy}
    with following_rules(table) as table, Writes(program.graph_module).made_safe(), _untied(program):
        try:
            with warnings.catch_warnings(), layers_kept_whole(), corrected_predictions():
                warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
                with suppress(Exception):  # PyTorch's own way then serves, or says what is wrong.
                    return expanded(program, table)
                with bodies_may_write():
                    decomposed: ExportedProgram = program.run_decompositions(table)
                return decomposed
        except Exception as error:
            raise LoweringError(f"PyTorch could not decompose the model. {type(error).__name__}: {error}") from error


@contextmanager
def _untied(program: ExportedProgram) -> Iterator[None]:
    """A graph knows a buffer by one of its names, but cannot be decomposed if it writes to one that has others."""
    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    buffers = {x.target: node for x, node in specs if x.kind is InputKind.BUFFER}
    tables = {name: program.state_dict if name in program.state_dict else program.constants for name in buffers}
    used = {id(tables[name][name]) for name, node in buffers.items() if node.users}
    spare = {name: tables[name][name] for name, x in buffers.items() if not x.users and id(tables[name][name]) in used}
    for name, data in spare.items():
        tables[name][name] = data.clone()
    try:
        yield
    finally:
        for name, data in spare.items():
            tables[name][name] = data


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """Export takes the last copy into a buffer to be its source, whatever shape and dtype that has."""
    alike = (source.dtype, source.dim()) == (target.dtype, target.dim())
    if alike and statically_known_true(sym_eq(tuple(source.shape), tuple(target.shape))):
        return NotImplemented
    leading = max(source.dim() - target.dim(), 0)
    source = source.reshape(source.shape[leading:]) if leading else source
    return aten.copy.default(target, source.to(target.dtype).expand(target.shape))


def _computed_like(results: list[Any], general: ExportedProgram, graph: fx.Graph) -> list[Any]:
    """A size that the general method returns is a constant where it is fixed, but is still a result."""

    def computed(number: Any) -> fx.Node:
        with graph.inserting_before(graph.output_node()):
            node = graph.call_function(operator.pos, (number,))
        node.meta["val"] = number
        return node

    specs = [x.arg for x in general.graph_signature.output_specs if x.kind is OutputKind.USER_OUTPUT]
    varying = {i for i, spec in enumerate(specs) if not isinstance(spec, ConstantArgument)}
    return [computed(x) if i in varying and isinstance(x, int | float) else x for i, x in enumerate(results)]


def _result_types(method: Captured) -> list[object]:
    examples = (node.meta["val"] for node in method.returned[0])
    return [x.node.pytype if isinstance(x, SYMBOLIC) else getattr(x, "dtype", type(x)) for x in examples]


def _holds_copies(program: ExportedProgram) -> bool:
    is_from_file = "treespec_namedtuple_fields" in program.graph_module.meta  # Only loading sets it.
    return is_from_file or any(not x.is_cpu for x in program.buffers())


def _held(name: str, data: Any) -> torch.Tensor:
    if data.is_meta:
        raise LoweringError(f"{name} is on the meta device and has no values. Load the model's weights first.")
    held: torch.Tensor = data.detach()
    return held if isinstance(data, torch.nn.Parameter) else held.cpu()  # Weights are fetched a piece at a time.


def _parameter_names(program: ExportedProgram) -> list[str]:
    """The names of the arguments that were given by position."""
    signature = program.module_call_graph[0].signature
    names = signature.forward_arg_names if signature else None
    return [name for name in names or () if name.isidentifier()][: program.call_spec.in_spec.child(0).num_children]
