"""What to tell the user when a kernel finds a value too large for a half: whose it is, and what cures it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from pumice.frontend.aten.origins import spelled
from pumice.ir.control import with_inner
from pumice.ir.graph import Graph, Loops, MatMul, Node, Role, Tensor
from pumice.ir.magnitudes import bounded_results
from pumice.ir.scalar import loads
from pumice.ir.scalar_bounds import HALF, bounds
from pumice.kernels.launch import Site
from pumice.plan.model import Origin, Overflow

_MOST_MODULES = 8  # A longer cure names operators instead.


class Blame:
    """Reads methods as they were lowered, where each node is still one operator's."""

    def __init__(self, graph: Graph, kept: Sequence[object]) -> None:
        """`kept` is the `keep_fp32` that it is being compiled with."""
        self._graph, self._kept = graph, kept

    @staticmethod
    def together(methods: Sequence["Blame"]) -> "Blame":
        """What one method leaves in a state, another may read."""
        nodes = tuple(node for method in methods for node in with_inner(method._graph.nodes))
        return Blame(Graph(nodes, tuple(x for method in methods for x in method._graph.updates)), methods[0]._kept)

    def overflow(self, node: Node, site: Site) -> Overflow:
        """For a node after fusion."""
        made = site and self._results.get(site.origin or site.name)
        if made:
            culprit, products = self._culprits[made], self._reached[self._graph.writer[made].origins[0]]
        else:
            culprit = next((x for x in node.origins if x in self._products), node.origins[-1])
            products = set().union(*(self._reached[x] for x in node.origins))
        ordered = [x for x in self._products if x in products or x == culprit]
        modules = dict.fromkeys(x.module or x.op for x in ordered)
        names = modules if len(modules) <= _MOST_MODULES else (x.op for x in ordered)
        return Overflow(culprit, tuple(dict.fromkeys((*map(spelled, self._kept), *names))))

    @cached_property
    def _products(self) -> dict[Origin, None]:
        return {node.origins[0]: None for node in self._graph.nodes if isinstance(node, MatMul)}

    @cached_property
    def _results(self) -> dict[Origin | str, Tensor]:
        """Each operator's result, and each state's new value by the state's name."""
        results: dict[Origin | str, Tensor] = {x.origin: x for x in self._graph.writer if x.origin}
        return results | {state.name: new for state, new in self._graph.updates if new in self._graph.writer}

    @cached_property
    def _culprits(self) -> dict[Tensor, Origin]:
        """The operator that made a tensor large, which is not one that only hands values on, as an activation does."""
        graph, culprits = self._graph, dict[Tensor, Origin]()
        for node in graph.nodes:
            sources = (x.tensor for x in node.loads if x.tensor in culprits and x.dtype.is_float)
            source = max(sources, key=lambda x: graph.order[graph.writer[x]], default=None)
            hands_on = isinstance(node, Loops) and all(
                bounds(x.value, lambda _: HALF)[x.value].fits_half for x in node.stores
            )
            culprits |= dict.fromkeys(node.writes, culprits[source] if source and hands_on else node.origins[0])
        return culprits

    @cached_property
    def _reached(self) -> dict[Origin, set[Origin]]:
        """The products that an operator's values go into, before a norm or the like brings them back into range."""
        graph, bounded = self._graph, bounded_results(self._graph)
        later: dict[Tensor, set[Origin]] = defaultdict(set)
        for _ in range(1 + bool(graph.updates)):  # What goes into a state comes out of it in the next call.
            for state, new in graph.updates:
                later[new] |= later[state]
            for node in reversed(graph.nodes):
                onward = set[Origin]().union(*(later[x] for x in node.writes if x not in bounded))
                for tensor in node.reads:
                    if tensor.role is not Role.CONSTANT:
                        later[tensor] |= onward | (set(node.origins) if isinstance(node, MatMul) else set())
        reached: dict[Origin, set[Origin]] = defaultdict(set)
        for node in graph.nodes:
            # A product's large operand is also too large for the others that read it.
            involved = (*node.writes, *(load.tensor for load in loads(*node.operands)))
            reached[node.origins[0]].update(*(later[x] for x in involved))
        return reached
