"""Fused attention against eager PyTorch: how models spell it, the edges of softmax, and every way of tiling it."""

import dataclasses
import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

from pumice.kernels.attention import kernel as attention
from pumice.kernels.attention.tiling import MatrixTiling, Problem, RegisterTiling, matrix_shape, ranked
from pumice.kernels.codegen.teams import has_shuffles
from pumice.plan.desktop import DESKTOP
from pumice.plan.steps import steps
from pumice.plan.target import Feature, Limits, Target
from pumice.vulkan import open_device
from tests.support import check, kernels, require

LOWEST = torch.finfo(torch.float32).min
FORMS = ["fp32", pytest.param("fp16", marks=pytest.mark.matrix)]


def operands(queries, keys, depth=16, width=None, heads=2, key_heads=None):
    rows = ((heads, queries, depth), (key_heads or heads, keys, depth), (key_heads or heads, keys, width or depth))
    return [torch.randn(2, *shape) for shape in rows]


def written_out(q, k, v, mask):
    return torch.softmax(q @ k.mT * 0.25 + mask, -1) @ v


def fused(function, *inputs, **options):
    program = check(function, *inputs, **options)
    assert any(kernel.name.startswith("attention") for kernel in program.plan.kernels)
    return program


def awkward_mask(keys, fill):
    """A row each: open, wholly masked, masked from the start, masked to the end, and open at its last key alone."""
    j = torch.arange(keys)
    hidden = torch.stack([j < 0, j >= 0, j < keys // 2, j >= 3, j < keys - 1])
    return torch.zeros(hidden.shape).masked_fill(hidden, fill)


CASES = {
    "odd sizes": (sdpa, (37, 45, 13, 7)),
    "one query": (sdpa, (1, 70, 64)),
    "grouped heads": (lambda *x: sdpa(*x, enable_gqa=True), (9, 20, 16, 16, 6, 2)),
    "long and causal": (lambda *x: sdpa(*x, is_causal=True), (210, 210, 8)),
    "capped scores": (lambda q, k, v: torch.softmax(5 * torch.tanh(q @ k.mT / 5), -1) @ v, (12, 12)),
}


@pytest.mark.parametrize("precision", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_shapes_and_spellings(name, precision):
    function, sizes = CASES[name]
    fused(function, *operands(*sizes), precision=precision)


@pytest.mark.parametrize("precision", FORMS)
@pytest.mark.parametrize("function", [sdpa, written_out])
def test_masked_rows_are_as_in_pytorch(function, precision):
    """All -inf gives zeros from the operator and NaN from a softmax, and all lowest gives the mean of the values."""
    q, k, v = operands(5, 200)
    mixed = awkward_mask(200, LOWEST).index_fill(1, torch.arange(150, 200), -math.inf)
    others = [(q, k, v, awkward_mask(200, LOWEST)), (q, k, v, mixed), (q, k, v, awkward_mask(200, -1e4) / 1e3)]
    fused(function, q, k, v, awkward_mask(200, -math.inf), more_inputs=others, precision=precision)


def test_very_many_keys():
    """Few enough steps for a software driver, as long as no loop is left inside them."""
    fused(sdpa, *(x[:1] for x in operands(2, 100_000, 8, heads=1)))


def test_large_scores_and_nan():
    q, k, v = operands(6, 40)
    spoiled = k.clone()
    spoiled[0, 1, 33, 2] = math.nan
    fused(sdpa, q, k, v, more_inputs=[(q * 64, k.round() * 64, v), (q, spoiled, v)])


@pytest.mark.parametrize("precision", FORMS)
def test_dynamic_lengths_with_padding(precision):
    def inputs(queries, keys):
        return (*operands(queries, keys), torch.arange(keys) < torch.tensor([keys, keys // 3]).view(2, 1, 1, 1))

    i, j = Dim("i", max=300), Dim("j", max=300)
    others = [inputs(1, 1), inputs(33, 257), inputs(70, 3), inputs(2, 0)]
    shapes = ({2: i}, {2: j}, {2: j}, {3: j})
    fused(sdpa, *inputs(9, 11), dynamic_shapes=shapes, more_inputs=others, precision=precision)


@pytest.mark.parametrize(("queries", "keys"), [(1, 2048), (7, 32768), (1, 32768)])
def test_keys_past_the_mask_are_never_read(queries, keys):
    """But for each workgroup's first step. Where they share the keys, that can be thousands."""
    q, k, v = operands(queries, keys)
    mask = torch.arange(keys) <= 20 + torch.arange(queries)[:, None]
    program = fused(sdpa, q, k, v, mask, targets=many_cores())
    want = program(q, k, v, mask)
    v[:, :, keys // 4 :] = math.nan  # Even with no weight, it would spoil a sum that it entered.
    assert torch.equal(program(q, k, v, mask), want)


@pytest.mark.parametrize("precision", FORMS)
@pytest.mark.parametrize(("queries", "keys"), [(7, 32768), (1, 32768)])
def test_keys_before_a_window_are_never_read(queries, keys, precision):
    q, k, v = operands(queries, keys, heads=4, key_heads=2)
    behind = keys - 40 + torch.arange(queries)[:, None] - torch.arange(keys)
    mask = (behind >= 0) & (behind < 300)
    program = fused(grouped, q, k, v, mask, targets=many_cores(), precision=precision)
    want = program(q, k, v, mask)
    v[:, :, keys // 4 : keys // 2] = math.nan
    assert torch.equal(program(q, k, v, mask), want)


def grouped(*inputs):
    return sdpa(*inputs, enable_gqa=True)


@pytest.mark.parametrize("precision", FORMS)
def test_the_keys_of_each_call_decide_whether_they_are_shared_out(precision):
    def inputs(keys):
        return (*operands(1, keys, 64, heads=6, key_heads=2), torch.arange(keys)[None] < keys - 5)

    j = Dim("j", max=4000)
    options = {"dynamic_shapes": (None, {2: j}, {2: j}, {1: j}), "precision": precision, "targets": many_cores()}
    program = fused(grouped, *inputs(1024), more_inputs=[inputs(512), inputs(513), inputs(2500)], **options)

    def groups(keys):
        running = steps(program.plan.segments[0].dispatches, {program.plan.methods[0].symbols[0].name: keys})
        return [x.groups[0] for x in running if program.plan.kernels[x.dispatch.kernel].name.startswith("attention")]

    assert groups(512) == [12] and groups(513)[0] % (4 * 16) == 0 and len(groups(513)) == 1


def many_cores():
    return [dataclasses.replace(open_device().target, cores=64)]


@pytest.mark.parametrize("function", [sdpa, written_out])
def test_workgroups_share_the_keys_of_a_lone_query(function):
    q, k, v = operands(1, 8300, 16, 6)
    rows = [row for fill in (-math.inf, LOWEST) for row in awkward_mask(8300, fill)]
    ends = [torch.zeros(8300).masked_fill(torch.arange(8300) >= end, -math.inf) for end in (128, 129, 2049)]
    masks = [row[None] for row in (*rows, *ends)]
    others = [(q, k, v, mask) for mask in masks] + [(64 * q, k.round(), v, masks[0])]
    program = fused(function, q, k, v, masks[0], more_inputs=others, targets=many_cores())
    (segment,) = program.plan.methods[0].stages
    assert [x.groups[0] for x in segment.dispatches if program.plan.kernels[x.kernel].name == "attention"] == [4 * 16]


@pytest.mark.parametrize("precision", FORMS)
def test_workgroups_share_the_keys_of_a_few_queries(precision):
    q, k, v = operands(70, 2100, heads=1)
    ends = torch.arange(70)[:, None] * 31
    masks = [(torch.arange(2100) < ends) & (torch.arange(2100) >= ends - reach) for reach in (3000, 100)]
    others = [(q, k, v, masks[1]), (q, k, v, torch.ones_like(masks[0]))]
    program = fused(sdpa, q, k, v, masks[0], more_inputs=others, precision=precision, targets=many_cores())
    assert kernels(program)[-1] == "pointwise"


def test_shared_keys_of_any_length_before_a_half_precision_product():
    def model(q, k, v, weight):
        return sdpa(q, k, v).flatten(1) @ weight

    def inputs(keys):
        return (*operands(1, keys), torch.randn(32, 8))

    length = {2: Dim("j", max=3000)}
    options = {"dynamic_shapes": (None, length, length, None), "precision": "fp16", "targets": many_cores()}
    fused(model, *inputs(2048), more_inputs=[inputs(1), inputs(130), inputs(2999)], **options)


TILINGS = [
    RegisterTiling(lanes=1, team_rows=1, teams=16, splits=2, chunk=4, staged=2),
    RegisterTiling(lanes=4, team_rows=4, teams=3, splits=4, chunk=4, staged=1),
    RegisterTiling(lanes=2, team_rows=2, teams=1, splits=16, chunk=4, staged=0),
    pytest.param(
        MatrixTiling(subgroups=1, bands=1, splits=3, key_tiles=2, in_registers=False), marks=pytest.mark.matrix
    ),
    pytest.param(
        MatrixTiling(subgroups=2, bands=2, splits=1, key_tiles=1, in_registers=False), marks=pytest.mark.matrix
    ),
    pytest.param(
        MatrixTiling(subgroups=2, bands=2, splits=2, key_tiles=2, in_registers=True), marks=pytest.mark.matrix
    ),
    pytest.param(MatrixTiling(2, 1, 1, 2, in_registers=False, slices=2), marks=pytest.mark.matrix),
    pytest.param(MatrixTiling(2, 1, 1, 1, in_registers=True, slices=4, deep=True), marks=pytest.mark.matrix),
    pytest.param(MatrixTiling(1, 2, 2, 2, in_registers=False, slices=2, deep=True), marks=pytest.mark.matrix),
]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_tilings(tiling, monkeypatch):
    target, on_matrices = open_device().target, isinstance(tiling, MatrixTiling)
    if on_matrices and (not matrix_shape(target) or tiling.in_registers > target.has(Feature.MATRIX2)):
        pytest.skip("the device does not have these matrices")
    require(has_shuffles(target), "subgroup shuffling")
    monkeypatch.setattr(attention, "ranked", lambda *_: [tiling])
    fused(written_out, *operands(21, 75, 12, 20), torch.randn(21, 75), precision="fp16" if on_matrices else "fp32")


@pytest.mark.matrix
def test_peaks_that_lag_behind_the_scores_and_masks_that_leave_keys_alone(monkeypatch):
    """The software driver lets peaks lag only in a lone subgroup."""
    target = open_device().target
    if not matrix_shape(target):
        pytest.skip("the device has no matrices")
    tiling = MatrixTiling(1, 2, 1, 2, target.has(Feature.MATRIX2))
    monkeypatch.setattr(attention, "ranked", lambda *_: [tiling])
    q, k, v = (x.half().float() for x in operands(40, 250))
    i, j = torch.arange(40)[:, None], torch.arange(250)
    hidden = [j < 0, j > i + 150, (j < i + 20) | (j > i + 190), (i == 33) & (j == 100), (i == 7) & (j < 249)]
    masks = [torch.zeros(40, 250).masked_fill(x, fill) for x in hidden for fill in (-math.inf, 3.0)]
    slopes = [(j * slope).expand(40, -1).contiguous() for slope in (0.05, 0.4, -0.4)]
    others = [(q, k, v, mask) for mask in masks + slopes] + [(8 * q, k, v, masks[0])]
    fused(written_out, q, k, v, masks[0], more_inputs=others, precision="fp16")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("depth", "width"), [(300, 170), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((512, 512), (190, 384)))]
)
def test_long_heads_of_any_length_on_the_matrix_units(depth, width, monkeypatch):
    def on_matrices(*arguments):
        """So few queries could otherwise be left to the other form."""
        tilings = ranked(*arguments)
        return [x for x in tilings if isinstance(x, MatrixTiling)] or tilings

    if not isinstance(on_matrices(Problem(2, 70, 45, depth, width, half=True), open_device().target)[0], MatrixTiling):
        pytest.skip("the device has no matrices, or no room for them")
    monkeypatch.setattr(attention, "ranked", on_matrices)

    def inputs(queries, keys):
        return (*operands(queries, keys, depth, width, heads=1), awkward_mask(keys, -math.inf).repeat(15, 1)[:queries])

    i, j = Dim("i", max=75), Dim("j", max=300)
    options = {"dynamic_shapes": ({2: i}, {2: j}, {2: j}, {0: i, 1: j}), "precision": "fp16"}
    program = fused(sdpa, *inputs(70, 45), more_inputs=[inputs(1, 1), inputs(4, 257), inputs(2, 0)], **options)
    assert "attention_matrix" in {kernel.name for kernel in program.plan.kernels}


@pytest.mark.parametrize("head", [192, 256, 320, 512])
def test_long_heads_fit_the_shared_memory_of_nvidia(head):
    nvidia = next(target for target in DESKTOP if target.family == "nvidia")
    assert isinstance(ranked(Problem(8, 4096, 4096, head, head, half=True), nvidia)[0], MatrixTiling)


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_a_long_head_over_many_keys_is_two_products_unless_keys_can_be_skipped(causal):
    if not matrix_shape(open_device().target):
        pytest.skip("the device has no matrices")
    program = check(lambda *x: sdpa(*x, is_causal=causal), *torch.randn(3, 1, 1, 1025, 264), precision="fp16")
    assert ("attention_matrix" in kernels(program)) == causal


def test_the_least_device():
    least = dataclasses.replace(open_device().target, features=frozenset(), limits=Limits(), subgroup_size=None)
    fused(sdpa, *operands(10, 30), targets=[least])


def test_a_head_too_large_for_the_template_is_composed():
    program = check(sdpa, *operands(3, 5, 5000, heads=1), atol=1e-4)
    assert not any(kernel.name.startswith("attention") for kernel in program.plan.kernels)


@pytest.mark.parametrize("subgroup", [None, 4, 16, 64, 128])
@pytest.mark.parametrize("queries", [1, 500])
def test_common_heads_fit_any_device(subgroup, queries):
    target = Target("phone", features=frozenset({Feature.SUBGROUP_OPS}), subgroup_size=subgroup)
    assert all(ranked(Problem(8, queries, 500, head, head, half=False), target) for head in (1, 32, 80, 128))
