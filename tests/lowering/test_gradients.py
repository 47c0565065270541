"""Backward operators, a table to a program. A line is a function and the shapes of its inputs."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import pumice
from pumice.frontend.aten.attention_op import attention
from pumice.frontend.aten.derivatives import differentiable
from pumice.vulkan import open_device
from tests.lowering.tables import assert_each_matches
from tests.support import assert_matches

sdpa = F.scaled_dot_product_attention
SEED = torch.tensor([123456789, 987], dtype=torch.int32)


def with_gradients(table, inputs):
    """Each line's result, and the gradients of a loss that weighs all its elements differently."""
    found = {}
    for name, (function, *_) in table.items():
        own = [x.detach().requires_grad_() for x in inputs[name]]
        y = function(*own)
        weights = (torch.arange(y.numel()) % 7 - 2.5).reshape(y.shape).to(y.dtype) / 4
        found[name] = y.detach(), *torch.autograd.grad(y, own, weights)
    return found


def check_gradients(table, dtype=torch.float32, rtol=1e-4, atol=1e-4, **options):
    inputs = {name: [torch.randn(shape, dtype=dtype) for shape in shapes] for name, (_, *shapes) in table.items()}
    with differentiable():
        traced = make_fx(partial(with_gradients, table), tracing_mode="fake", _allow_non_fake_inputs=True)(inputs)
    program = pumice.compile(traced, (inputs,), fallback="error", **options)
    got, want = program(inputs), with_gradients(table, inputs)
    assert_each_matches(got, want, rtol, atol)
    assert_matches(program(inputs), got, 0, 0)
    return program


CONVOLUTIONS = {
    "a stride of two": (partial(F.conv2d, stride=2, padding=1), (2, 8, 7, 8), (8, 8, 3, 3), (8,)),
    "a stride past the kernel": (partial(F.conv1d, stride=3, groups=2), (2, 16, 11), (16, 8, 1)),
    "depthwise": (partial(F.conv1d, stride=2, padding=1, groups=3), (2, 3, 9), (6, 1, 3)),
    "transposed": (partial(F.conv_transpose1d, stride=2, padding=1, output_padding=1), (2, 5, 6), (5, 6, 3), (6,)),
}
MORE_CONVOLUTIONS = {
    "a long depth": (partial(F.conv2d, padding=1), (3, 8, 21, 20), (16, 8, 3, 3)),
    "an image": (partial(F.conv2d, stride=2, padding=3), (2, 3, 12, 13), (8, 3, 7, 7)),
    "patches": (partial(F.conv2d, stride=4), (2, 3, 9, 8), (8, 3, 4, 4)),
    "dilated": (partial(F.conv2d, stride=(4, 3), dilation=(6, 2), padding=(5, 1)), (1, 2, 23, 14), (3, 2, 3, 4)),
    "a volume": (partial(F.conv3d, stride=(1, 2, 3), padding=(0, 1, 4)), (2, 2, 3, 5, 6), (3, 2, 2, 3, 2)),
    "transposed groups": (partial(F.conv_transpose2d, stride=2, dilation=3, groups=2), (1, 16, 3, 4), (16, 3, 2, 3)),
    "no batch": (F.conv2d, (0, 2, 4, 4), (3, 2, 3, 3), (3,)),
}
POOLS = {
    "largest": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 8, 7)),
    "dilated": (lambda x: F.max_pool3d(x, 2, (1, 2, 3), dilation=2), (2, 4, 5, 7)),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), (2, 8, 7)),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (3, 11)) + F.adaptive_max_pool2d(x, (3, 11)), (1, 2, 8, 7)),
}
RESIZES = {
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 1.7)), (1, 2, 4, 5)),
    "linear": (lambda x: F.interpolate(x, (9, 3), mode="bilinear"), (1, 2, 4, 7)),
    "repeated edges": (lambda x: F.pad(x, (3, -1, 0, 2), "replicate"), (2, 3, 4)),
    "sampled": (partial(F.grid_sample, padding_mode="reflection", align_corners=False), (2, 2, 4, 5), (2, 3, 3, 2)),
}
MORE_RESIZES = {
    "exact": (lambda x: F.interpolate(x, (3, 7, 6), mode="nearest-exact"), (1, 1, 5, 3, 2)),
    "cubic": (lambda x: F.interpolate(x, (9, 3), mode="bicubic", align_corners=True), (1, 2, 4, 7)),
    "antialiased": (lambda x: F.interpolate(x, (3, 9), mode="bilinear", antialias=True), (1, 2, 11, 7)),
    "cubic samples": (partial(F.grid_sample, mode="bicubic", align_corners=True), (1, 5, 6, 5), (1, 9, 9, 2)),
    "a volume": (partial(F.grid_sample, padding_mode="border", align_corners=True), (1, 2, 3, 4, 5), (1, 2, 3, 3, 3)),
}


def padding(queries, keys):
    """The first query sees no key."""
    return torch.arange(queries)[:, None] * 3 > torch.arange(keys)


ATTENTION = {
    "causal groups": (partial(sdpa, is_causal=True, enable_gqa=True), (1, 4, 37, 24), *[(1, 2, 37, 24)] * 2),
    "dropout and a bias": (
        lambda *xs: attention(*xs, SEED, 0.3, False, 0.4)[0],
        *((2, 2, n, width) for n, width in ((9, 8), (40, 8), (40, 12))),
        (2, 1, 40),
    ),
}
MORE_ATTENTION = {
    "a mask": (lambda *xs: sdpa(*xs, padding(19, 70)), (2, 1, 19, 80), *[(2, 1, 70, 80)] * 2),
    "broadcast": (lambda *xs: sdpa(*xs, padding(5, 7)), (3, 5, 6), (1, 7, 6), (3, 7, 140)),
    "a lone query": (sdpa, (1, 2, 1, 8), *[(1, 2, 6, 8)] * 2),
    "more keys": (partial(sdpa, is_causal=True), (1, 1, 5, 16), *[(1, 1, 70, 16)] * 2),
}
LABELS = torch.tensor([2, 0, 1, 1, 3, 2])
NORMS = {
    "layer": (lambda x, w, b: F.layer_norm(x + 9, (3, 5), w, b), (2, 2, 3, 5), (3, 5), (3, 5)),
    "one row": (lambda x, w: F.layer_norm(x, (7,), w), (7,), (7,)),
    "batch": (lambda x, w, b: F.batch_norm(x + 9, None, None, w, b, True), (4, 3, 5), (3,), (3,)),
    "running": (lambda x, w: F.batch_norm(x, LABELS * 0.5, LABELS + 0.5, w), (2, 6), (6,)),
    "weighted": (lambda x: F.nll_loss(x, LABELS, torch.arange(4.0) + 1, ignore_index=1), (6, 4)),
    "pixels": (lambda x: F.nll_loss(x, LABELS.view(1, 2, 3), ignore_index=3, reduction="none"), (1, 3, 2, 3)),
    "a sign": (lambda x: x.sgn() * x, (4,)),
    "one label": (lambda x: F.nll_loss(x, LABELS[0], reduction="sum"), (4,)),
}
QUICK = {"norms": NORMS, "convolutions": CONVOLUTIONS, "pools": POOLS, "resizes": RESIZES, "attention": ATTENTION}
SLOW = {"more convolutions": MORE_CONVOLUTIONS, "more resizes": MORE_RESIZES, "more attention": MORE_ATTENTION}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_gradients(name):
    check_gradients((QUICK | SLOW)[name])


def test_strides_whose_phases_have_their_own_products(monkeypatch):
    monkeypatch.setattr("pumice.lowering.ops.convolution._MOST_ZEROS", 1)
    table = CONVOLUTIONS | MORE_CONVOLUTIONS
    check_gradients({name: table[name] for name in ("a stride of two", "a stride past the kernel", "dilated")})


def test_attention_whose_keys_are_shared_out():
    table = {f"{count} queries": (sdpa, (1, 1, count, 8), (1, 1, 2100, 8), (1, 1, 2100, 8)) for count in (1, 3)}
    check_gradients(table, targets=[dataclasses.replace(open_device().target, cores=64)])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision(precision):
    table = ATTENTION | MORE_ATTENTION | {"a stride of two": CONVOLUTIONS["a stride of two"]}
    tolerance = 0.02 if precision == "fp16" else 0.15
    check_gradients(table, rtol=tolerance, atol=tolerance, precision=precision)


@pytest.mark.slow
def test_a_small_device():
    check_gradients(ATTENTION | CONVOLUTIONS, targets=["android"])


def test_dropout_keeps_its_share_of_weights_independently():
    zeros = torch.zeros(4, 256, 1)
    kept = attention(zeros, zeros, torch.eye(256).expand(4, -1, -1), None, SEED, 0.25, False, None)[0] > 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.005)
    for dim in range(3):
        assert (kept & kept.roll(1, dim)).float().mean() == pytest.approx(0.75**2, abs=0.005)
