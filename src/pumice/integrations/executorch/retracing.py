"""A part of a method, traced again by itself.

Its inputs may have any sizes that the method's arguments lead to, such as half of one, and a program can read only
plain symbols from its arguments. So each dynamic size gets a symbol of its own, and tracing finds how they are related.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import traceback

from pumice.frontend import private
from pumice.frontend.aten.shapes import evaluate, expression, symbols_of
from pumice.frontend.pte.recompose import recompose_safe_softmax
from pumice.frontend.tracing.tracer import Trace, Tracer
from pumice.integrations.executorch.dialect import in_aten
from pumice.lowering.core.sizes import bounds_of

_TYPICAL = 8  # For a size that depends on data.


class _Region(nn.Module):
    def __init__(self, edge: ExportedProgram) -> None:
        super().__init__()
        signature, held = edge.graph_signature, {**edge.state_dict, **edge.constants}
        self._held = {x.target: x.arg.name for x in signature.input_specs if x.kind is not InputKind.USER_INPUT}
        self._sources = [self._held.get(x.target) for x in signature.input_specs]
        self._targets = [self._held[x.target] for x in signature.output_specs if x.kind is OutputKind.BUFFER_MUTATION]
        for target, name in self._held.items():
            self.register_buffer(name, held[target].detach(), persistent=False)
        self.body = in_aten(edge.graph_module)
        recompose_safe_softmax(self.body)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        given = iter(inputs)
        with traceback.preserve_node_meta():  # Each operator keeps its source line and module.
            results = fx.Interpreter(self.body).run(*(getattr(self, x) if x else next(given) for x in self._sources))
        for name, final in zip(self._targets, results, strict=False):  # These come first.
            getattr(self, name).copy_(final)
        return tuple(results[len(self._targets) :])


def retraced(edge: ExportedProgram) -> Trace:
    specs = zip(edge.graph_signature.input_specs, edge.graph.find_nodes(op="placeholder"), strict=True)
    traced = [node.meta["val"] for spec, node in specs if spec.kind is InputKind.USER_INPUT]
    shapes = tuple(_declared(x, edge.range_constraints) for x in traced)
    return Tracer(_Region(edge).eval()).first(tuple(map(_example, traced)), (shapes,) if any(shapes) else None)


def _example(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        return torch.empty_permuted([*map(_example, traced.shape)], traced.dim_order(), dtype=traced.dtype).zero_()
    if not isinstance(traced, torch.SymInt):
        return traced
    size, known = expression(traced), traced.node.shape_env
    examples = known.backed_var_to_val if hasattr(known, "backed_var_to_val") else known.var_to_val

    def value(symbol: Any) -> int:
        low, high = bounds_of(known.var_to_range[symbol])
        typical = _TYPICAL if low is None else max(low, _TYPICAL)
        return int(examples.get(symbol, typical if high is None else min(typical, high)))

    return int(evaluate(size, {symbol: value(symbol) for symbol in symbols_of(size)}))


def _declared(traced: Any, ranges: Mapping[Any, Any]) -> Any:
    if isinstance(traced, torch.Tensor):
        return {axis: dim for axis, size in enumerate(traced.shape) if (dim := _declared(size, ranges))} or None
    if not isinstance(traced, torch.SymInt) or not (size := expression(traced)).free_symbols:
        return None
    known = {symbol: ranges.get(symbol) or traced.node.shape_env.var_to_range[symbol] for symbol in size.free_symbols}
    # Export reports a least size of 2 where it only means that it did not trace 1.
    known = {symbol: private.ValueRanges(1, x.upper) if x.lower == 2 else x for symbol, x in known.items()}
    low, high = bounds_of(private.bound_sympy(size, known))
    return Dim.AUTO(min=low and max(low, 0), max=high)
