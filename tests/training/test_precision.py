"""Mixed precision, quantized bases and recomputation: all that saves memory."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import pumice
from pumice.plan.model import Segment
from pumice.runtime.courier import courier_of
from pumice.vulkan import open_device
from tests.training.judge import Eager, assert_synced, batches, classify, follow, pair, sgd

ROUGH = {"rtol": 0.03, "atol": 0.01}


def in_halves(step):
    sources = (step.program.bundle.blobs[x.source].tobytes() for x in step.program.plan.kernels if x.name == "matmul")
    return all(b"VECTOR = 8" in source for source in sources)


@pytest.mark.slow
def test_steps_too_small_for_a_half_add_up_in_the_master_weights():
    model, x = nn.Linear(8, 8, bias=False).bfloat16(), torch.ones(8, 8, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 2.0**-11)
    step = pumice.trainer(model, lambda model, x: model(x).float().sum() / 8, optimizer, (x,), precision="bf16")
    for _ in range(32):
        step(x)
    step.sync()
    torch.testing.assert_close(model.weight, torch.full_like(model.weight, 1 - 2.0**-6), rtol=0, atol=0)


@pytest.mark.slow
def test_bf16_follows_fp32():
    model = nn.Sequential(nn.Linear(8, 128), nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 16))
    optimizer, data = sgd(model), batches(4, 256)
    step, eager = pair(model, classify, optimizer, data[0], precision="bf16")
    follow(step, eager, data, **ROUGH)
    assert_synced(step, eager, model, optimizer, **ROUGH)
    assert in_halves(step)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(16, 16), nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.table.requires_grad_(False).weight.add_(300)

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = x + layer(x.flip(1) - 300)
        return x - 300


@pytest.mark.slow
def test_a_residual_stream_stays_float32():
    """In bfloat16, it would move in steps of two."""
    model, data = Residual(), [(torch.arange(16), torch.randint(16, (16,)))] * 2
    follow(*pair(model, classify, sgd(model), data[0], precision="bf16"), data, rtol=0.003)


def test_fp16_skips_what_overflows_and_keeps_what_would_vanish():
    def loss(model, x, y, weight):
        return classify(model, x, y) * weight

    model, (x, y) = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16)), batches(1, 16)[0]
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-16)
    tiny, large = ((x, y, torch.tensor(weight)) for weight in (2e-7, 100.0))
    step, eager = pair(model, loss, optimizer, tiny, precision="fp16")
    follow(step, eager, [tiny] * 2, rtol=0.01, atol=0)
    with warnings.catch_warnings(action="error"):
        while step(*large) and not math.isfinite(step.grad_norm) and step.skipped < 9:
            assert_synced(step, eager, model, optimizer, rtol=0.03, atol=2e-3)
    eager(*large)
    assert_synced(step, eager, model, optimizer, **ROUGH)
    assert 1 <= step.skipped <= 4 and in_halves(step)
    with pytest.warns(pumice.PumiceWarning, match="skipped.*keep_fp32"):
        step(x * 1e7, *large[1:])


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.base = nn.Linear(8, 64), nn.Linear(64, 32, bias=False).requires_grad_(False)

    def forward(self, x):
        return self.base(self.first(x).tanh())


def test_a_gradient_goes_back_through_the_same_four_bits():
    model, data = Adapted(), batches(3, 16)
    twin, optimizer = copy.deepcopy(model), sgd(model)
    with torch.no_grad():
        twin.base.weight.copy_(pumice.compile(model.base.eval(), (eye := torch.eye(64),), quantize="int4")(eye).T)
    step, _ = pair(model, classify, optimizer, data[0], quantize="int4")
    follow(step, Eager(twin, classify, sgd(twin)), data, rtol=1e-5, atol=1e-5)
    assert step.report().weight_bytes < model.base.weight.numel()


def activations(step):
    return sum(sum(x.arenas) for x in step.program.plan.methods[0].stages if isinstance(x, Segment))


@pytest.mark.slow
def test_activations_are_recomputed_when_memory_is_short(monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        layers = (x for _ in range(16) for x in (nn.Linear(8, 8), nn.SiLU()))
        model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8, 4))
        step = pumice.trainer(model, classify, sgd(model), (data := batches(2, 1 << 14))[0], **options)
        return step, data

    roomy, data = run(recompute=False)
    want, short = [roomy(*batch) for batch in data], run()[0]
    courier_of(open_device())._staging  # noqa: B018  A discrete GPU needs it, whatever the model.
    room = open_device().allocated_bytes + 0.9 * activations(roomy)
    monkeypatch.setenv("PUMICE_MEMORY_MEGABYTES", str(int(room / 2**20)))
    torch.testing.assert_close([short(*batch) for batch in data], want)
    assert activations(short) < 0.6 * activations(roomy) and "recomputed" in str(short.report())
