"""A bias that is made by broadcasting is worked out in attention's kernel, however a model spells it."""

import dataclasses

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pumice
from pumice.vulkan import open_device
from tests.kernels.test_attention import LOWEST, fused
from tests.support import Function, kernels

HEADS, HEIGHT, WIDTH, DEPTH = 3, 5, 16, 8
LENGTH = HEIGHT * WIDTH


def small_cache():
    """To which these biases are as large as a real model's are to a GPU."""
    own = open_device().target
    return [dataclasses.replace(own, cores=1, core=dataclasses.replace(own.core, dispatch_work=10_000))]


def relative_terms(q, by_row, by_column):
    grid = q.unflatten(2, (HEIGHT, WIDTH))
    rows, columns = torch.einsum("bnhwc,hkc->bnhwk", grid, by_row), torch.einsum("bnhwc,wkc->bnhwk", grid, by_column)
    return (rows[..., None] + columns[..., None, :]).reshape(*q.shape[:3], LENGTH)


def two_terms(q, k, v, rows, columns):
    return sdpa(q, k, v, (rows[..., None] + columns[..., None, :]).flatten(-2).to(q.dtype))


def terms_made_after_the_scores(q, k, v, *tables):
    return (q @ k.mT / 3 + relative_terms(q, *tables)).softmax(-1) @ v


def slopes_for_two_layers(q, k, v, slopes):
    places = torch.arange(q.shape[2])
    bias = -(places - places[:, None]).abs() * slopes[:, None, None].abs()
    return sdpa(sdpa(q, k, v, bias), k, v, bias)


def table_and_padding(q, k, v, table):
    return sdpa(q, k, v, table + (k[:, :1, None, :, 0] > 0) * LOWEST)


TABLES = (HEIGHT, HEIGHT, DEPTH), (WIDTH, WIDTH, DEPTH)
CASES = {
    "two terms": (two_terms, (2, HEADS, LENGTH, HEIGHT), (2, HEADS, LENGTH, WIDTH)),
    "terms from products": (lambda q, k, v, *tables: sdpa(q, k, v, relative_terms(q, *tables)), *TABLES),
    "terms made after the scores": (terms_made_after_the_scores, *TABLES),
    "slopes": (slopes_for_two_layers, (HEADS,)),
    "table and padding": (table_and_padding, (HEADS, LENGTH, LENGTH)),
    "scaled": (lambda q, k, v, bias: sdpa(q, k, v, bias / 2), (2, HEADS, LENGTH, LENGTH)),
}


def largest_grid(program):
    """Threads in the largest dispatch that is neither a product nor attention."""
    (segment,) = program.plan.methods[0].stages
    pairs = ((program.plan.kernels[x.kernel], x.groups[0]) for x in segment.dispatches)
    return max((x.invocations * groups for x, groups in pairs if x.name in ("pointwise", "reduce")), default=0)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=[pytest.mark.matrix, pytest.mark.slow])])
@pytest.mark.parametrize("name", CASES)
def test_a_bias_is_never_stored(name, precision):
    function, *shapes = CASES[name]
    inputs = *torch.randn(3, 2, HEADS, LENGTH, DEPTH), *(torch.randn(shape) / 2 for shape in shapes)
    program = fused(function, *inputs, precision=precision, targets=small_cache())
    assert largest_grid(program) < 2 * LENGTH * LENGTH // 8


@pytest.mark.matrix
def test_terms_in_half_precision():
    inputs = *torch.randn(3, 2, HEADS, 77, DEPTH).half(), torch.randn(2, HEADS, 77, 11), torch.randn(2, HEADS, 77, 7)
    assert len(kernels(fused(two_terms, *inputs, precision="fp16", targets=small_cache()))) == 1


def test_a_bias_that_is_small_only_in_the_example():
    def inputs(length):
        return *torch.randn(3, 1, HEADS, length, DEPTH), torch.randn(HEADS)

    length = {2: Dim("length", max=8192)}
    options = {"dynamic_shapes": (length, length, length, None), "more_inputs": [inputs(1), inputs(201)]}
    program = fused(slopes_for_two_layers, *inputs(9), **options)
    (segment,) = program.plan.methods[0].stages
    assert sum(program.plan.kernels[x.kernel].name == "pointwise" for x in segment.dispatches) <= 1  # For the slopes.


def test_constant_slopes_do_not_become_a_constant_bias(tmp_path):
    slopes = torch.rand(12)
    module = Function(lambda *x: slopes_for_two_layers(*x, slopes))
    program = pumice.compile(module, tuple(torch.zeros(3, 1, 12, 1500, 8)))
    assert kernels(program) == ["attention", "attention"]
    program.save(tmp_path / "slopes.pumice")
    assert (tmp_path / "slopes.pumice").stat().st_size < 1 << 20
