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
from pumice.vulkan.statistics import Statistics, interpreted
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


PINS = {"subgroupSizeControl": True, "computeFullSubgroups": True, "requiredSubgroupSizeStages": 32}
MOLTENVK = {"driverID": "VK_DRIVER_ID_MOLTENVK", "subgroupSize": 32}


@pytest.mark.parametrize(
    ("vendor", "name", "widths", "more", "expected"),
    [
        (0x10DE, "NVIDIA H100", (32, 32), {"shaderSMCount": 132}, ("nvidia", 32, 255, 132, 512)),
        (0x10DE, "NVIDIA GeForce RTX 3090 (NVK GA102)", (32, 32), {"shaderSMCount": 82}, ("nvk", 32, 224, 82, 512)),
        (0x1002, "AMD Radeon RX 7600", (32, 64), {**PINS, "activeComputeUnitCount": 32}, ("rdna", 32, 224, 32, 512)),
        (0x1002, "AMD Radeon RX 9060 XT", (32, 64), PINS, ("rdna4", 32, 224, 8, 512)),
        (0x1002, "Radeon RX 580", (64, 64), {"activeComputeUnitCount": 36}, ("gcn", 64, 224, 36, 512)),
        (0x8086, "Intel(R) Iris(R) Xe Graphics", (8, 32), PINS, ("xe", 8, 128, 6, 512)),
        (
            0x8086,
            "Intel(R) UHD Graphics 620",
            (8, 32),
            {**PINS, "maxComputeWorkgroupSubgroups": 56},
            ("xe", 8, 128, 2, 448),
        ),
        (0x8086, "Intel(R) Arc(TM) A750 Graphics", (8, 32), {}, ("xe", None, 128, 28, 512)),
        (0x8086, "Intel(R) Arc(TM) B580 Graphics", (16, 32), PINS, ("xe2", 16, 128, 20, 512)),
        (0x106B, "Apple M2 Pro", (4, 32), MOLTENVK, ("apple", 32, 128, 20, 512)),
        (0x8086, "Intel(R) Iris(TM) Plus Graphics", (8, 32), MOLTENVK, ("xe", None, 128, 2, 512)),
        (0x10005, "Apple M1 (G13G B1)", (32, 32), {}, ("apple", 32, 128, 8, 512)),
        (0x5143, "Adreno (TM) 730", (64, 128), PINS, ("adreno", 64, 128, 4, 512)),
        (0x13B5, "Mali-G715", (16, 16), {"shaderCoreCount": 7}, ("mali", 16, 64, 7, 512)),
        (0x1010, "PowerVR D-Series", (128, 128), {}, ("phone", 128, 64, 8, 512)),
    ],
)
def test_a_device_gets_its_family(tmp_path, vendor, name, widths, more, expected):
    facts = {"vendorID": vendor, "deviceName": name, "minSubgroupSize": widths[0], "maxSubgroupSize": widths[1]}
    target = find_target(written(tmp_path, PROPERTIES | SUBGROUPS | facts | more))
    assert (target.family, target.subgroup_size, target.registers, target.cores, target.most_threads) == expected


@pytest.mark.parametrize(("vendor", "width", "registers"), [(0x10DE, 32, 255), (0x13B5, 32, 64), (0x8086, 16, 64)])
def test_a_description_without_a_budget_gets_its_familys(tmp_path, vendor, width, registers):
    document = {"name": "GPU", "vendor_id": vendor, "subgroup_size": 32, "features": ["subgroupSizeControl"]}
    target = find_target(written(tmp_path, document))
    assert (target.subgroup_size, target.registers) == (width, registers)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"Register Count": 168, "Local Memory Size": 24}, Statistics(168, 24, None)),
        ({"VGPRs": 96, "Spilled SGPRs": 3, "Spilled VGPRs": 0, "Subgroups per SIMD": 16}, Statistics(96, 0, 16)),
        ({"Max live registers": 200, "Spills": 7, "Max dispatch width": 16}, Statistics(100, 7, None)),
        ({"Registers used": 32, "STP Count": 2, "Max Waves Per Core": 6}, Statistics(128, 2, 6)),
        ({"Registers used": 32, "Spills": 0, "Threads": 2}, Statistics(32, 0, 2)),
        ({"Cycles": 5}, None),
    ],
)
def test_statistics_are_read_in_each_drivers_names(counts, expected):
    assert interpreted(counts) == expected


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
    assert dumped.features == live.features - {Feature.MATRIX, Feature.MATRIX2, Feature.MATRIX_BFLOAT16}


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
        ({"name": "x", "core": {"products": 0}}, "not positive"),
        ({"name": "x", "registers": 0}, "not positive"),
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
