"""The product template: every kind of tiling, on shapes with tails, in both orientations and precisions."""

import dataclasses
import os
from random import Random

import pytest
import torch
from torch.nn import functional as F

from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.costs import ranked, space
from pumice.kernels.matmul.tiling import Footprint, Problem, Tiling
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, MatrixShape, Target
from pumice.vulkan import open_device
from tests.support import check


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 2


def layer(x, weight, bias, residual):
    return F.linear(x, weight, bias).relu() + residual


def half_layer(x, weight):
    return F.linear(F.linear(x, weight).relu(), weight.T)


PROBLEMS = {
    "layer": (layer, [(70, 200), (72, 200), (72,), (70, 72)]),
    "odd sizes": (layer, [(33, 37), (35, 37), (35,), (33, 35)]),
    "transposed batches": (lambda a, b: (a.mT @ b).mT.contiguous(), [(3, 72, 20), (3, 72, 44)]),
    "convolution": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(2, 16, 11, 9), (24, 16, 3, 3)]),
    "a weight's gradient": (lambda a, b: a.T @ b, [(150, 40), (150, 72)]),
    "two layers": (half_layer, [(40, 48), (56, 48)]),
}

SCALAR = [
    ("layer", "fp32", Tiling("scalar", 28, 32, 32, 4, 8, slices=2, stages=2, buffers=2)),
    ("layer", "fp16", Tiling("scalar", 64, 64, 16, 8, 8)),
    ("odd sizes", "fp32", Tiling("scalar", 8, 16, 32, 4, 4, slices=4, stages=2)),
    ("odd sizes", "fp16", Tiling("scalar", 56, 32, 16, 8, 8, buffers=2)),
    ("transposed batches", "fp32", Tiling("scalar", 28, 16, 16, 4, 4, slices=4)),
    ("convolution", "fp32", Tiling("scalar", 32, 32, 16, 8, 8, stages=2)),
]

# In fragments, whatever size the device has: rows, columns and depth, then as in a Tiling.
MATRIX = [
    ("layer", (3, 6, 4, 1, 2, 2, 3, 2)),
    ("odd sizes", (4, 2, 2, 4, 1, 2, 2, 1)),
    ("transposed batches", (1, 2, 4, 1, 2, 4, 1, 1)),
    ("convolution", (4, 3, 2, 2, 3, 1, 2, 2)),
    ("a weight's gradient", (2, 6, 4, 1, 2, 2, 2, 2)),
    ("two layers", (8, 8, 2, 2, 2, 1, 1, 1)),
    ("layer", (4, 3, 4, 2, 1, 1, 1, 1, True)),
    ("convolution", (2, 4, 4, 1, 2, 2, 2, 1, True)),
    ("a weight's gradient", (4, 4, 2, 2, 2, 1, 2, 1, True)),
]


def check_with(monkeypatch, tiling, name, precision):
    function, shapes = PROBLEMS[name]
    monkeypatch.setattr(matmul, "ranked", lambda *_: (tiling,))
    program = check(function, *(random(*shape) for shape in shapes), precision=precision)
    products = [kernel for kernel in program.plan.kernels if kernel.name == "matmul"]
    assert {kernel.invocations for kernel in products} == {Footprint(tiling, program.plan.target).invocations}
    return products


@pytest.mark.parametrize(("name", "precision", "tiling"), SCALAR)
def test_portable_tilings(monkeypatch, name, precision, tiling):
    for kernel in check_with(monkeypatch, tiling, name, precision):
        assert kernel.features <= {Feature.FLOAT_CONTROLS}


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "numbers"), MATRIX)
def test_matrix_tilings(monkeypatch, name, numbers):
    shape = open_device().target.fragment(DType.F16)
    if not shape and not os.environ.get("PUMICE_TEST_MATRIX"):
        pytest.skip("this device has no cooperative matrices")
    assert shape
    rows, columns, depth, *rest = numbers
    tiling = Tiling("matrix", rows * shape.m, columns * shape.n, depth * shape.k, *rest)
    for kernel in check_with(monkeypatch, tiling, name, "fp16"):
        assert Feature.MATRIX in kernel.features


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_that_could_be_ranked(monkeypatch, seed):
    choose, precision = Random(seed).choice, ("fp16", "fp16", "fp32")[seed % 3]
    tilings, _ = space(open_device().target, precision == "fp16")
    check_with(monkeypatch, choose(tilings), choose(list(PROBLEMS)), precision)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.matrix)])
def test_every_size_may_be_dynamic(precision):
    batch, rows, columns, depth = (torch.export.Dim(name, max=200) for name in ("batch", "rows", "columns", "depth"))
    sizes = [(2, 5, 6, 7), (1, 1, 1, 1), (3, 65, 33, 129), (1, 32, 64, 16)]
    first, *more = ((random(b, m, k), random(b, k, n)) for b, m, n, k in sizes)
    shapes = {0: batch, 1: rows, 2: depth}, {0: batch, 1: depth, 2: columns}
    check(torch.bmm, *first, more_inputs=more, dynamic_shapes=shapes, precision=precision)


def test_a_very_deep_product_runs_to_its_end():
    depth = 600_000  # More steps than a software driver loops, unless they are made deeper.
    a = torch.zeros(2, depth)
    a[:, -1] = a[:, 0] = 1
    check(F.linear, a, random(3, depth))


def test_what_lies_past_the_depth_is_not_read_into_a_sum():
    a, b = random(5, 9), random(6, 9)
    a[1, 0], b[2, 0] = float("nan"), float("inf")
    check(F.linear, a, b)


def device(subgroup_size, size, **limits):
    shapes = (MatrixShape(*size, DType.F16, DType.F32),)
    target = Target("GPU", features=frozenset([Feature.MATRIX]), subgroup_size=subgroup_size, matrix_shapes=shapes)
    return dataclasses.replace(target, cores=40, limits=dataclasses.replace(target.limits, **limits))


TARGETS = {
    "phone": Target("phone"),
    "wide subgroups": device(64, (16, 16, 16), invocations=1024, shared_bytes=1 << 16),
    "narrow subgroups": device(16, (8, 16, 16), invocations=1024, shared_bytes=1 << 15),
    "least limits": device(128, (16, 16, 16)),
    "fragments too large to use": device(32, (256, 256, 64)),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("half", [False, True])
def test_candidates_fit_the_device_and_fill_it(name, half):
    target = TARGETS[name]
    for sizes in (1, 2, 2, 5), (1, 128, 384, 1536), (12, 197, 197, 64), (1, 4096, 4096, 4096):
        tilings = ranked(Problem(*sizes, half), target)
        assert all(
            Footprint(tiling, target).fits and tiling.buffers <= -(-sizes[3] // tiling.depth) for tiling in tilings
        )
        best = tilings[0]
        assert best.rows * best.columns * target.cores <= 2 * sizes[0] * sizes[1] * sizes[2] or sizes[1] == 2


def test_an_operand_with_constant_halves():
    check(lambda x, w: F.pad(x, (4, 0), value=1.5) @ w, random(40, 4), random(8, 24), precision="fp16")
