import math

import pytest
import torch

from tests.lowering.tables import check_table, spread, with_edges

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def samples(dtype):
    if dtype.is_floating_point:  # Within every integer type's reach, beyond which PyTorch's answer is undefined.
        return torch.cat([torch.rand(30) * 127, torch.tensor([0.0, -0.0, -0.9, 0.4, 1.0])]).to(dtype)
    wide = [0, 1, -1, 255, 256, -129, 2049, 65519, 65520, 2**24 + 1, 2**32, -(2**40) - 3, 2**53 + 1, -(2**63)]
    return torch.cat([torch.tensor(wide), torch.randint(-3, 3, (21,)) ** 9]).to(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair_of_dtypes_on_a_transposed_view_of_odd_size(source):
    table = {str(dtype): lambda x, dtype=dtype: x.T.to(dtype) for dtype in DTYPES}
    check_table(table, samples(source).view(5, 7), rtol=0, atol=0)


def test_negative_floats_truncate_toward_zero():
    table = {str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in DTYPES[2:6]}
    check_table(table | {"large": lambda x: (x * 2.0**50).long()}, torch.rand(33) * -127)


def test_rounding_to_halves():
    ties = torch.tensor([2049.0, 2051.0, 257.0, 259.0, 65519.9, 65520.0, 2.0**-25, 3 * 2.0**-25, 3.4e38])
    table = {"half": torch.Tensor.half, "bfloat16": torch.Tensor.bfloat16}
    table |= {f"{name} and back": lambda x, narrow=narrow: narrow(x).float() for name, narrow in table.items()}
    check_table(table, with_edges(torch.cat([ties, -ties, spread(-9, 6)])), rtol=0, atol=0)


@pytest.mark.parametrize("source", [torch.uint8, torch.int16, torch.float16, torch.float32, torch.int64], ids=str)
def test_viewing_bits_as_another_dtype(source):
    halves = torch.cat([spread(-8, 4, 14), torch.tensor([0.0, -0.0, math.inf, 65504.0])]).half()
    table = {str(dtype): lambda x, dtype=dtype: x.view(dtype) for dtype in DTYPES[1:]}
    check_table(table, halves.view(4, 8).view(source), rtol=0, atol=0)


def test_fake_quantization():
    scales, zeros = torch.tensor([0.1, 0.03, 0.5]), torch.tensor([0, 7, 15], dtype=torch.int32)
    table = {
        "tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        "channels": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 15),
    }
    check_table(table, torch.randn(5, 3, 7))
