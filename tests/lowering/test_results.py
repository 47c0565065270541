"""Every result of operators that have several. Models seldom read the later ones, so a placeholder can go unnoticed."""

import math

import pytest
import torch

from tests.lowering.tables import check_table
from tests.support import check

aten = torch.ops.aten
flash = aten._scaled_dot_product_flash_attention_for_cpu


def test_flash_attention():
    mask = torch.randn(5, 7).index_fill(0, torch.tensor([2]), -math.inf)
    table = {
        "causal, with shared keys": lambda q, k, _: flash(q, k[:, :2], k[:, 2:], 0.0, True, scale=0.2),
        "with a row masked": lambda q, k, mask: flash(q, k, k, attn_mask=mask),
    }
    check_table(table, torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), mask)


def test_flash_attention_is_one_kernel_when_only_its_output_is_read():
    assert check(lambda q: flash(q, q, q)[0], torch.randn(1, 2, 5, 8).half()).report().dispatches == 1


def labels(x):
    return (x[:, 0] * 2).long().clamp(-1, 3)


def margins(x, reduction):
    return aten.multilabel_margin_loss(x, (x * 2 + 1).long().clamp(-1, 5), reduction)


NORMS = {
    "layer": lambda x, w: aten.native_layer_norm(x, [6], w, w, 1e-5),
    "group": lambda x, w: aten.native_group_norm(x, w, w, 4, 6, 1, 2, 1e-5),
    "batch": lambda x, w: aten._native_batch_norm_legit(x, w, w, True, 0.1, 1e-5),
    "batch with statistics": lambda x, w: aten._native_batch_norm_legit_functional(x, w, w, w, w * w, True, 0.1, 1e-5),
    "batch in eval": lambda x, w: aten._native_batch_norm_legit_no_training(x, w, w, w, w * w, 0.1, 1e-5),
    "batch without update": lambda x, w: aten._batch_norm_no_update(x, w, w, w, w * w, 0.1, 1e-5),
    "weight": lambda x, w: aten._weight_norm_interface(x, w[None], 1),
    "rms": lambda x, w: aten._fused_rms_norm(x, [6], w, 1e-5),
}
OTHERS = {
    "log sigmoid": lambda x, w: aten.log_sigmoid_forward(x),
    "no dropout": lambda x, w: aten.native_dropout(x, 0.5, False),
    "rrelu in eval": lambda x, w: aten.rrelu_with_noise_functional(x, x * 2, 0.1, 0.3, False),
    "fake quantization": lambda x, w: aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, 0, -8, 7),
    **{f"likelihood {n}": lambda x, w, n=n: aten.nll_loss_forward(x, labels(x), w, n, -1) for n in range(3)},
    "likelihood of images": lambda x, w: aten.nll_loss2d_forward(
        x[..., None, None], labels(x)[:, None, None], w, 1, -1
    ),
    **{f"margins {n}": lambda x, w, n=n: margins(x, n) for n in range(3)},
    "margins of one row": lambda x, w: margins(x[1], 0),
    "attention": lambda x, w: aten._scaled_dot_product_attention_math(x, x, x),
}


@pytest.mark.parametrize("table", [NORMS, OTHERS], ids=["norms", "others"])
def test_later_results(table):
    check_table(table, torch.randn(4, 6), torch.rand(6) + 0.5)
