"""Dynamo's graph, and what Dynamo learnt of its arguments and results."""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from pumice.frontend import private
from pumice.frontend.aten.writes import hint


def example_of(node: object) -> Any:
    """The fake value of one of Dynamo's nodes, as it is when the graph ends."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def storage_of(x: object) -> StorageWeakRef | None:
    """Equal for tensors that share memory, be they real or fake. None for what has no memory of its own."""
    if isinstance(x, torch.Tensor) and x.layout is torch.strided and not private.is_wrapper(x):
        return StorageWeakRef(x.untyped_storage())
    return None


def whole_of(x: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself."""
    return x if (base := private.base(x)) is None else base


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Unlike `copy.deepcopy`, this shares the tensors, fake and real."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def nodes_within(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Also those of branches and the bodies of loops."""
    return (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)


class Source:
    """The graph has two additions, both at the end.

    The tensors that Dynamo left as its attributes become further arguments, `attributes`. And it leaves alone the
    shapes and strides of the arguments `reshaped`: a further result for each shows what they should become.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        given = module.graph.find_nodes(op="placeholder")
        self.module = copy_of(module)
        self.attributes = _lift_attributes(self.module)
        self.examples = (*examples, *self.attributes)
        self.inputs = [example_of(node) for node in self.module.graph.find_nodes(op="placeholder")]
        self.reshaped = [at for at, x in enumerate(self.inputs) if _geometry(x) != _geometry(self.examples[at])]
        _return_aliases(self.module, self.reshaped)
        self.results = [example_of(node) for node in self.module.graph.output_node().args[0]]  # type: ignore[union-attr]
        self._owners = Counter(map(storage_of, (*self.inputs, *self.results)))
        _describe(self.module.graph)

        self.weights = {at for at, x in enumerate(self.examples) if isinstance(x, nn.Parameter) or private.is_static(x)}
        # Dynamo passes the floats that have changed. With `dynamic=True` it passes all, though a module's seldom do.
        hasty = not private.dynamo_config.assume_static_by_default
        self.settings = {at for at, node in enumerate(given) if hasty and private.is_of_module(node)}

    def shares_memory(self, example: torch.Tensor) -> bool:
        """Whether one of `inputs` or `results` does, with any other."""
        return self._owners[storage_of(example)] > 1


def _lift_attributes(module: fx.GraphModule) -> tuple[torch.Tensor, ...]:
    graph, lifted = module.graph, {}
    first = next(node for node in graph.nodes if node.op != "placeholder").prev
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := operator.attrgetter(node.target)(module), torch.Tensor):
            if tensor not in lifted:
                with graph.inserting_after(first):
                    first = lifted[tensor] = graph.placeholder(f"{node.name}_lifted")
                first.meta = node.meta
            node.replace_all_uses_with(lifted[tensor])
            graph.erase_node(node)
    return tuple(lifted)


def _geometry(x: Any) -> list[int] | None:
    return list(map(hint, (*x.shape, *x.stride(), x.storage_offset()))) if storage_of(x) else None


def _return_aliases(module: fx.GraphModule, positions: Sequence[int]) -> None:
    """AOTAutograd would move such an argument to the start of its storage, and part it from its views."""
    graph, nodes = module.graph, module.graph.find_nodes(op="placeholder")
    for at in positions:
        with graph.inserting_after(nodes[-1]):
            alias = graph.call_method("view_as", (nodes[at], nodes[at]))
        nodes[at].replace_all_uses_with(alias, lambda user: user is not alias)  # noqa: B023
        alias.meta["example_value"] = example_of(nodes[at])
        graph.output_node().args = ((*graph.output_node().args[0], alias),)  # type: ignore[misc]


def _describe(graph: fx.Graph) -> None:
    """Notes on each node what decides its precision. AOTAutograd copies that to the operators that it makes of it."""
    autocasts = 0
    for node in graph.nodes:
        autocasts += (node.target is private.enter_autocast) - (node.target is private.exit_autocast)
        if autocasts:
            node.meta["custom"] = {**node.meta.get("custom", {}), "within_autocast": True}
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {key: (_module_name(path), kind) for key, (path, kind) in stack.items()}


def _module_name(path: str) -> str:
    """Dynamo's `L['self'].layers[0].fc` as `layers.0.fc`, which is how `keep_fp32` names a module."""
    return ".".join(part for part in re.findall(r"\w+", re.sub(r"^[LG]\['\w+'\]", "", path)) if part != "_modules")
