from dataclasses import replace

import pytest
import torch

from pumice.diagnostics.cases import CASES, Case, run_case
from pumice.kernels.codegen.teams import has_shuffles
from pumice.plan.target import Feature
from pumice.vulkan import open_device


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.matrix] * ("fp16" in name)) for name in CASES])
def test_every_case_passes_here(name):
    assert run_case(name, None).fault == ""


def test_a_wrong_result_fails(monkeypatch):
    def differs_once_compiled(x):
        return x + (1 if torch.compiler.is_exporting() else 2)

    monkeypatch.setitem(CASES, "wrong", Case(lambda: (differs_once_compiled, torch.ones(3))))
    assert "off by" in run_case("wrong", None).fault


def test_a_wrong_subgroup_width_is_named(monkeypatch):
    device = open_device()
    if not has_shuffles(target := device.target):
        pytest.skip("Kernels count on no width here.")
    features = target.features - {Feature.SUBGROUP_PINNING}
    monkeypatch.setattr(device, "target", replace(target, subgroup_size=256, features=features))
    assert "where kernels count on 256" in run_case("subgroup width", None).fault
