"""Sizes and integer arguments as numbers: PyTorch has them in 64 bits."""

import pytest
import torch
from torch.export import Dim

from pumice.plan.target import Feature
from tests.support import check
from tests.targets import shrunken

TARGETS = pytest.mark.parametrize("without", [[], [Feature.INT64]], ids=["native", "pairs of words"])


@TARGETS
def test_arithmetic_on_sizes_passes_32_bits(without):
    def model(x):
        n, m = x.shape
        cube, row = n * (n**2 - 1), x[0]
        whole = torch.arange(m)
        return (
            (row * 1e10 / cube, row * (cube / 6), row * (n * m * 2**20) ** 0.5, row.clamp(min=-cube), row < cube),
            (whole + cube, whole - cube // 3, whole * (cube % 2**33), whole < cube, whole.int() + cube),
            ((whole + 2**40) // cube, whole % cube, torch.full((m,), -cube), torch.arange(cube, cube + m)),
            (whole.to(torch.uint8) + cube, torch.where(whole > 1, cube, whole), cube),
        )

    calls = [(torch.rand(n, m),) for n, m in ((8, 3), (2000, 5), (70_001, 2))]
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    check(model, *calls[0], more_inputs=calls[1:], dynamic_shapes=shapes, targets=shrunken(without), rtol=1e-6, atol=0)


@TARGETS
def test_integer_arguments_pass_32_bits(without):
    def model(x, k):
        whole = torch.arange(x.shape[0])
        numbers = x * k, x * (5 - k), x + k / 3, whole + k, whole - k, whole * k, whole < k, whole.eq(k)
        return *numbers, whole.int() * k, whole.clamp(max=k), torch.full((2,), k), whole + k // 7 + k % 1000

    x = torch.rand(6)
    calls = [(x, k) for k in (3, 2**31 - 1, 2**31, 2**32 + 3, 2**53 + 1, 2**63 - 1)]
    shapes = (None, Dim.DYNAMIC)
    check(model, x, 9, more_inputs=calls, dynamic_shapes=shapes, targets=shrunken(without), rtol=1e-6, atol=0)


def test_sizes_that_fit_stay_in_32_bits():
    def model(x):
        n, m = x.shape
        return x.mean() * (n * m + 1), x.softmax(0).tril()

    program = check(model, torch.rand(4, 6), dynamic_shapes=({0: Dim("n", max=999), 1: Dim("m", max=999)},))
    assert not any(Feature.INT64 in kernel.features for kernel in program.plan.kernels)


def test_sizes_beside_float64_have_its_precision():
    def model(x):
        n = x.shape[0]
        return x / n**0.5, x * (1 / n), x * (n**3 + 1)

    calls = [(torch.rand(n, dtype=torch.float64),) for n in (4, 3001)]
    check(model, *calls[0], more_inputs=calls[1:], dynamic_shapes=({0: Dim.AUTO},), rtol=1e-15, atol=0)


def test_integer_arguments_may_be_negative_under_torch_compile():
    def model(x, k):
        return x * k, x.long() + k, x < k, (x.long() + 3) // k

    compiled, x = torch.compile(model, backend="pumice", dynamic=True), torch.rand(5) * 9
    for k in (3, -4, 2**40 + 1, -(2**45), -(2**31)):
        torch.testing.assert_close(compiled(x, k), model(x, k))


def test_integer_arguments_far_outside_a_tensor():
    def model(x, k):
        return x.tril(k), x.triu(-k), x.roll(k, 1), x.tril(2**31 - 1)

    x = torch.rand(4, 7)
    check(model, x, 3, more_inputs=[(x, 2**31 - 1), (x, 2**40 + 1)], dynamic_shapes=(None, Dim.DYNAMIC))
