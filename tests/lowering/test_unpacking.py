"""Float8 and packed integers take no more room on the device than in the model."""

import pytest
import torch
from torch.nn import functional as F

import pumice
from tests.support import check
from tests.test_precision import Net, error
from tests.test_types import weight_bytes

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


def test_every_float8():
    every = torch.arange(1024).to(torch.uint8)
    every[every == 0] = 1  # In one format that is a subnormal float32, which devices may flush.
    held = {f"w{i}": every.clone().view(dtype) for i, dtype in enumerate(FLOAT8)}
    model = Net(lambda m, x: [getattr(m, name).to(x.dtype) * x for name in held], **held)
    program = pumice.compile(model, (x := torch.ones(1),), fallback="error")
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=0, equal_nan=True)
    assert weight_bytes(program) <= 5 * 1024


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def float8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def scales(*shape):
    return torch.rand(shape) / 1000 + 1e-3


def blocks(m, x):
    """Each has a half for a scale, and then 32 nibbles."""
    scale, pairs = m.w.view(-1, 18).split([2, 16], 1)
    nibbles = (pairs[:, None] >> torch.tensor([0, 4], dtype=torch.uint8)[:, None]) & 15
    levels = nibbles.flatten(1).to(torch.int8) - 8
    return F.linear(x, (scale.view(torch.float16).to(x.dtype) * levels).view(64, 128))


def words(m, x):
    levels = (m.w[:, :, None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
    return F.linear(x, (levels.flatten(1) - 8) * m.s.repeat_interleave(32, 1))


def nibbles(m, x):
    return F.linear(x, torch.stack([m.w & 15, m.w >> 4], -1).flatten(1).float() * m.s - 0.01)


CASES = {
    "a cast": lambda: Net(lambda m, x: F.linear(x / 99, m.w.to(x.dtype)), w=float8(64, 128)),
    "scaled": lambda: Net(lambda m, x: x @ (m.w.to(x.dtype) * m.s).T, w=float8(64, 128), s=scales(64, 1)),
    "int8": lambda: Net(lambda m, x: x @ (m.w.T.to(x.dtype) * m.s), w=random_bytes(64, 128).char(), s=scales(64)),
    "convolution": lambda: Net(lambda m, x: F.conv2d(x.view(-1, 8, 4, 4) / 99, m.w.float()), w=float8(32, 8, 3, 3)),
    "a table": lambda: Net(lambda m, x: F.embedding((x > 0).long() * 7, m.w.float()), w=float8(64, 128)),
    "nibbles": lambda: Net(nibbles, w=random_bytes(64, 64), s=scales(64, 1)),
    "words": lambda: Net(words, w=random_bytes(64, 64).view(torch.int32), s=scales(64, 4)),
    "blocks": lambda: Net(blocks, w=torch.cat([scales(256, 1).half().view(torch.uint8), random_bytes(256, 16)], 1)),
}


@pytest.mark.parametrize(("name", "rows"), [*((name, 8) for name in CASES), ("scaled", 1), ("blocks", 1)])
def test_weights_stay_packed(name, rows):
    model = CASES[name]()
    program = check(model, torch.randn(rows, 128))
    assert weight_bytes(program) <= sum(x.nbytes for x in model.buffers()) + 512
    assert sum(len(x.dispatches) for x in program.plan.segments) <= 2  # None of them writes the weight out.


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_narrow_products_of_float8(precision):
    model, x = CASES["scaled"](), torch.randn(8, 128)
    program = pumice.compile(model, (x,), precision=precision)
    assert 1e-5 < error(program(x), model(x)) < 1e-2
    program.load_state_dict((other := CASES["scaled"]()).state_dict())
    assert error(program(x), other(x)) < 1e-2


def test_what_is_no_larger_is_still_folded():
    model = Net(lambda m, x: x @ (m.w.float() + m.delta) + m.w.float().sum(0), w=float8(64, 64), delta=scales(64, 64))
    program = check(model, torch.randn(8, 64), atol=1e-3)
    assert weight_bytes(program) == 4 * (64 * 64 + 64)
