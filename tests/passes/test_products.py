"""Products that are merged with their siblings, or cut along their depth."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pumice
from pumice.vulkan import open_device
from tests.support import assert_matches, check, kernels
from tests.targets import shrunken


class Layers(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.layers)


def gated_and_kept(x, gate, value):
    opening = F.silu(gate(x))
    return opening * value(x), opening


SIBLINGS = {
    "three widths": (lambda x, q, k, v: (q(x) * 0.5, k(x).relu(), v(x)), [(32, 40), (32, 8), (32, 16)], 1),
    "gated": (lambda x, gate, value: F.silu(gate(x)) * value(x), [(32, 40)] * 2, 1),
    "gate is needed too": (gated_and_kept, [(32, 40)] * 2, 2),
    "gate is read elsewhere": (lambda x, gate, value: gate(x).flip(-1) * value(x), [(32, 40)] * 2, 2),
    "equal weights": (lambda x, a: (a(x), F.linear(x, a.weight.clone()).relu()), [(32, 16)], 1),
    "odd width": (lambda x, a, b: (a(x), b(x)), [(32, 7), (32, 16)], 2),
    "other operand": (lambda x, a, b: (a(x), b(x.flip(0))), [(32, 16)] * 2, 2),
    "one after another": (lambda x, a, b: b(a(x)), [(32, 32)] * 2, 2),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_siblings(name):
    function, shapes, products = SIBLINGS[name]
    assert kernels(check(Layers(function, *shapes), torch.randn(19, 32))) == ["matmul"] * products


@pytest.mark.parametrize("name", ["three widths", "gated"])
def test_siblings_in_half_precision_with_any_number_of_rows(name):
    function, shapes, _ = SIBLINGS[name]
    options = {"dynamic_shapes": ({0: torch.export.Dim("rows", max=99)},), "precision": "fp16"}
    program = check(Layers(function, *shapes), torch.randn(19, 32), more_inputs=[(torch.randn(70, 32),)], **options)
    assert kernels(program).count("matmul") == 1


def test_merged_weights_are_stored_once():
    function, shapes, _ = SIBLINGS["three widths"]
    model, x = Layers(function, *shapes).eval(), torch.randn(19, 32)
    methods = {"many": torch.export.export(model, (x,)), "one": torch.export.export(model, (x[:1],))}
    program = pumice.compile(methods)
    assert_matches(program.method("many")(x), model(x))
    assert_matches(program.method("one")(x[:1]), model(x[:1]))
    assert sum(len(block.contents) for block in program.plan.weights) == 6


def test_merged_weights_are_stored_once_where_a_buffer_fills_up():
    model = nn.Sequential(*(Layers(SIBLINGS["gated"][0], (32, 32), (32, 32)) for _ in range(4)))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    program = check(model, torch.randn(19, 32), targets=shrunken(allocation=14 << 10))
    assert sum(len(block.contents) for block in program.plan.weights) == 16


def residual_and_norm(x, layer):
    stream = layer(x) + x[:, :32]
    return F.layer_norm(stream, (32,)), stream.sum(0)


DEEP = {
    "norm adds the parts": (lambda x, layer: F.layer_norm(layer(x) + x[:, :32], (32,)), ["matmul", "reduce"]),
    "norm keeps the sums for others": (residual_and_norm, ["matmul", "reduce", "reduce"]),
    "no norm": (lambda x, layer: layer(x).relu(), ["matmul", "pointwise"]),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_product_is_split_for_a_large_device(name):
    function, expected = DEEP[name]
    target = dataclasses.replace(open_device().target, software=False, cores=100)
    program = check(Layers(function, (3072, 32)), torch.randn(20, 3072), targets=[target], atol=1e-4)
    assert kernels(program) == expected
    (segment,) = program.plan.methods[0].stages
    assert segment.dispatches[0].windows[-1].size > 20 * 32 * 4


def test_a_deep_product_that_was_cut_by_rows():
    target = dataclasses.replace(shrunken(buffer_range=1 << 18)[0], software=False, cores=100)
    model = Layers(lambda x, layer: F.layer_norm(layer(x), (16,)), (2048, 16))
    check(model, torch.randn(40, 2048), targets=[target], atol=1e-4)


def test_split_sums_that_look_each_other_up():
    def model(x, layer):
        y = layer(x)
        grid = y.sign()[None, :, :, None].expand(1, 20, 32, 2) / 3
        return F.grid_sample(y[None, None], grid, "nearest", align_corners=False)

    target = dataclasses.replace(open_device().target, software=False, cores=100)
    check(Layers(model, (3072, 32)), torch.randn(20, 3072), targets=[target], atol=1e-4)


GATHERED = {
    "reflected": (lambda x, layer: layer(F.pad(x[:, :380], (10, 10), "reflect")), 400, "fp32", 1),
    "odd depth": (lambda x, layer: layer(x.flatten()[: 59 * 201].view(59, 201)), 201, "fp16", 1),
    "plain": (lambda x, layer: layer(x), 400, "fp32", 0),
}


@pytest.mark.parametrize("name", GATHERED)
def test_an_operand_that_is_gathered_often_is_written_out(name):
    function, depth, precision, writers = GATHERED[name]
    target = dataclasses.replace(open_device().target, software=False, cores=1)
    program = check(Layers(function, (depth, 256)), torch.randn(40, 400), targets=[target], precision=precision)
    assert kernels(program) == ["pointwise"] * writers + ["matmul"]


def rotated(y, half=8):
    heads = y.unflatten(-1, (-1, 2 * half))
    angles = torch.arange(len(y))[:, None, None] * torch.arange(2 * half) / 9
    return heads * angles.cos() + torch.cat([-heads[..., half:], heads[..., :half]], -1) * angles.sin()


ROTATIONS = {
    "queries, keys and values": (lambda x, q, k, v: (rotated(q(x)), rotated(k(x)), v(x)), (64, 32, 32), 2),
    "a gate in its own columns": (lambda x, q: F.glu(q(x)), (48,), 1),
    "a gate for each head": (lambda x, q: F.glu(q(x).unflatten(1, (3, 16))), (48,), 1),
    "stored transposed": (lambda x, q: rotated(q(x)).flatten(1).T, (32,), 1),
    "halves that are no whole vector": (lambda x, q: rotated(q(x), 3), (24,), 2),
    "read by another too": (lambda x, q: (rotated(y := q(x)), y.sum(0)), (32,), 3),
    "rolled along a whole row": (lambda x, q: (y := q(x)) + y.roll(8, -1), (32,), 2),
    "shifted past the head": (lambda x, q: (y := q(x)) + F.pad(y[:, 8:], (0, 8)), (32,), 2),
}


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotary_embedding_is_an_epilogue(name, precision):
    function, widths, dispatches = ROTATIONS[name]
    model = Layers(function, *((32, width) for width in widths))
    assert len(kernels(check(model, torch.randn(19, 32), precision=precision))) == dispatches


def test_a_convolution_whose_halves_change_places():
    convolution = nn.Conv2d(4, 8, 3).requires_grad_(False)
    program = check(lambda x: torch.cat(convolution(x).chunk(2, 1)[::-1], 1), torch.randn(1, 4, 8, 8))
    assert kernels(program) == ["matmul"]
