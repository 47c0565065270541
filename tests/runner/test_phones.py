"""Models compiled for any phone, on another platform's runner, against PyTorch."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from benchmarks import zoo
from tests.runner.platforms import NATIVE
from tests.support import as_module, assert_matches
from tests.test_control_flow import nested
from tests.test_models import sentences

pytestmark = pytest.mark.skipif(NATIVE, reason="The Python runtime's tests run these plans on this machine.")


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)
    )


def integers(x):
    return (x * 1e12).long().cumsum(1) // 7, x.sort().indices, x.to(torch.int8) > 0


def functions(x):
    return x.exp() + x.sin(), x.abs().log() * x.erf(), x.softmax(1), x.half().float()


CASES = {
    "convolutions": (convolutions, (1, 3, 12, 12), {}),
    "in fp16 textures": (convolutions, (1, 3, 12, 12), {"precision": "fp16", "storage": "texture"}),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (2, 9, 32), {}),
    "integers": (lambda: integers, (3, 17), {}),
    "functions": (lambda: functions, (3, 17), {}),
    "loops and branches": (lambda: nested, (2, 3), {}),
}


def agrees_with_pytorch(run, model, inputs, tolerance=None, **options):
    pumice.compile(model, inputs, targets=["android"], fallback="error", **options).save(run.model)
    got = tuple(map(torch.from_numpy, run(*(x.numpy() for x in inputs), "-o", "o").outputs("o")))
    with torch.no_grad():
        want = model(*inputs)
    want = want if isinstance(want, tuple) else (want,)
    assert_matches(got, want, tolerance, tolerance, options.get("precision", "fp32"))


@pytest.mark.parametrize("name", CASES)
def test_small_models(run, name):
    make, shape, options = CASES[name]
    agrees_with_pytorch(run, as_module(make()).eval(), (torch.randn(shape),), **options)


@pytest.mark.slow
@pytest.mark.network
def test_published_minilm(run):
    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=128)}
    agrees_with_pytorch(
        run, zoo.build("minilm", pretrained=True)[0], sentences(2, 8), 1e-5, dynamic_shapes=(sizes,) * 2
    )
