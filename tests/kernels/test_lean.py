"""The kernels of GPUs with few registers, run on this device with their family's budget."""

import dataclasses
import math

import pytest
from torch.export import Dim
from torch.nn import functional as F

from pumice.kernels.attention import kernel as attention
from pumice.kernels.attention.tiling import MatrixTiling, RegisterTiling, matrix_shape
from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.tiling import Tiling
from pumice.plan.dtypes import DType
from pumice.plan.families import FAMILIES
from pumice.plan.target import Feature
from pumice.vulkan import open_device
from tests.kernels.test_attention import awkward_mask, fused, operands, written_out
from tests.kernels.test_integer_products import Grouped, Layer, exactly, levels
from tests.kernels.test_matmul import PROBLEMS, random
from tests.support import check, in_integers, run_python

MATRICES = {Feature.MATRIX, Feature.MATRIX2}


def as_family(name, without=()):
    own = open_device().target
    own = dataclasses.replace(own, software=False, cores=2, features=own.features - set(without))
    return [dataclasses.replace(FAMILIES[name].budgeted(own), registers=FAMILIES[name].registers)]


def block(image, filters, weight, mask):
    """A convolution, a product with an epilogue, attention, and attention for one token."""
    x = F.conv2d(image, filters, padding=1).flatten(2).mT
    q = (F.linear(x, weight).tanh() + x[..., :1]).unflatten(2, (2, -1)).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return y, F.scaled_dot_product_attention(y[:, :, :1], q, q, mask)


def check_block(family, precision, head, without=()):
    inputs = random(1, 8, 9, 7), random(24, 8, 3, 3) / 4, random(2 * head, 24) / 4, random(1, 63) < 0.5
    program = fused(block, *inputs, precision=precision, targets=as_family(family, without))
    return {kernel.subgroup_size for kernel in program.plan.kernels}


@pytest.mark.parametrize(
    ("family", "precision", "head", "without"),
    [
        ("mali", "fp32", 40, ()),
        ("phone", "fp16", 128, {Feature.SUBGROUP_OPS, *MATRICES}),
        *(
            pytest.param(family, precision, head, (), marks=[pytest.mark.slow, pytest.mark.matrix])
            for family in sorted(FAMILIES.keys() - {"software"})
            for precision, head in (("fp32", 96), ("fp16", 64))
        ),
    ],
)
def test_the_tiles_that_a_family_chooses(family, precision, head, without):
    check_block(family, precision, head, without)


@pytest.mark.parametrize("width", [pytest.param(4, marks=pytest.mark.matrix), 16])
def test_other_subgroup_widths(width):
    if "llvmpipe" not in open_device().name:
        pytest.skip("only lavapipe's width can be set")
    code = "from tests.kernels.test_lean import check_block; print(max(filter(None, check_block('xe', 'fp32', 64))))"
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(32 * width), "PUMICE_DEVICE": "llvmpipe"}
    assert int(run_python(code, **settings)) == width


@pytest.mark.parametrize(
    ("name", "precision", "tiling"),
    [
        ("layer", "fp32", Tiling("scalar", 64, 64, 16, 8, 8, stages=0)),
        ("odd sizes", "fp16", Tiling("scalar", 28, 16, 32, 4, 4, slices=4, stages=0, buffers=2)),
        ("convolution", "fp32", Tiling("scalar", 32, 64, 16, 8, 8, buffers=2)),
    ],
)
def test_products(monkeypatch, name, precision, tiling):
    function, shapes = PROBLEMS[name]
    monkeypatch.setattr(matmul, "ranked", lambda *_: (tiling,))
    check(function, *(random(*shape) for shape in shapes), precision=precision, targets=as_family("xe"))


@pytest.mark.matrix
@pytest.mark.parametrize("stages", [0, 1])
def test_products_on_matrix_units(monkeypatch, stages):
    if not (shape := open_device().target.fragment(DType.F16)):
        pytest.skip("this device has no cooperative matrices")
    tiling = Tiling("matrix", 4 * shape.m, 4 * shape.n, 4 * shape.k, 2, 2, 2, stages, 2 - stages)
    function, shapes = PROBLEMS["layer"]
    monkeypatch.setattr(matmul, "ranked", lambda *_: (tiling,))
    check(function, *(random(*shape) for shape in shapes), precision="fp16", targets=as_family("xe2"))


@pytest.mark.parametrize("model", [Layer(F.linear, (40, 96), 9), Grouped((24, 96), 32, 4)], ids=["plain", "grouped"])
def test_products_of_bytes(model):
    assert in_integers(exactly(model, levels(21, 96), targets=as_family("mali", MATRICES)))


@pytest.mark.parametrize(
    ("tiling", "without"),
    [
        (RegisterTiling(lanes=4, team_rows=4, teams=4, splits=2, chunk=4, staged=2), ()),
        (RegisterTiling(lanes=4, team_rows=1, teams=3, splits=3, chunk=4, staged=0), {Feature.SUBGROUP_OPS}),
        pytest.param(MatrixTiling(2, 1, 1, 2, in_registers=False, slices=2), (), marks=pytest.mark.matrix),
        pytest.param(MatrixTiling(1, 2, 2, 1, in_registers=False, slices=3), (), marks=pytest.mark.matrix),
        pytest.param(MatrixTiling(2, 1, 1, 1, in_registers=False, slices=2, deep=True), (), marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_attention_with_awkward_masks_and_any_length(monkeypatch, tiling, without):
    on_matrices = isinstance(tiling, MatrixTiling)
    if on_matrices and not matrix_shape(open_device().target):
        pytest.skip("this device has no cooperative matrices")

    def inputs(keys):
        return (*operands(20, keys, 12, 20), awkward_mask(keys, -math.inf).repeat(4, 1))

    monkeypatch.setattr(attention, "ranked", lambda *_: [tiling])
    length = Dim("j", max=100)
    options = {"dynamic_shapes": (None, {2: length}, {2: length}, {1: length}), "more_inputs": [inputs(2), inputs(64)]}
    precision = "fp16" if on_matrices else "fp32"
    fused(written_out, *inputs(75), precision=precision, targets=as_family("xe2", without), **options)
