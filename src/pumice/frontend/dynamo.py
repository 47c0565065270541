"""The backend of `torch.compile(model, backend="pumice")`.

Dynamo hands over a graph whose inputs are everything: activations, weights, sizes and floats. Pumice wants weights
as constants, so a graph is compiled when it is first called, and again when it meets other weights.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

import pumice
from pumice.errors import InputError, LoweringError, PumiceError
from pumice.frontend.aliasing import Aliases
from pumice.frontend.weight_watch import WeightWatch

_MOST_PROGRAMS = 8  # For one graph and one set of weights.
_MOST_CHANGES = 2  # A weight that changes more often is sent with each call, like an activation.


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` are those of `pumice.compile`. PyTorch's "max-autotune" modes mean `tune=True`."""
    tuning = {"tune": True} if mode and mode.startswith("max-autotune") else {}
    return CompiledGraph(graph, example_inputs, {**tuning, **(options or {})}).__call__


def _fake(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_weight(node: fx.Node, example: object) -> bool:
    static = isinstance(example, nn.Parameter) or getattr(example, "_dynamo_static_input_type", None)
    # What the graph mutates stays an argument, so that the module's own tensor shows the change.
    return bool(static) and _fake(node)._version == 0


def _is_float(node: fx.Node) -> bool:
    """Dynamo passes a Python float that varies as a tensor, which the graph only calls `item` on."""
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return wrapped and all(user.target == "item" for user in node.users)


@dataclass
class _Float:
    value: float

    def item(self) -> float:
        return self.value


class _Closure(nn.Module):
    """A Dynamo graph with its weights and floats filled in. It takes the arguments at the positions `free`."""

    def __init__(self, owner: "CompiledGraph", arguments: Sequence[Any], weights: Sequence[int], free: Sequence[int]):
        super().__init__()
        self.traced, self.extents, self.free = owner.graph, owner.extents, free
        self.count = len(arguments)
        self.floats = {at: _Float(arguments[at].item()) for at in owner.floats}
        self.weights = {at: f"weight{at}" for at in weights}
        for at, name in self.weights.items():
            self.register_parameter(name, nn.Parameter(arguments[at].detach(), requires_grad=False))

    def forward(self, *given: Any) -> Any:
        known: dict[int, Any] = dict(zip(self.free, given, strict=True)) | self.floats
        known |= {at: getattr(self, name) for at, name in self.weights.items()}
        known |= {at: known[tensor].shape[dim] for at, (tensor, dim) in self.extents.items()}
        with fx.traceback.preserve_node_meta():  # Keeps the user's source lines.
            return fx.Interpreter(self.traced).run(*(known.get(at) for at in range(self.count)))


@dataclass
class _Instance:
    """The programs for one set of weights, the most recently used last, each with what it was compiled for."""

    watch: WeightWatch
    programs: list[tuple[tuple[float, ...], tuple[Any, ...], Any]] = field(default_factory=list)


class CompiledGraph:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.graph, self._options = graph, options
        self._inputs = graph.graph.find_nodes(op="placeholder")
        self._results = [_fake(node) for node in graph.graph.find_nodes(op="output")[0].args[0]]
        fakes = [_fake(node) for node in self._inputs]
        self._aliases = Aliases(fakes, self._results)
        self._weights = [at for at, node in enumerate(self._inputs) if _is_weight(node, examples[at])]
        self.floats = [at for at, node in enumerate(self._inputs) if _is_float(node)]
        tensors = [at for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor) and at not in self.floats]
        dims = {str(n): (at, d) for at in tensors for d, n in enumerate(fakes[at].shape) if isinstance(n, torch.SymInt)}
        sizes = [at for at, fake in enumerate(fakes) if isinstance(fake, torch.SymInt) and self._inputs[at].users]
        self.extents = {at: dims[str(fakes[at])] for at in sizes if str(fakes[at]) in dims}
        self._free = [at for at in sorted(tensors + sizes) if at not in self._weights and at not in self.extents]
        self._instances: dict[tuple[int, ...], _Instance] = {}  # Layers of one class may share a graph.
        self._changes: Counter[int] = Counter()
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        with self._lock, torch.no_grad():
            results = self._aliases.restore(arguments, list(self._run(arguments)))
        if wanted := [at for at, fake in enumerate(self._results) if getattr(fake, "requires_grad", False)]:
            sources = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
            for at in wanted:
                results[at] = _NoGradient.apply([results[at]], *sources)  # type: ignore[no-untyped-call]
        return tuple(results)

    def _run(self, arguments: Sequence[Any]) -> Any:
        programs = self._instance(arguments).programs
        free = [arguments[at] for at in self._free]
        floats = tuple(arguments[at].item() for at in self.floats)
        sizes = tuple(getattr(x, "shape", x) for x in free)
        for number, (its_floats, its_sizes, program) in reversed(list(enumerate(programs))):
            if its_floats != floats:
                continue
            try:
                results = program(*free)
            except InputError:  # Export may have assumed more about the sizes than Dynamo guards.
                if its_sizes == sizes:
                    raise
            else:
                programs.append(programs.pop(number))
                return results
        program = pumice.compile(self._export(arguments), **self._options)
        programs[:] = [*programs[1 - _MOST_PROGRAMS :], (floats, sizes, program)]
        return program(*free)

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        weights = [arguments[at] for at in self._weights]
        key = tuple(map(id, weights))
        if instance := self._instances.get(key):
            if not (changed := instance.watch.changed(weights)):
                return instance
            self._changes.update(self._weights[number] for number in changed)
            if restless := {at for at in self._weights if self._changes[at] > _MOST_CHANGES}:
                self._weights = [at for at in self._weights if at not in restless]
                self._free = sorted({*self._free, *restless})
                self._instances.clear()
                return self._instance(arguments)
        self._instances[key] = _Instance(WeightWatch(weights, lambda: self._instances.pop(key, None)))
        return self._instances[key]

    def _export(self, arguments: Sequence[Any]) -> ExportedProgram:
        if devices := {str(x.device) for x in arguments if isinstance(x, torch.Tensor)} - {"cpu"}:
            raise LoweringError(f"The model has tensors on {min(devices)}. Pumice does its own transfers: call .cpu().")
        given = [x.detach() if isinstance(x, torch.Tensor) else x for x in (arguments[at] for at in self._free)]
        dynamic = tuple(_dynamic_dims(_fake(self._inputs[at])) for at in self._free)
        closure = _Closure(self, arguments, self._weights, self._free).eval()
        exported = torch.export.export(closure, tuple(given), dynamic_shapes=(dynamic,) if any(dynamic) else None)
        for node in exported.graph.nodes:
            if __file__ in (node.meta.get("stack_trace") or ""):  # The model has no line of its own for it.
                del node.meta["stack_trace"]
            for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
                node.meta["nn_module_stack"][key] = _module_name(path), kind
        return exported


def _module_name(path: str) -> str:
    """Dynamo's `L['self'].layers[0].fc` as `layers.0.fc`, which is how `keep_fp32` and `host_ops` name a module."""
    return ".".join(part for part in re.findall(r"\w+", re.sub(r"^[LG]\['\w+'\]", "", path)) if part != "_modules")


def _dynamic_dims(fake: Any) -> Any:
    if isinstance(fake, torch.SymInt):
        return Dim.AUTO
    return {dim: Dim.AUTO for dim, extent in enumerate(fake.shape) if isinstance(extent, torch.SymInt)} or None


class _NoGradient(torch.autograd.Function):
    """Makes a result look as it would in eager mode, so that only an actual backward pass fails."""

    @staticmethod
    def forward(context: Any, result: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise PumiceError(
            "Pumice runs inference only, so its results have no gradients. Train with another backend, or call "
            ".detach() on the result if the gradient need not pass through the compiled model."
        )
