"""Decomposes a program as `run_decompositions` does, but traces each kind of call once.

What an operator becomes depends only on its arguments' layouts and on its plain arguments. So the nodes that the first
such call left are copied for the others. Only memory that is written to needs PyTorch's functionalization to follow it
from node to node, and whatever touches that is traced every time.
"""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import traceback
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.likeness import Unusual, kind_of, layout
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.frontend.aten.writes import WRAPPERS, Writes

_OF_THE_CALL = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
_MUTATIONS = {InputKind.BUFFER: OutputKind.BUFFER_MUTATION, InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION}


def expanded(program: ExportedProgram, decompositions: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """The functional program. Raises `Unusual` for control flow, sizes that depend on data, effects and the like."""
    examples, mutable = _examples(program), Writes(program.graph_module).mutable
    mode = next((x.fake_mode for x in examples.values() if isinstance(x, private.FakeTensor)), None)
    if mode is None or mode.shape_env is None or mode.shape_env.deferred_runtime_asserts:
        raise Unusual("it has no tensors, or assertions about its sizes")
    _check_writes(program, examples, mutable)
    graph, mutations = fx.Graph(), []

    def trace() -> None:
        tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        scratch, tracer.graph = tracer.graph, graph
        try:
            mutations.extend(_Expansion(tracer, mutable).whole(program, examples))
        finally:
            tracer.graph = scratch

    composites, table = private.split_decompositions(dict(decompositions))
    with (
        mode,
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        private.override_composites(composites),
        private.ignore_backends(),
        private.exporting(),
        private.python_dispatcher(),
        private.FunctionalTensorMode(export=True),
        traceback.preserve_node_meta(),
        torch.no_grad(),
    ):
        proxy_tensor.make_fx(trace, table)()
    if mode.shape_env.deferred_runtime_asserts:
        raise Unusual("decomposing it asserts something about its sizes")
    graph.eliminate_dead_code()
    returned: Any = graph.output_node().args[0]
    specs = zip((*mutations, *program.graph_signature.output_specs), returned, strict=True)
    outputs = [replace(x, arg=replace(x.arg, name=getattr(value, "name", x.arg.name))) for x, value in specs]
    return private.with_graph(program, graph, outputs, _ranges(program, mode))


def _ranges(program: ExportedProgram, mode: Any) -> dict[Any, Any]:
    known = {**mode.shape_env.var_to_range, **program.range_constraints}
    symbols = dict.fromkeys((*program.range_constraints, *known))
    return {symbol: known[symbol] for symbol in symbols if symbol not in mode.shape_env.replacements}


def _examples(program: ExportedProgram) -> dict[fx.Node, Any]:
    """What each placeholder is traced with."""
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise Unusual("it is functional already")
    held, examples = {**program.state_dict, **program.constants}, {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        examples[node] = example = node.meta["val"]
        if spec.kind is not InputKind.USER_INPUT:
            data: Any = held.get(spec.target)
            is_plain = type(data) in (torch.Tensor, torch.nn.Parameter) or hasattr(data, "recipe")  # It is deferred.
            if not is_plain or not isinstance(example, private.FakeTensor):
                raise Unusual(f"{spec.target} is no plain tensor")
            if layout(data) != layout(example):
                examples[node] = example.fake_mode.from_tensor(data, static_shapes=True)
    return examples


def _check_writes(program: ExportedProgram, examples: Mapping[fx.Node, Any], mutable: set[fx.Node]) -> None:
    held, sharers = {**program.state_dict, **program.constants}, dict[int, list[fx.Node]]()
    for spec, (node, example) in zip(program.graph_signature.input_specs, examples.items(), strict=True):
        if node in mutable and spec.kind not in _MUTATIONS:
            raise Unusual(f"it writes to {spec.target}")
        if node.users and isinstance(example, torch.Tensor):
            tensor = example if spec.kind is InputKind.USER_INPUT else held[spec.target]
            sharers.setdefault(private.memory(tensor), []).append(node)
    if any(len(nodes) > 1 and not mutable.isdisjoint(nodes) for nodes in sharers.values()):
        raise Unusual("it writes to memory that two of its tensors share")


@dataclass(frozen=True)
class _Template:
    """What one call became."""

    arguments: Sequence[fx.Node]
    nodes: Sequence[fx.Node]  # Without those of sizes, which serve every call as they are.
    result: Any
    tensors: Sequence[torch.Tensor]  # The result's, as they were traced.
    shares: bool  # Whether one of those has an argument's memory.


class _Expansion:
    """A tensor is known by the node that makes it, or, if its memory is ever written to, as a functional tensor."""

    def __init__(self, tracer: Any, mutable: set[fx.Node]) -> None:
        self._tracer, self._graph, self._mutable = tracer, tracer.graph, mutable
        self._templates: dict[Hashable, _Template] = {}

    def whole(self, program: ExportedProgram, examples: Mapping[fx.Node, Any]) -> list[OutputSpec]:
        """Fills the graph, and says what its first results are the final values of."""
        specs = dict(zip(examples, program.graph_signature.input_specs, strict=True))
        inputs = {node: self._graph.node_copy(node) for node in examples}
        values: dict[fx.Node, Any] = {}
        for node, new in inputs.items():
            new.name, new.meta["val"] = node.name, examples[node]
            values[node] = new if isinstance(examples[node], torch.Tensor) else examples[node]
            if specs[node].kind is InputKind.USER_INPUT:  # So that sizes are read from the arguments.
                self._track(new, examples[node])
        written = {node: self._tensor(new) for node, new in inputs.items() if node in self._mutable}
        returned = self._run(program.graph_module, values | written, ())
        finals = {node: final for node, x in written.items() if (final := self._node(x)) is not inputs[node]}
        self._graph.output((*finals.values(), *map(self._node, returned)))
        mutations = []
        for node, final in finals.items():
            spec = specs[node]
            mutations.append(OutputSpec(_MUTATIONS[spec.kind], TensorArgument(final.name), spec.target or node.name))
            if spec.kind is InputKind.BUFFER and final.target is aten.copy.default:
                final.replace_all_uses_with(final.args[1])
        return mutations

    def _run(self, module: fx.GraphModule, values: dict[fx.Node, Any], wrappers: tuple[fx.Node, ...]) -> Any:
        for node in module.graph.nodes:
            if node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._call(node, args, kwargs, wrappers)
            elif node.op == "get_attr":
                values[node] = module.get_submodule(node.target)
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: fx.Node, args: Any, kwargs: Any, wrappers: tuple[fx.Node, ...]) -> Any:
        target: Any = node.target
        if getattr(target, "__name__", "") in WRAPPERS:
            at = next(i for i, x in enumerate(args) if isinstance(x, fx.GraphModule))
            given = zip(args[at].graph.find_nodes(op="placeholder"), args[at + 1 :], strict=True)
            with torch.autocast(*args[:at]) if _is_autocast(node) else contextlib.nullcontext():
                return self._run(args[at], dict(given), (*wrappers, node))
        if not _can_be_followed(target) or node.meta.get("unbacked_bindings"):
            raise Unusual(f"it calls {target}")
        result = args[0][args[1]] if target is operator.getitem else self._result(node, args, kwargs, wrappers)
        return _mapped(self._tensor, fx.Node, result) if node in self._mutable else result

    def _result(self, node: fx.Node, args: Any, kwargs: Any, wrappers: tuple[fx.Node, ...]) -> Any:
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        arguments = list(dict.fromkeys(x for x in leaves if isinstance(x, fx.Node)))

        def kind(x: Any) -> Any:
            return (arguments.index(x), layout(x.meta["val"])) if isinstance(x, fx.Node) else kind_of(x)

        if mutable := [x for x in leaves if isinstance(x, torch.Tensor)]:
            known = self._trace(node, arguments, args, kwargs, wrappers, keep=node in self._mutable)
            result = known.result
        else:
            casts = tuple(x.args[:3] for x in wrappers if _is_autocast(x))
            key: Any = (node.target, map_aggregate((args, tuple(kwargs.items())), kind), casts)
            if key in self._templates:
                known = self._templates[key]
                result = self._copy(known, arguments, node, wrappers)
            else:
                known = self._templates[key] = self._trace(node, arguments, args, kwargs, wrappers)
                result = known.result
        # Some operators give back an argument, or a view of it, though their schemas do not say so.
        parts = (x for x in node.users if x.target is operator.getitem)
        is_written = not self._mutable.isdisjoint((node, *parts))
        if (is_written and known.shares) or (node not in self._mutable and _shares(known.tensors, mutable)):
            raise Unusual(f"{node.target} shares memory that is written to")
        return result

    def _trace(
        self,
        node: fx.Node,
        arguments: Sequence[fx.Node],
        args: Any,
        kwargs: Any,
        wrappers: Sequence[fx.Node],
        keep: bool = False,
    ) -> _Template:
        """With `keep`, the result stays a functional tensor."""
        tensors = {x: self._tensor(x) for x in arguments}
        args, kwargs = _mapped(tensors.__getitem__, fx.Node, (args, kwargs))
        last = next(iter(reversed(self._graph.nodes)))
        with traceback.set_current_meta(node):
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            made = result if keep else _mapped(self._node, torch.Tensor, result)
        if any(self._node(tensor) is not x for x, tensor in tensors.items()):
            raise Unusual(f"{node.target} writes to an argument, though its schema does not say so")
        nodes = []
        while (last := last.next).op != "root":
            if last.op != "call_function" or isinstance(last.target, private.HigherOrderOperator):
                raise Unusual(f"{node.target} becomes {last.target}")
            examples = pytree.tree_leaves(last.meta.get("val"))
            if free_unbacked_symbols([x for x in examples if isinstance(x, (torch.Tensor, *SYMBOLIC))]):
                raise Unusual(f"{node.target} depends on data")
            if wrappers:
                last.meta["from_node"] = _sources(node, wrappers)
            if not isinstance(last.meta.get("val"), SYMBOLIC):
                nodes.append(last)
        results = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        return _Template(arguments, nodes, made, results, _shares(results, tensors.values()))

    def _copy(self, known: _Template, arguments: Sequence[fx.Node], node: fx.Node, wrappers: Sequence[fx.Node]) -> Any:
        copies = dict(zip(known.arguments, arguments, strict=True))
        own = {name: node.meta[name] for name in _OF_THE_CALL if name in node.meta}
        own["from_node"] = _sources(node, wrappers)

        def copied(x: fx.Node) -> fx.Node:
            return copies.get(x, x)

        for old in known.nodes:
            copies[old] = new = self._graph.call_function(old.target, *fx.map_arg((old.args, old.kwargs), copied))
            new.meta = {name: value for name, value in old.meta.items() if name not in _OF_THE_CALL} | own
        return _mapped(copied, fx.Node, known.result)

    def _track(self, node: fx.Node, example: Any) -> None:
        known = dict(node.meta)
        proxy_tensor.track_tensor_tree(example, fx.Proxy(node, self._tracer), constant=None, tracer=self._tracer)
        node.meta = known

    def _tensor(self, node: fx.Node) -> torch.Tensor:
        """A new tensor, which the tracer takes for the node's result."""
        example: Any = proxy_tensor.snapshot_fake(node.meta["val"])
        proxy_tensor.track_tensor(example, fx.Proxy(node, self._tracer), constant=None, tracer=self._tracer)
        tensor: torch.Tensor = private.FunctionalTensor.to_functional(example)
        return tensor

    def _node(self, value: Any) -> Any:
        """What stands for a value in the graph, at this point of it."""
        if isinstance(value, torch.Tensor):
            return proxy_tensor.get_proxy_slot(private.FunctionalTensor.from_functional(value), self._tracer).proxy.node
        if isinstance(value, SYMBOLIC):
            return proxy_tensor.get_proxy_slot(value, self._tracer).force().node
        return value


def _can_be_followed(target: Any) -> bool:
    """Beside operators and arithmetic, a graph may call what changes how the rest is traced, as `vmap` does."""
    if isinstance(target, private.OpOverload):
        return torch.Tag.inplace_view not in target.tags or target is aten.detach_.default
    return target.__module__ in ("_operator", "math", "builtins") or target.__name__.startswith("sym_")


def _mapped(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    return map_aggregate(tree, lambda x: function(x) if isinstance(x, kind) else x)


def _shares(some: Iterable[Any], others: Iterable[Any]) -> bool:
    """Of functional tensors."""
    return not {private.memory(x.elem) for x in some}.isdisjoint(private.memory(x.elem) for x in others)


def _sources(node: fx.Node, wrappers: Sequence[fx.Node]) -> list[traceback.NodeSource]:
    return [traceback.NodeSource(x) for x in (*wrappers, node)]


def _is_autocast(wrapper: fx.Node) -> bool:
    return wrapper.target is torch.ops.higher_order.wrap_with_autocast
