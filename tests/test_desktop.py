"""One file for any desktop GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.plan.dtypes import DType
from pumice.plan.families import AMD, APPLE, INTEL, NVIDIA, QUALCOMM
from pumice.plan.model import Bundle
from pumice.plan.needs import best_plan, needed_features, unmet_needs
from pumice.plan.target import Feature, Limits, MatrixShape, Target
from pumice.runtime import Program
from tests.support import assert_matches, check

OPTIONS = {"fp32": {}, "fp16": {"precision": "fp16"}, "int4": {"precision": "fp16", "quantize": "int4"}}
MATRICES = {Feature.MATRIX, Feature.MATRIX2}
DOUBLES = {Feature.FLOAT64, Feature.FLOAT64_CONTROLS}


def gpu(vendor, widths, shared_kib, *, shape=None, without=(), **fields):
    shapes = tuple(MatrixShape(*shape, DType.F16, sums) for sums in (DType.F32, DType.F16) if shape)
    features = (
        frozenset(Feature) - {Feature.MATRIX2, Feature.MATRIX_BFLOAT16, *without} - (set() if shape else MATRICES)
    )
    limits = Limits(bindings=31, buffer_range=1 << 30, invocations=1024, shared_bytes=shared_kib << 10)
    return Target("a GPU", (1, 3), features, limits, None, shapes, vendor_id=vendor, **fields), widths


# A device, as its driver describes it, and the plans that it takes in fp32 and in fp16.
DEVICES = {
    "GeForce RTX": (gpu(NVIDIA, [32], 48, shape=(16, 16, 16)), "-nvidia", "-nvidia"),
    "GeForce GTX 1080": (gpu(NVIDIA, [32], 48, without={Feature.FLOAT16}), "-nvidia", "-32"),
    "RDNA 3": (gpu(AMD, [32, 64], 64, shape=(16, 16, 16)), "-32", "-rdna"),
    "RDNA 3 on Windows": (gpu(AMD, [32, 64], 32, shape=(16, 16, 16)), "-32", "-rdna"),
    "RDNA 2": (gpu(AMD, [32, 64], 64), "-32", "-32"),
    "Polaris": (gpu(AMD, [64], 64, without={Feature.FLOAT16, Feature.SUBGROUP_PINNING}), "", ""),
    "Radeon on MoltenVK": (gpu(AMD, [], 32, without={Feature.SUBGROUP_OPS, *DOUBLES}), "", ""),
    "Iris Xe": (gpu(INTEL, [8, 16, 32], 48, without=DOUBLES), "", ""),
    "Arc B580": (gpu(INTEL, [16, 32], 48, shape=(8, 16, 16)), "", "-xe2"),
    "Apple M1": (gpu(APPLE, [32], 32, without={Feature.SUBGROUP_PINNING, *DOUBLES}), "-32", "-32"),
    "Adreno X1": (gpu(QUALCOMM, [64, 128], 32, without=DOUBLES), "", ""),
    "another maker's, with matrices": (gpu(1, [32], 48, shape=(16, 16, 16)), "", "-nvidia"),
    "lavapipe": (gpu(0x10005, [8], 32, shape=(8, 8, 8), software=True), "-software", "-software-matrix"),
    "lavapipe with AVX-512": (gpu(0x10005, [16], 32, shape=(8, 8, 8), software=True), "-software", "-software"),
}


def example(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(600, 128), nn.LayerNorm(128), nn.Linear(128, 256)).eval()
    return model, torch.randint(600, (96,)), OPTIONS[kind]


@pytest.fixture(scope="module", params=OPTIONS)
def compiled(request):
    model, ids, options = example(request.param)
    return request.param, pumice.compile(model, (ids,), targets=["desktop"], fallback="error", **options)


def test_each_device_takes_its_plan(compiled):
    kind, program = compiled
    chosen = {name: best_plan(program.bundle.plans, *device).target.name for name, (device, *_) in DEVICES.items()}
    assert chosen == {name: "desktop" + plans[kind != "fp32"] for name, (_, *plans) in DEVICES.items()}


def test_the_weights_are_stored_once(compiled):
    plans = compiled[1].bundle.plans
    assert len({frozenset(x.blob for block in plan.weights for x in block.contents) for plan in plans}) == 1


@pytest.mark.matrix
def test_every_plan_that_runs_here_is_right_and_matrix_units_are_taken(compiled):
    kind, program = compiled
    (model, ids, options), device = example(kind), program.device
    want = pumice.compile(model, (ids,), **options)(ids) if kind == "int4" else model(ids).detach()
    runnable = [x for x in program.bundle.plans if not unmet_needs(x, device.target, device.subgroup_sizes)]
    assert len(runnable) >= 2
    for plan in runnable:
        assert_matches(Program(Bundle((plan,), program.bundle.blobs))(ids), want, precision=plan.precision)
    has_units = kind != "fp32" and device.target.fragment(DType.F16) is not None
    assert (Feature.MATRIX in needed_features(program.plan)) == has_units


@pytest.mark.matrix
def test_attention_takes_the_matrix_units_too():
    inputs = torch.randn(3, 1, 4, 256, 64)
    program = check(F.scaled_dot_product_attention, *inputs, precision="fp16", targets=["desktop"])
    with_units = {plan.target.name for plan in program.bundle.plans if Feature.MATRIX in needed_features(plan)}
    assert with_units >= {"desktop-nvidia", "desktop-rdna", "desktop-xe2"}
