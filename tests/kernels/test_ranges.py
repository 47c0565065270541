"""Dynamic sizes get the kernels that static ones would. The device is described as a GPU, so that they are chosen."""

import dataclasses
import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import pumice
from pumice.kernels import ranges
from pumice.plan.steps import steps
from pumice.vulkan import open_device
from tests.support import as_module, check
from tests.targets import shrunken

ROWS = ({0: Dim("rows")},)


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_KERNELS", 2)


def gpu(cores, **limits):
    return {
        "targets": [
            dataclasses.replace(shrunken(**limits)[0] if limits else open_device().target, software=False, cores=cores)
        ]
    }


def running(program, *sizes):
    """The source of each kernel that runs."""
    (method,) = program.plan.methods
    values = {symbol.name: size for symbol, size in zip(method.symbols, sizes, strict=True)}
    kernels = (program.plan.kernels[x.dispatch.kernel] for x in steps(method.stages[0].dispatches, values))
    return [program.bundle.blobs[kernel.source].tobytes().decode() for kernel in kernels]


def constant(source, name):
    return int(re.search(rf"const int {name} = (\d+);", source)[1])


def tile(source):
    return tuple(constant(source, name) for name in ("TILE_M", "TILE_N", "TILE_K"))


def rows(width, *counts):
    return [(torch.randn(count, width),) for count in counts]


def test_the_example_gets_the_static_tiles_and_more_rows_get_larger_ones():
    layer, (example, *more) = nn.Linear(32, 64), rows(32, 40, 1, 2000)
    program = check(layer, *example, more_inputs=more, dynamic_shapes=ROWS, **gpu(8))
    (static,) = running(pumice.compile(layer, example, **gpu(8)))
    assert tile(running(program, 40)[0]) == tile(static)
    assert tile(running(program, 2000)[0])[0] > tile(static)[0]
    assert all(len(running(program, count)) == 1 for count in range(1, 3000, 7))


def norm_and_sum(x, layer):
    stream = layer(x) + x[:, :32]
    return F.layer_norm(stream, (32,)), stream * 2 + stream.flip(0)


DEEP = {
    "norm adds the parts": lambda x, layer: F.layer_norm(layer(x), (32,)),
    "norm keeps the sums": norm_and_sum,
    "no norm": lambda x, layer: layer(x).relu(),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * bool(i)) for i, x in enumerate(DEEP)])
def test_a_deep_product_is_split_while_it_has_few_rows(name):
    layer, (example, *more) = nn.Linear(3072, 32).requires_grad_(False), rows(3072, 20, 1, 2100)
    options = {"more_inputs": more, "dynamic_shapes": ROWS, "atol": 1e-4, **gpu(50)}
    program = check(lambda x: DEEP[name](x, layer), *example, **options)
    few, many = (running(program, count)[0] for count in (20, 2100))
    assert constant(few, "STEPS") * tile(few)[2] < 3072 <= constant(many, "STEPS") * tile(many)[2]


@pytest.mark.slow
def test_a_gathered_operand_is_written_out_while_it_fits():
    layer, (example, *more) = nn.Linear(200, 256).requires_grad_(False), rows(20, 80, 400)
    options = {"more_inputs": more, "dynamic_shapes": ROWS, **gpu(1, buffer_range=1 << 18)}
    program = check(lambda x: layer(x.repeat(1, 10).flip(1)).amax(1), *example, **options)
    assert len(running(program, 80)) > len(running(program, 400))


@pytest.mark.slow
def test_few_keys_need_no_bounds():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask[None])

    example, more = ((torch.randn(1, 2, n, 8), torch.arange(n) < n // 2) for n in (20, 200))
    length = Dim("length")
    program = check(attend, *example, more_inputs=[more], dynamic_shapes=({2: length}, {0: length}), **gpu(4))
    assert ["BOUNDED = true" in running(program, n)[-1] for n in (20, 200)] == [False, True]


def test_a_size_that_must_be_a_multiple_is_loaded_in_vectors():
    model = as_module(lambda x: x * 2 if x.shape[0] % 8 == 0 else x)
    program = check(model, torch.randn(80), more_inputs=[(torch.randn(8),)], dynamic_shapes=(({0: Dim.AUTO},),))
    assert "StructuredBuffer<uint>" not in running(program, 10)[0]
    with pytest.raises(pumice.InputError, match="size 12 in dimension 0.* in steps of 8"):
        program(torch.randn(12))
