import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from pumice.errors import DeviceError, PumiceWarning
from pumice.plan.target import Feature, Target
from pumice.vulkan import bindings, instance, list_devices, open_device, pipeline_cache, quirks, selection
from tests.support import run_python

MACHINE = [
    SimpleNamespace(index=0, name="llvmpipe (LLVM 15)", kind="software", memory=64),
    SimpleNamespace(index=1, name="Intel Iris Xe", kind="integrated", memory=32),
    SimpleNamespace(index=2, name="GeForce RTX 3050", kind="discrete", memory=4),
    SimpleNamespace(index=3, name="GeForce RTX 4090", kind="discrete", memory=24),
]


@pytest.mark.parametrize(
    ("selector", "variable", "index"),
    [(None, "", 3), (None, "iris", 1), (None, "0", 0), (2, "iris", 2), ("geforce", "", 3), ("3050", "", 2)],
)
def test_the_choice_of_device(monkeypatch, selector, variable, index):
    monkeypatch.setenv("PUMICE_DEVICE", variable)
    with warnings.catch_warnings(action="error"):
        assert selection._choose(MACHINE, selector).index == index


@pytest.mark.parametrize("selector", [4, -1, "5", "radeon", 1.5])
def test_an_unknown_device_is_refused_with_the_choices(selector):
    with pytest.raises(DeviceError, match="No device matches.*Iris"):
        selection._choose(MACHINE, selector)


def test_falling_back_to_a_software_driver_warns(monkeypatch):
    monkeypatch.delenv("PUMICE_DEVICE", raising=False)
    monkeypatch.setattr(selection._registry, "warned", False)
    with pytest.warns(PumiceWarning, match="software driver llvmpipe") as caught:
        selection._choose(MACHINE[:1], None)
        selection._choose(MACHINE[:1], None)
    assert len(caught) == 1


def test_a_device_is_opened_once():
    device = open_device()
    assert open_device(device.adapter.index) is open_device(device) is device
    assert list_devices()[device.adapter.index].target == device.target


def test_features_can_be_switched_off(monkeypatch):
    everything = open_device().target.features
    monkeypatch.setenv("PUMICE_DISABLE", "Subgroup_Ops, matrix")
    matrices = {Feature.MATRIX, Feature.MATRIX2, Feature.MATRIX_BFLOAT16}
    assert open_device().target.features == everything - {Feature.SUBGROUP_OPS, *matrices}
    monkeypatch.setenv("PUMICE_DISABLE", "matrics")
    with pytest.raises(DeviceError, match="'matrics'.*matrix"):
        open_device()


def test_a_device_can_be_opened_with_only_a_targets_features():
    target = open_device(only=Target("small", features=frozenset({Feature.INT16}))).target
    assert (target.vulkan, target.features, target.matrix_shapes) == ((1, 1), {Feature.INT16}, ())


@pytest.mark.matrix
def test_matrix_shapes_come_with_the_feature():
    target = open_device().target
    assert bool(target.matrix_shapes) == target.has(Feature.MATRIX, Feature.MEMORY_MODEL)


@pytest.mark.parametrize(
    ("identity", "unreliable"),
    [
        (quirks.Identity(quirks.QUALCOMM, 0, 64, False), {Feature.MATRIX}),
        (quirks.Identity(quirks.INTEL, 0, 8, True), {Feature.MATRIX}),
        (quirks.Identity(quirks.INTEL, 0, 16, True), set()),
        (quirks.Identity(quirks.AMD, bindings.DRIVER_ID_AMD_PROPRIETARY, 32, False), {Feature.MATRIX}),
        (quirks.Identity(quirks.AMD, bindings.DRIVER_ID_AMD_PROPRIETARY, 32, True), set()),
        (quirks.Identity(quirks.AMD, bindings.DRIVER_ID_MOLTENVK, 32, False), {Feature.SUBGROUP_OPS}),
    ],
)
def test_quirks(identity, unreliable):
    assert quirks.unreliable_features(identity) == unreliable


@pytest.mark.parametrize(
    ("variables", "message"),
    [(["PUMICE_VULKAN_LOADER"], "no Vulkan loader"), (["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "no d")],
)
def test_without_vulkan_the_error_says_what_to_install(tmp_path, variables, message):
    code = """
from pumice import errors, vulkan
try:
    vulkan.open_device()
except errors.DeviceError as error:
    print(error)
"""
    printed = run_python(code, PUMICE_VALIDATE="0", **dict.fromkeys(variables, str(tmp_path / "missing")))
    assert message in printed
    assert instance.install_advice() in printed


@pytest.mark.parametrize(
    ("platform", "library"),
    [("linux", "libvulkan.so.1"), ("win32", "vulkan-1.dll"), ("darwin", "/opt/homebrew/lib/libMoltenVK.dylib")],
)
def test_where_the_loader_is_looked_for(monkeypatch, platform, library):
    monkeypatch.delenv("PUMICE_VULKAN_LOADER", raising=False)
    assert library in instance.loader_candidates(platform)


def test_a_pipeline_cache_is_saved_and_given_back_to_the_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline_cache, "_EMPTY", 0)  # A software driver writes only the header.
    device = open_device()
    create, given = device.api.vkCreatePipelineCache, []

    def spy(handle, info, *others):
        given.append(info._obj.initialDataSize)
        return create(handle, info, *others)

    monkeypatch.setattr(device.api, "vkCreatePipelineCache", spy)
    pipeline_cache.PipelineCache(device, ["a"]).save()
    pipeline_cache.PipelineCache(device, ["a"])
    pipeline_cache.PipelineCache(device, ["b"])
    (entry,) = (tmp_path / "pipelines").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    pipeline_cache.PipelineCache(device, ["a"])
    assert [size > 0 for size in given] == [False, True, False, False]


def test_the_bindings_are_what_the_script_generates():
    pytest.importorskip("vulkan_object")
    script = Path(__file__).parents[2] / "scripts" / "generate_vulkan.py"
    assert subprocess.run([sys.executable, script, "--check"], check=False).returncode == 0


def test_only_nvidia_gets_the_queue_without_graphics():
    general, transfer, compute = 0b111, 0b100, 0b110
    assert quirks.best_queue_family(quirks.NVIDIA, [general, transfer, compute]) == 2
    assert quirks.best_queue_family(quirks.NVIDIA, [transfer, general]) == 1
    assert quirks.best_queue_family(quirks.AMD, [general, transfer, compute]) == 0
    assert quirks.best_queue_family(quirks.NVIDIA, [transfer]) is None
