"""The programs of one graph.

Dynamo makes an input of everything, weights too. Pumice wants those as constants, so a graph is compiled when it is
first called, and again when it meets other weights.
"""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.frontend import private
from pumice.frontend.aten.supplied import Seed
from pumice.frontend.capture import Captured
from pumice.frontend.dynamo.partition import Parts
from pumice.frontend.dynamo.source import copy_of, nodes_within
from pumice.frontend.weight_watch import WeightWatch
from pumice.plan.model import leaves
from pumice.plan.tree import positional_tree, tuple_tree
from pumice.runtime import Program, upload

_MOST_CHANGES = 2  # A weight that changes more often is sent with each call, like an activation.
_NO_SEED = torch.zeros(Seed.words, dtype=torch.int32, device="cpu")


@dataclass(frozen=True)
class _Instance:
    """The program for one set of weights."""

    watch: WeightWatch
    program: Program
    draws: bool


class Programs:
    """Called with the inputs of `parts.device`."""

    def __init__(self, parts: Parts, compile_captured: Callable[[Captured], Program], resident: bool = False) -> None:
        """If `resident`, the results stay on the device, as they do for any program that is given a tensor there."""
        self._module, self._compile = parts.device, compile_captured
        self._resident, self._seeded = resident, resident or _may_draw(parts.device)
        self._weights, self._settings = list(parts.weights), list(parts.settings)
        self._values: list[float] | None = None  # Of the settings.
        self._free = [at for at in range(len(_inputs(parts.device))) if at not in {*parts.weights, *parts.settings}]
        self._instances: dict[tuple[int, ...], _Instance] = {}  # Layers of one class may share a graph.
        self._changes: Counter[int] = Counter()
        self._lock = threading.RLock()

    def __call__(self, *given: Any) -> Any:
        with self._lock:
            instance = self._instance(given)
            arguments = [given[at] for at in self._free]
        if self._seeded:  # Where eager mode draws nothing, PyTorch's generator must not move.
            seed = _NO_SEED.new_empty(Seed.words).random_() if instance.draws else _NO_SEED
            arguments.append(upload(seed, instance.program.device) if self._resident else seed)
        return instance.program(*arguments)

    def forget(self) -> None:
        """Frees the programs. A later call compiles again."""
        with self._lock:
            self._instances.clear()

    def _instance(self, given: Sequence[Any]) -> _Instance:
        values = [given[at] for at in self._settings]
        if self._values is not None and values != self._values:
            self._release({at for at, value in zip(self._settings, self._values, strict=True) if given[at] != value})
            return self._instance(given)
        weights = [given[at] for at in self._weights]
        key = tuple(map(id, weights))
        if instance := self._instances.get(key):
            if not (changed := instance.watch.changed(weights)):
                return instance
            del self._instances[key], instance
            self._changes.update(self._weights[number] for number in changed)
            if restless := {at for at in self._weights if self._changes[at] > _MOST_CHANGES}:
                self._release(restless)
                return self._instance(given)
        # Dynamo has traced what a subclass or a mode adds, so only the data is left to use.
        with private.DisableTorchFunctionSubclass(), private.disable_current_modes():
            watch = WeightWatch(weights, lambda: self._instances.pop(key, None))
            program = self._compile(self._captured(given))
        (method,) = program.plan.methods
        draws = self._seeded and any(method.inputs[-1] in stage.inputs for stage in leaves(method.stages))
        self._values, self._instances[key] = values, _Instance(watch, program, draws)
        return self._instances[key]

    def _release(self, positions: set[int]) -> None:
        """Sends these inputs with each call from now on."""
        self._weights = [at for at in self._weights if at not in positions]
        self._settings = [at for at in self._settings if at not in positions]
        self._free = sorted({*self._free, *positions})
        self._values = None
        self._instances.clear()

    def _captured(self, given: Sequence[Any]) -> Captured:
        module = copy_of(self._module)
        graph, nodes = module.graph, _inputs(module)
        stored = {nodes[at]: given[at].detach() for at in self._weights}
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(constant := operator.attrgetter(node.target)(module), torch.Tensor):
                stored[node] = constant.detach()
        for at in self._settings:
            nodes[at].replace_all_uses_with(given[at])
        inputs = [nodes[at] for at in self._free]
        if self._seeded:
            with graph.inserting_before(next(iter(graph.nodes))):
                inputs.append(graph.placeholder("seed"))
            inputs[-1].meta["val"] = Seed()
        return Captured(
            name="forward",
            module=module,
            arguments=positional_tree(len(inputs)),
            inputs=tuple(inputs),
            stored={node: (node.name, data) for node, data in stored.items()},
            results=tuple_tree(len(graph.output_node().args[0][0])),  # type: ignore[arg-type,index]
            mutated_inputs=(),
            mutated_buffers=(),
            ranges={},  # Dynamo's guards hold the sizes to what it assumed.
            guards=(),
        )


def _inputs(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _may_draw(module: fx.GraphModule) -> bool:
    return any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes_within(module))
