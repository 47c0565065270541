"""bfloat16, and models that bring their own narrow types."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pumice
from pumice.plan.desktop import DESKTOP
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, MatrixShape
from pumice.vulkan import open_device
from tests.targets import bare
from tests.test_precision import Net, error, linear

NVIDIA = next(target for target in DESKTOP if target.name == "desktop-nvidia")
WITH_BFLOAT16 = dataclasses.replace(
    NVIDIA,
    features=NVIDIA.features | {Feature.MATRIX_BFLOAT16},
    matrix_shapes=(*NVIDIA.matrix_shapes, MatrixShape(16, 16, 16, DType.BF16, DType.F32)),
)


def weight_bytes(program):
    return sum(block.size for block in program.bundle.plans[0].weights)


def on_matrix_units(program):
    """The type of the operands there, for each kind of kernel."""
    return {(x.name, shape.operand) for x in program.bundle.plans[0].kernels for shape in x.matrix_shapes}


def attend(m, x):
    return m.out(F.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), is_causal=True))


def attention_layer():
    return Net(attend, qkv=linear(size=(64, 192), bias=True), out=linear(size=(64, 64)))


def decode(m, x, position):
    m.cache.index_copy_(1, position, m.key(x))
    return F.scaled_dot_product_attention(x, m.cache, m.cache)


MODELS = {
    "attention": lambda: (attention_layer(), torch.randn(2, 40, 64)),
    "odd sizes": lambda: (nn.Sequential(nn.Linear(37, 51), nn.GELU(), nn.Linear(51, 7)), torch.randn(19, 37)),
    "one row": lambda: (nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 8)), torch.randn(1, 64)),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)),
        torch.randn(1, 3, 9, 9),
    ),
}


@pytest.mark.parametrize(("name", "targets"), [*((name, None) for name in MODELS), ("odd sizes", bare)])
def test_bfloat16(name, targets, tmp_path):
    model, x = MODELS[name]()
    program = pumice.compile(model.eval(), (x,), precision="bf16", targets=targets and targets())
    program.save(tmp_path / "model.pumice")
    assert 1e-4 < error(program(x), model(x).detach()) < 1e-2
    assert torch.equal(pumice.load(tmp_path / "model.pumice")(x), program(x))
    assert program.plan.precision == "bf16" and program.verify(x).ok


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bfloat16_has_the_range_of_float32(size):
    model = Net(lambda m, x: m.b(m.a(x).relu()), a=linear(size, (64, 64)), b=linear(1 / size, (64, 64)))
    program = pumice.compile(model, (x := torch.randn(16, 64),), precision="bf16")
    assert error(program(x), model(x)) < 1e-2
    assert weight_bytes(program) == 2 * 2 * 64 * 64


def test_operands_are_rounded_to_nearest_even():
    x = torch.cat([torch.randn(15, 16), 1 + torch.arange(16.0)[None] / 256])
    model = Net(lambda m, x, y: x @ y)
    assert torch.equal(
        pumice.compile(model, (x, torch.eye(16)), precision="bf16")(x, torch.eye(16)), x.bfloat16().float()
    )


def test_whole_numbers_that_bfloat16_would_change_are_kept():
    model, x = Net(lambda m, x: x @ m.ids, ids=torch.randperm(256).view(16, 16) + 900.0), torch.eye(16)
    assert torch.equal(pumice.compile(model, (x,), precision="bf16")(x), model(x))


def test_a_cache_is_bfloat16():
    model, x = Net(decode, key=linear(size=(64, 64)), cache=torch.zeros(1, 32, 64)), torch.randn(3, 1, 1, 64)
    program = pumice.compile(model, (x[0], torch.tensor([0])), precision="bf16")
    assert sum(block.size for block in program.plan.state) == 2 * 32 * 64
    for position, token in zip(torch.arange(3)[:, None], x, strict=True):
        assert error(program(token, position), model(token, position)) < 1e-2


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return attend(m, x)


@pytest.mark.parametrize(
    ("dtype", "function", "options", "operand"),
    [
        (torch.float16, attend, {}, DType.F16),
        (torch.bfloat16, attend, {}, DType.BF16),
        (torch.float32, under_autocast, {}, DType.BF16),
        (torch.float32, attend, {"precision": "bf16"}, DType.BF16),
        (torch.float32, attend, {}, None),
        (torch.float16, attend, {"precision": "fp32"}, None),
        (torch.bfloat16, attend, {"targets": [NVIDIA]}, None),
    ],
)
def test_what_goes_to_the_matrix_units(dtype, function, options, operand):
    model, x = attention_layer().to(dtype), torch.randn(2, 64, 64, dtype=dtype)
    model.function = function
    program = pumice.compile(model, (x,), **{"targets": [WITH_BFLOAT16], **options})
    assert on_matrix_units(program) == ({("matmul", operand), ("attention_matrix", operand)} if operand else set())
    assert weight_bytes(program) < (2 if operand else dtype.itemsize) * 4 * 64 * 64 + 1024
    assert program.bundle.plans[0].precision == options.get("precision", "fp32")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["attention", "odd sizes", "convolution"])
def test_a_16_bit_model_on_the_matrix_units(name, dtype):
    if not open_device().target.multiplying(DType(str(dtype).removeprefix("torch."))).fragment(DType.F16):
        pytest.skip("the device has no matrix units for this type")
    model, x = (each.to(dtype) for each in MODELS[name]())
    program = pumice.compile(model.eval(), (x,))
    assert on_matrix_units(program) and program.verify(x).ok
    assert error(program(x), model(x).detach()) < 2 * torch.finfo(dtype).eps
