"""Like calls are traced once and like nodes generated once, and nothing shows it but the time."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import pumice
from pumice import collecting, compiler
from pumice.frontend import capture
from pumice.frontend.aten import expansions
from pumice.frontend.aten.likeness import Unusual, layout
from pumice.frontend.aten.origins import origin_of
from pumice.frontend.export import traces
from pumice.frontend.tracing import repeats, tracer
from pumice.ir.forms import OncePerForm
from pumice.kernels import ranges
from pumice.options import Options

LENGTH = torch.export.Dim("length", min=2, max=16)


class Layer(nn.Module):
    def __init__(self, step, number):
        super().__init__()
        self.step, self.number = step, number
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("cache", torch.zeros(16, 8))

    def forward(self, x):
        return self.step(self, x)


def layers(step, count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(step, number) for number in range(count))).eval()


def attends(layer, x):
    layer.cache.index_copy_(0, torch.arange(x.shape[0]), layer.linear(x))
    return F.scaled_dot_product_attention(x[None], layer.cache[None], layer.cache[None])[0]


def writes_through_a_view(layer, x):
    y = layer.linear(x)
    before = y.sin()
    y.t()[1:3] += 1
    return before + y.sin()


def replaces_a_buffer(layer, x):
    y = x + layer.cache[0]
    layer.cache.copy_(layer.cache + 1)
    return y


def without_gradients(layer, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return layer.linear(x)


def in_and_out_of_autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16, enabled=layer.number == 1):
        return layer.linear(x).float()


def writes_to_its_argument_unsaid(layer, x):
    y = x + 1
    y.type_as(x).mul_(2)
    return y


def writes_to_one_of_several_unsaid(layer, x):
    y = x + 1
    torch.broadcast_tensors(y, x)[0].mul_(2)
    return y


def reads_a_view_unsaid(layer, x):
    y = x + 1
    view = torch.einsum("ij->ji", y)
    y.mul_(2)
    return view.t()


def transposes_in_place(layer, x):
    return (x + 1).t_().t()


USUAL = {
    "linear": lambda layer, x: F.layer_norm(F.gelu(layer.linear(x)), (8,)),
    "scaled by number": lambda layer, x: F.hardswish(x / (layer.number + 1)),
    "zeros of either sign": lambda layer, x: torch.copysign(x, (0.0, -0.0, 0.0)[layer.number]) + 1,
    "equal numbers of three types": lambda layer, x: x + ((x > 0) + (True, 1, 1.0)[layer.number]),
    "one argument twice": lambda layer, x: x * (layer.linear(x) if layer.number else x),
    "other strides": lambda layer, x: (x.t().contiguous().t() if layer.number else x).reshape(-1).view(-1, 8),
    "other offsets": lambda layer, x: x + layer.linear.weight[layer.number].as_strided((8,), (1,)),
    "several results": lambda layer, x: torch.cat(x.chunk(2, 1)[::-1], 1) + x.max(1, keepdim=True).values,
    "in place": lambda layer, x: layer.norm(layer.linear(x)).add_(x).relu_(),
    "an argument in place": lambda layer, x: x.mul_(2),
    "a cache": attends,
    "through a view": writes_through_a_view,
    "a buffer replaced": replaces_a_buffer,
}
WRAPPED = {"without gradients": without_gradients, "autocast": in_and_out_of_autocast}
UNUSUAL = {
    "an alias that is written": writes_to_its_argument_unsaid,
    "one of several aliases": writes_to_one_of_several_unsaid,
    "an alias of what is written": reads_a_view_unsaid,
    "a layout changed in place": transposes_in_place,
    "batch statistics": lambda layer, x: F.batch_norm(
        x, layer.norm.running_mean, layer.norm.running_var, training=True
    ),
    "vmap": lambda layer, x: torch.vmap(torch.dot)(x, x),
    "a size from data": lambda layer, x: x + x[x > 0].sum(),
}


@pytest.fixture(scope="module")
def table():
    return compiler.decompositions(Options())


@contextlib.contextmanager
def without_shortcuts():
    with (
        mock.patch.object(tracer, "annotating_once", contextlib.nullcontext),
        mock.patch.object(capture, "expanded", side_effect=Unusual),
        mock.patch.object(OncePerForm, "__call__", lambda self, *arguments: self._function(*arguments)),
    ):
        yield


def exported(step, dynamic=False, count=3):
    shapes = ({0: LENGTH},) if dynamic else None
    return traces(layers(step, count), (torch.randn(4, 8),), shapes)["forward"].program


def steps(program):
    """Each operator on tensors, with its arguments, the layout of its result, and where it came from."""
    names, found = {}, []
    for node in program.graph.nodes:
        example = node.meta.get("val")
        if node.op == "placeholder" or isinstance(example, torch.SymInt):
            names[node] = node.name if node.op == "placeholder" else str(example)
        else:
            names[node] = len(found)
            layout = (example.shape, example.stride(), example.dtype) if isinstance(example, torch.Tensor) else None
            arguments = torch.fx.map_arg((node.args, node.kwargs), lambda x: f"%{names[x]}")
            found.append(repr((node.target, arguments, layout, origin_of(node))))
    return found, [(spec.kind, spec.target) for spec in program.graph_signature.output_specs], program.range_constraints


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in USUAL), ("a cache", True), ("other strides", True)]
)
def test_the_graph_is_the_one_that_pytorch_makes(name, dynamic, table):
    program = exported(USUAL[name], dynamic)
    with mock.patch.object(type(program), "run_decompositions", side_effect=AssertionError("the long way")):
        quick = capture.functional(program, table)
    with without_shortcuts():
        assert steps(quick) == steps(capture.functional(program, table))


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_operator_has_its_own_line_and_module(name, table):
    model, x = layers(WRAPPED[name]), torch.randn(4, 8)
    program = expansions.expanded(traces(model, (x,), None)["forward"].program, table)
    products = [origin_of(node) for node in program.graph.nodes if node.args[1:] and "linear" in origin_of(node).module]
    assert {x.module for x in products} == {"0.linear", "1.linear", "2.linear"}
    weights = [program.state_dict[spec.target] for spec in program.graph_signature.input_specs[:-1]]
    torch.testing.assert_close(program.graph_module(*weights, x)[0], model(x))


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_cannot_be_followed_is_left_to_pytorch(name, table):
    with pytest.raises(Unusual):
        expansions.expanded(exported(UNUSUAL[name], count=1), table)


@pytest.mark.parametrize("name", ["a cache", "through a view"])
def test_export_notes_what_it_always_does(name):
    def notes():
        nodes = exported(USUAL[name], dynamic=True).graph.nodes
        return [(node.name, node.stack_trace, repr(node.meta.get("tensor_meta"))) for node in nodes]

    quick = notes()
    with without_shortcuts():
        assert quick == notes()
    assert any("test_repeats.py" in (stack or "") for _, stack, _ in quick)


@pytest.mark.parametrize("name", [*USUAL, *WRAPPED, "transposes"])
def test_a_repeated_call_is_predicted_as_pytorch_would(name):
    def exported():
        model = layers({**USUAL, **WRAPPED, "transposes": transposes_in_place}[name]).requires_grad_(False)
        (trace,) = traces(model, (torch.ones(4, 8),), ({0: torch.export.Dim.AUTO},)).values()
        graphs = (module.graph for module in trace.program.graph_module.modules())
        nodes = {x: n for n, x in enumerate(x for graph in graphs for x in graph.nodes)}
        examples = (pytree.tree_map_only(torch.Tensor, layout, x.meta.get("val")) for x in nodes)
        return str([(x.target, torch.fx.map_arg(x.args, nodes.get), origin_of(x)) for x in nodes]), str([*examples])

    with mock.patch.object(tracer, "predicting_once", contextlib.nullcontext):
        usual = exported()
    with mock.patch.object(repeats, "_repeated", wraps=repeats._repeated) as repeated:
        assert exported() == usual
    assert repeated.called or name != "linear"


def test_more_layers_trace_and_generate_no_more():
    def counts(count):
        with (
            mock.patch.object(ranges, "generate", wraps=ranges.generate) as generated,
            mock.patch.object(expansions, "_Template", wraps=expansions._Template) as traced,
        ):
            pumice.compile(layers(USUAL["linear"], count), (torch.randn(4, 8),), targets=["android"])
        return generated.call_count, traced.call_count

    assert (0, 0) < counts(3) == counts(7)


def encoder():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(3))).eval()


def large_in_one_layer():
    """Its like layers need unlike kernels, since only one can overflow a half."""
    model = layers(lambda layer, x: layer.linear(x.tanh() * layer.norm.weight), 4)
    nn.init.constant_(model[2].norm.weight, 1e5)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (encoder, {"dynamic_shapes": ({0: LENGTH},)}),
        (encoder, {"targets": ["android"], "storage": "texture", "precision": "fp16"}),
        (large_in_one_layer, {"precision": "fp16"}),
        (lambda: layers(attends), {}),
        (lambda: layers(lambda layer, x: layer.linear(x).cumsum(1).sort(1).values), {}),
    ],
)
def test_the_file_is_the_same(make, options, tmp_path):
    model, x, counts = make(), torch.randn(16, 8), []
    for name, way in (("quick", contextlib.nullcontext), ("long", without_shortcuts)):
        with way(), mock.patch.object(ranges, "generate", wraps=ranges.generate) as generated:
            pumice.compile(model, (x,), **{"targets": ["local"], **options}).save(tmp_path / f"{name}.pumice")
        counts.append(generated.call_count)
    assert 0 < counts[0] < counts[1]
    assert (tmp_path / "quick.pumice").read_bytes() == (tmp_path / "long.pumice").read_bytes()


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(KeyError), collecting.seldom(), collecting.seldom():
        assert gc.get_threshold() > before
        raise KeyError
    assert gc.get_threshold() == before
