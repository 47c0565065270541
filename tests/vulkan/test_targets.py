"""Compiling for devices that are not here."""

import json
import shutil
import subprocess

import pytest
import torch

import pumice
from pumice.errors import FileFormatError, LoweringError
from pumice.plan.codec import to_json
from pumice.plan.presets import ANDROID, ANDROID15
from pumice.plan.target import Feature, Limits, Target
from pumice.vulkan import open_device
from pumice.vulkan.targets import find_target
from tests.support import assert_matches, run_python

LIMITS = {
    "maxPerStageDescriptorStorageBuffers": 24,
    "maxPerStageResources": 200,
    "maxStorageBufferRange": 134217728.0,
    "minStorageBufferOffsetAlignment": "0x0000000000000040",
    "maxPushConstantsSize": 128,
    "maxComputeWorkGroupCount": [65535, 65535, 65535],
    "maxComputeWorkGroupInvocations": 1024,
    "maxComputeWorkGroupSize": [512, 512, 64],
    "maxComputeSharedMemorySize": 32768,
    "maxImageDimension2D": 16384,
}
PROPERTIES = {"deviceName": "Phone 1", "apiVersion": 1 << 22 | 1 << 12 | 128, "vendorID": 0x5143, "limits": LIMITS}
SUBGROUPS = {
    "subgroupSize": 64,
    "supportedStages": ["VK_SHADER_STAGE_COMPUTE_BIT", "VK_SHADER_STAGE_UNHEARD_OF_BIT"],
    "supportedOperations": 255,
}
FEATURES = {"shaderInt16": True, "shaderInt64": False, "cooperativeMatrix": True}


def written(tmp_path, document):
    (path := tmp_path / "device.json").write_text(document if isinstance(document, str) else json.dumps(document))
    return path


@pytest.mark.parametrize(
    "document",
    [
        {"capabilities": {"device": {"features": {"F": FEATURES}, "properties": {"P": PROPERTIES, "S": SUBGROUPS}}}},
        {"VkPhysicalDeviceProperties": PROPERTIES, "VkPhysicalDeviceFeatures": FEATURES, "S": SUBGROUPS},
        {"apiVersion_": 0, "devices": [{"properties": PROPERTIES, "features": FEATURES, "subgroups": SUBGROUPS}]},
    ],
    ids=["profile", "flat", "list"],
)
def test_a_dump_of_a_device_is_a_target(tmp_path, document):
    target = find_target(written(tmp_path, document))
    assert (target.name, target.vulkan, target.subgroup_size) == ("Phone 1", (1, 1), None)
    assert target.features == {Feature.INT16, Feature.SUBGROUP_OPS}
    assert target.limits == Limits(24, 1 << 27, 1 << 30, 64, 128, 65535, 512, 32768, 16384)


@pytest.mark.skipif(not shutil.which("vulkaninfo"), reason="vulkaninfo is missing")
def test_vulkaninfo_agrees_with_the_live_device(tmp_path):
    live = open_device(0).target
    subprocess.run(["vulkaninfo", "--json=0", "-o", tmp_path / "d.json"], check=True, capture_output=True)
    dumped = find_target(tmp_path / "d.json")
    assert (dumped.name, dumped.limits.bindings, dumped.subgroup_size) == (
        live.name,
        live.limits.bindings,
        live.subgroup_size,
    )
    assert dumped.features == live.features - {Feature.MATRIX, Feature.MATRIX2}


def test_a_saved_description_is_a_target(tmp_path):
    target = open_device().target
    assert find_target(str(written(tmp_path, to_json(target)))) == target


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "JSON is invalid"),
        ([1], "it has no 'deviceName'"),
        ({"name": "x", "limits": {"bindings": "many"}}, r"target.limits.bindings should be"),
        ({"name": "x", "limits": {"groups": 0}}, "not positive"),
        ({"name": "x", "subgroup_size": 12}, "power of two"),
        ({"name": "x", "features": ["cooperativeMatrix"]}, "matrix features"),
        ({**PROPERTIES, "apiVersion": 1 << 22}, "older than Vulkan 1.1"),
        ({**PROPERTIES, "apiVersion": None}, "wrong type"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, document, message):
    with pytest.raises(FileFormatError, match=f"does not describe a device: .*{message}.*vulkaninfo"):
        find_target(written(tmp_path, document))


def test_an_unknown_target_is_refused():
    with pytest.raises(LoweringError, match="'andriod' is neither one of 'local', 'android', 'android15'"):
        find_target("andriod")


def test_several_targets_share_a_file_and_its_weights(tmp_path):
    model, x = torch.nn.Linear(256, 256).eval(), torch.randn(8, 256)
    pumice.compile(model, (x,), targets=["android", "android15", "local"]).save(path := tmp_path / "m.pumice")
    assert path.stat().st_size < 1.5 * model.weight.nbytes
    for only, name in ((ANDROID, "android"), (Target("old"), "android"), (None, open_device().target.name)):
        program = pumice.load(path, open_device(only=only))
        assert program.plan.target.name == name
        assert_matches(program(x), model(x).detach())


def test_compiling_for_a_target_needs_no_vulkan(tmp_path):
    code = """
import sys, torch, pumice
program = pumice.compile(torch.nn.ReLU().eval(), (torch.ones(3),), targets=["android15"])
program.save(sys.argv[1])
print(program.report().target)
"""
    path = tmp_path / "m.pumice"
    assert run_python(code, path, PUMICE_VULKAN_LOADER=str(tmp_path / "missing")).strip() == "android15"
    assert pumice.load(path, open_device(only=ANDROID15))(torch.tensor([-1.0, 0, 2])).tolist() == [0, 0, 2]
