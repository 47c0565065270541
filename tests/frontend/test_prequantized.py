"""Models that torchao or PT2E has quantized run with their own numbers, and keep their weights packed."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from tests.support import assert_matches, check, in_integers, require

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:.*training mode")


@pytest.fixture(autouse=True)
def _torchao():
    require(importlib.util.find_spec("torchao"), "torchao")


def stored_bytes(program):
    return sum(block.size for block in program.plan.weights)


def quantized(model, config, dtype, group, mapping="SYMMETRIC"):
    from torchao import quantization as ao

    granularity, mapping = ao.PerGroup(group) if group else ao.PerAxis(0), ao.MappingType[mapping]
    if config == "weights":
        ao.quantize_(
            model,
            ao.IntxWeightOnlyConfig(dtype, granularity, mapping),
            lambda layer, _: isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d),
        )
    else:
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(dtype, granularity, mapping))
    return model.eval()


@pytest.mark.parametrize(
    ("config", "dtype", "group", "mapping", "bits"),
    [
        ("weights", torch.int4, 32, "SYMMETRIC", 4),
        ("weights", torch.int4, 64, "ASYMMETRIC", 4),
        ("weights", torch.int8, None, "SYMMETRIC", 8),
        ("dynamic", torch.int4, 32, "SYMMETRIC", 4),
        ("dynamic", torch.int8, None, "SYMMETRIC", 8),
    ],
)
def test_torchao_linear(config, dtype, group, mapping, bits):
    model = quantized(nn.Sequential(nn.Linear(512, 512)), config, dtype, group, mapping)
    x, others = torch.randn(2, 5, 512), [(torch.randn(2, 1, 512),)]
    program = check(model, x, dynamic_shapes=({1: Dim("length", max=16)},), more_inputs=others)
    assert stored_bytes(program) < 512 * 512 * (bits + 4) / 8
    assert in_integers(program) == (config == "dynamic")


def test_torchao_embedding_and_convolution():
    check(quantized(nn.Sequential(nn.Embedding(10, 64)), "weights", torch.int4, 32), torch.tensor([[1, 9, 4]]))
    check(quantized(nn.Sequential(nn.Conv2d(32, 8, 3)), "weights", torch.int4, 16), torch.randn(1, 32, 4, 4))


def test_torchao_in_half_precision():
    model = quantized(nn.Sequential(nn.Linear(64, 32)), "weights", torch.int4, 32)
    check(model, torch.randn(3, 64), precision="fp16")
    check(quantized(nn.Sequential(nn.Linear(64, 32)).half(), "weights", torch.int4, 32), torch.randn(3, 64).half())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16)
        self.depthwise, self.mix, self.head = (
            nn.Conv2d(16, 16, 3, 1, 1, groups=16),
            nn.Conv2d(16, 16, 1),
            nn.Linear(16, 10),
        )

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.stem(x)).relu(), 2)
        return self.head((x + self.mix(self.depthwise(x).relu())).mean((2, 3)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_whole_pt2e_network(precision):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 24, 24)
    converted = with_pt2e(Residual().eval(), x, dynamic=False)
    program = pumice.compile(converted, (x,), precision=precision, fallback="error")
    assert_matches(program(x), converted(x), atol=2e-3)  # A sum between two levels may be rounded to either.


def with_pt2e(model, x, dynamic):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    observed = prepare_pt2e(torch.export.export(model, (x,)).module(), x86.X86InductorQuantizer().set_global(config))
    observed(x)
    return convert_pt2e(observed)


@pytest.mark.parametrize(("dynamic", "layer"), [(False, "linear"), (True, "linear"), (False, "convolution")])
def test_pt2e(dynamic, layer):
    model = nn.Sequential(nn.Linear(512, 576) if layer == "linear" else nn.Conv2d(128, 256, 3), nn.ReLU()).eval()
    x = torch.randn(3, 512) if layer == "linear" else torch.randn(1, 128, 4, 4)
    converted = with_pt2e(model, x, dynamic)
    program = pumice.compile(converted, (x,), fallback="error")
    assert_matches(program(x), converted(x))
    assert (program(x) - model(x)).abs().max() > 1e-3, "the model's own rounding is gone"
    assert in_integers(program)
    assert stored_bytes(program) < 1.5 * model[0].weight.numel()
