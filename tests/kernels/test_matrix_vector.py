"""Products with one row, and the norms that are folded into them."""

import pytest
import torch
from torch import nn

import pumice
from tests.support import assert_matches, check
from tests.targets import as_a_gpu


def normed(norm, depth, columns):
    model = nn.Sequential(norm(depth), nn.Linear(depth, columns))
    for parameter in model[0].parameters():
        nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize(
    ("norm", "depth", "columns"), [(nn.RMSNorm, 576, 640), (nn.LayerNorm, 100, 37), (nn.RMSNorm, 2048, 6)]
)
def test_a_norm_and_its_product_are_one_dispatch(norm, depth, columns):
    assert check(normed(norm, depth, columns), 3 + torch.randn(1, depth)).report().dispatches == 1


@pytest.mark.parametrize(("rows", "cores"), [(1, 1), pytest.param(3, 64, marks=pytest.mark.slow)])
def test_many_float_weights_with_more_depth_than_shared_memory_holds(rows, cores):
    program = check(normed(nn.RMSNorm, 9008, 125), torch.randn(rows, 9008), targets=as_a_gpu(cores), atol=1e-4)
    assert program.plan.kernels[-1].name == "matvec" and program.report().dispatches == min(rows, 2)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_packed_weights_give_one_row_what_they_give_many(quantize):
    model, x = normed(nn.RMSNorm, 576, 512).eval(), torch.randn(2, 576)
    one, many = (pumice.compile(model, (rows,), quantize=quantize)(rows) for rows in (x[:1], x))
    assert_matches(one, many[:1])
