"""A method that lowers whole passes through ExecuTorch as one operator.

So its blob is what `pumice.compile` makes of it, and it need not fit the Edge dialect, which has no complex arithmetic,
unrolls recurrent layers, and takes a dozen traces to reach.
"""

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from pumice.compiler import build_captured, capture_source
from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.shapes import expression, extents
from pumice.integrations.executorch.dialect import program_of
from pumice.lowering.core.sizes import bounds_of
from pumice.options import Options

_numbers = itertools.count()
_known: "weakref.WeakValueDictionary[int, Whole]" = weakref.WeakValueDictionary()


class Whole:
    """It lasts as long as a partitioner or a node holds it. An operator's arguments can only give its number."""

    def __init__(self, program: ExportedProgram, options: Options) -> None:
        """Raises `LoweringError` if any of it does not lower, or if it has an effect that such an operator cannot."""
        (method,) = capture_source(program, None, options, checked=False)
        self.source = program
        self._inputs = [node.meta["val"] for node in method.inputs]
        self._results = [node.meta["val"] for node in method.returned[0]]
        if method.mutated_inputs or not all(isinstance(x, torch.Tensor) for x in (*self._inputs, *self._results)):
            raise LoweringError("it changes an argument, or takes or gives a size")
        self.changed = {method.stored[node][0] for node in method.mutated_buffers}
        self.buffers = {name for node, (name, _) in method.stored.items() if node.users} | self.changed
        self.bundle = build_captured([method], options).bundle
        self.number = next(_numbers)
        _known[self.number] = self

    def __deepcopy__(self, memo: object) -> "Whole":
        return self

    @staticmethod
    def called_by(node: fx.Node) -> "Whole | None":
        return _known[node.args[1]] if node.target is METHOD else None  # type: ignore[index]

    def folded(self) -> ExportedProgram:
        """A program that is called as the source is, and holds nothing but the operator."""
        source, graph, inputs = self.source, fx.Graph(), []
        traced = (x.meta.get("val") for x in source.graph.nodes)
        with next((x.fake_mode for x in traced if isinstance(x, private.FakeTensor)), private.FakeTensorMode()):
            examples = [torch.zeros(1), *self._results]
        # ExecuTorch drops a call whose results go nowhere, so a method that returns no tensor writes one to a buffer.
        token = None if self._results else torch.zeros(1)
        if token is not None:
            graph.placeholder("pumice_token").meta |= {"val": examples[0], "et_init_buffer": True}
        for spec, node in zip(source.graph_signature.input_specs, source.graph.nodes, strict=False):
            if spec.kind is InputKind.USER_INPUT:
                given = graph.node_copy(node)
                inputs += [] if isinstance(spec.arg, ConstantArgument) else [given]
        call = graph.call_function(METHOD, (inputs, self.number))
        call.meta["val"] = examples

        def result(number: int) -> fx.Node:
            node = graph.call_function(operator.getitem, (call, number))
            node.meta["val"] = examples[number]
            return node

        numbers = itertools.count(1)
        results = [result(next(numbers)) if isinstance(x, fx.Node) else x for x in self._returned]
        graph.output(tuple(results if token is None else [result(0), *results]))
        signature = source.module_call_graph[0].signature
        return program_of(torch.nn.Module(), graph, source.range_constraints, signature, token)

    @property
    def _returned(self) -> list[Any]:
        values: Any = self.source.graph.output_node().args[0]
        specs = self.source.graph_signature.output_specs
        return [value for spec, value in zip(specs, values, strict=True) if spec.kind is OutputKind.USER_OUTPUT]

    @functools.cached_property
    def _module(self) -> Any:
        return copy.deepcopy(self.source.module()) if self.changed else self.source.module()

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """In PyTorch, as ExecuTorch runs any lowered module that is called from Python."""
        given, specs = iter(inputs), self.source.graph_signature.input_specs
        arguments = (x.arg for x in specs if x.kind is InputKind.USER_INPUT)
        leaves = [x.value if isinstance(x, ConstantArgument) else next(given) for x in arguments]
        args, kwargs = self.source.call_spec.in_spec.unflatten(leaves)
        results = self.source.call_spec.out_spec.flatten_up_to(self._module(*args, **kwargs))
        return [x.clone(memory_format=torch.contiguous_format) for x in results if isinstance(x, torch.Tensor)]

    def predict(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Results that have no data, for inputs of other sizes than were traced."""
        values: dict[Any, Any] = {}
        counted: dict[Any, Any] = {}  # The sizes that depend on data.
        for traced, given in zip(extents(self._inputs), extents(inputs), strict=True):
            shift, rest = expression(traced).as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol:
                values.setdefault(symbol, (given - int(shift)) // int(scale))

        def extent(traced: Any) -> Any:
            size = expression(traced)
            if not size.free_symbols:
                return int(size)
            if size.free_symbols <= values.keys():
                return private.sympy_interp(private.PythonReferenceAnalysis, values, size)
            if size not in counted:
                low, high = bounds_of(traced.node.shape_env.bound_sympy(size))
                counted[size] = torch.library.get_ctx().new_dynamic_size(min=max(low or 0, 0), max=high)
            return counted[size]

        return [torch.empty([*map(extent, x.shape)], dtype=x.dtype) for x in self._results]


@torch.library.custom_op("pumice_delegate::method", mutates_args=())
def _method(inputs: Sequence[torch.Tensor], number: int) -> list[torch.Tensor]:
    """The first result is a stand-in. ExecuTorch's verifier asks for its length, which would fix a dynamic size."""
    return [torch.zeros(1), *_known[number].run(inputs)]


@_method.register_fake
def _(inputs: Sequence[torch.Tensor], number: int) -> list[torch.Tensor]:
    return [torch.zeros(1), *_known[number].predict(inputs)]


METHOD = torch.ops.pumice_delegate.method.default
