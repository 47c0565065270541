"""Operators that no sample holds, because ExecuTorch's export cannot put them into a file from a small model."""

import pytest
import torch

from pumice.frontend.pte import operators


def call(name, *arguments, dtype=torch.float32):
    return operators.resolve(name).compute(arguments, dtype)


def test_adamw_step_is_pytorchs():
    weight, gradient = torch.nn.Parameter(torch.randn(5)), torch.randn(5)
    zeros = torch.zeros(5)
    results = call(
        "et_vk.adamw_step.default", weight.detach(), zeros, zeros, gradient, 0.1, 0.9, 0.99, 1e-8, 0.3, 0.1, 0.01
    )
    weight.grad = gradient
    optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.9, 0.99), weight_decay=0.3)
    optimizer.step()
    state = optimizer.state[weight]
    torch.testing.assert_close(results, (weight.detach(), state["exp_avg"], state["exp_avg_sq"]) * 2)


def test_requantized_weights_serve_the_product_and_its_gradient():
    scales = torch.rand(2, 4) + 0.5
    weight = torch.randint(-8, 8, (4, 8)) * scales.T.repeat_interleave(4, 1)
    packed = call("et_vk.q4gsw_requant.default", weight, scales, 4).to(torch.uint8)
    x, gradient = torch.randn(3, 8), torch.randn(3, 4)
    torch.testing.assert_close(call("et_vk.linear_q4gsw.default", x, packed, scales, 4, None), x @ weight.T)
    torch.testing.assert_close(
        call("et_vk.linear_q4gsw_backward.default", gradient, packed, scales, 4), gradient @ weight
    )


@pytest.mark.parametrize("mapping", ["ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"])
@pytest.mark.parametrize(("block", "shape"), [([1, 8], (4,)), ([1, 4], (4, 2)), ([4, 8], ()), ([2, 1], (2, 8))])
def test_blocks_come_back_within_half_a_step(mapping, block, shape):
    x = torch.randn(4, 8)
    chosen = call("torchao.choose_qparams_affine.default", x, mapping, block, None, -128, 127, None, None, None, False)
    q = call("torchao.quantize_affine.default", x, block, *chosen, None, -128, 127).to(torch.int8)
    back = call("torchao.dequantize_affine.default", q, block, *chosen, None, -128, 127, None)
    assert chosen[0].shape == shape
    assert (back - x).abs().max() <= 0.501 * chosen[0].max() <= x.abs().max() / 250


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("aten.add.Tensor", (torch.tensor([2**40 + 1]), 1.0, True), torch.tensor([2**40 + 2])),
        ("aten.sum.dim_IntList", (torch.ones(2, 2), (1,), 1.0, None), torch.full((2, 1), 2.0)),
        ("aten._softmax.default", (torch.zeros(1, 2), True, 0), torch.full((1, 2), 0.5)),
        (
            "aten.clamp.default",
            (torch.tensor([torch.inf, -1]), 0, 1.7976931348623157e308),
            torch.tensor([torch.inf, 0]),
        ),
        ("aten.full.default", ((1,), -1.7976931348623157e308, None, None, None, None), torch.tensor([-torch.inf])),
    ],
)
def test_scalars_of_a_blob_take_the_type_that_is_meant(name, arguments, expected):
    torch.testing.assert_close(call(name, *arguments, dtype=expected.dtype), expected, rtol=0, atol=0)
