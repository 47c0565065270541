"""On a release of PyTorch that drops a private name, the case of that name fails."""

import inspect
import warnings

import pytest
import torch

import pumice
from pumice.frontend import private

aten = torch.ops.aten


def seen_by_dynamo(fact):
    """`fact(placeholder, example)` for a layer's weight and for its input."""
    found = {}

    def backend(graph, examples):
        for node, x in zip(graph.graph.find_nodes(op="placeholder"), examples, strict=True):
            found[x.dim()] = fact(node, x)
        return graph

    torch.compile(torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)), backend=backend)(torch.ones(1))
    return found[2], found[1]


def replaces_tensors():
    layer = torch.nn.Linear(1, 1)
    del layer.bias
    layer.bias = torch.ones(1)
    program = torch.export.export(layer, (torch.ones(1),))
    private.replace_tensors(program, {"weight": torch.nn.Parameter(torch.ones(1, 1)), "bias": torch.tensor([3.0])})
    return program.module()(torch.ones(1)).item() == 4


def takes_a_graph():
    relu, tanh = (torch.export.export(x, (torch.ones(1),)) for x in (torch.nn.ReLU(), torch.nn.Tanh()))
    program = private.with_graph(relu, tanh.graph, tanh.graph_signature.output_specs, {"n": 1})
    return (program.graph, program.graph_signature, program.range_constraints) == (
        tanh.graph,
        tanh.graph_signature,
        {"n": 1},
    )


def remembers_a_size():
    dims = ({1: torch.export.Dim.AUTO},)
    program = torch.export.export(torch.nn.Linear(3, 1), (torch.ones(2, 3),), dynamic_shapes=dims)
    size = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[1]
    return size.node.expr == 3 and private.first_expression(size).is_Symbol


def finds_an_operator():
    definition = torch.library.custom_op("probed::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    return private.operator_of(definition) is torch.ops.probed.same.default


def renames():
    private.rename(node := torch.fx.Graph().placeholder("x"), "y")
    return node.name == "y"


def numbers_derivatives():
    x, seen, number = torch.ones(1, requires_grad=True), [], private.next_derivative()
    (y := x * 2).grad_fn.register_hook(lambda *_: seen.append(private.running_derivative()))
    y.backward()
    return seen == [number] and private.running_derivative() is None


def hooked():
    (x := torch.ones(1, requires_grad=True)).register_hook(abs)
    x.register_post_accumulate_grad_hook(print)
    return x


def finds_hooks():
    (optimizer := torch.optim.SGD([torch.ones(1)])).register_step_pre_hook(print)
    return private.step_hooks(optimizer) == [print]


def quiets_a_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD([torch.ones(1)]), 1)
    private.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        return scheduler.step() is None


# What shows that each of the module's functions works.
PROBES = {
    "schema": lambda: private.schema(aten.add_.Tensor).is_mutable,
    "operator_of": finds_an_operator,
    "forget_dispatch": lambda: private.forget_dispatch(aten.lstm.input) is None,
    "version": lambda: private.version(torch.zeros(1).add_(1)) == 1,
    "base": lambda: private.base((x := torch.zeros(2))[1:]) is x,
    "first_expression": remembers_a_size,
    "is_erased": lambda: not private.is_erased(torch.fx.Graph().placeholder("x")),
    "replace_tensors": replaces_tensors,
    "memory": lambda: private.memory(x := torch.zeros(2)) == private.memory(x[1:]) != private.memory(x + 1),
    "rename": renames,
    "running_derivative": numbers_derivatives,
    "next_derivative": numbers_derivatives,
    "gradient_hooks": lambda: private.gradient_hooks(hooked()) == [abs],
    "accumulation_hooks": lambda: private.accumulation_hooks(hooked()) == [print],
    "step_hooks": finds_hooks,
    "mark_stepped": quiets_a_scheduler,
    "with_graph": takes_a_graph,
    "in_dual_level": lambda: not private.in_dual_level(),
    "is_static": lambda: seen_by_dynamo(lambda _, x: private.is_static(x)) == (True, False),
    "is_of_module": lambda: seen_by_dynamo(lambda node, _: private.is_of_module(node)) == (True, False),
    "guards_code": lambda: private.guards_code(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))) == [],
}
FUNCTIONS = [
    name
    for name, found in vars(private).items()
    if inspect.isfunction(found) and found.__module__ == private.__name__ and not name.startswith("_")
]


@pytest.mark.parametrize("name", private.NAMES)
def test_name(name):
    assert getattr(private, name) is not None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_attribute(name):
    assert PROBES[name]()


@pytest.mark.parametrize("place", ["torch._C:gone", "torch._gone:name"])
def test_a_name_that_is_gone_is_said(place, monkeypatch):
    monkeypatch.setitem(private.NAMES, "gone", place)
    with pytest.raises(pumice.LoweringError, match=f"needs {place.replace(':', '.')}, which PyTorch"):
        private.gone  # noqa: B018
