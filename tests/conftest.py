"""Runs every test under Vulkan's validation layer, and passes every compiled module to spirv-val.

The tools come from `.env/vulkan`, which `scripts/test` makes, or else from the system. Where they are missing the
tests run without them and the header says so, unless PUMICE_TEST_STRICT is set.
"""

import atexit
import ctypes
import functools
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ENVIRONMENT = Path(__file__).parent.parent / ".env"
TOOLS = ENVIRONMENT / "vulkan"
LAYER_FOLDERS = (TOOLS / "share/vulkan/explicit_layer.d", Path("/usr/share/vulkan/explicit_layer.d"))
SPIRV_VAL = shutil.which("spirv-val", path=TOOLS / "bin") or shutil.which("spirv-val")
LAYER = next((path for path in LAYER_FOLDERS if (path / "VkLayer_khronos_validation.json").exists()), None)
VULKAN_FOR_SPIRV = {(1, 3): "vulkan1.1", (1, 4): "vulkan1.1spv1.4", (1, 5): "vulkan1.2", (1, 6): "vulkan1.3"}


def _enable_layer():
    os.environ["VK_LAYER_PATH"] = str(LAYER)
    if LAYER.is_relative_to(TOOLS):
        # The layer needs a newer C++ library than the system's, so it must be loaded before NumPy or PyTorch is.
        ctypes.CDLL(library := str(TOOLS / "lib/libVkLayer_khronos_validation.so"))
        folders = [str(TOOLS / "lib"), *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, dict.fromkeys(folders)))
        # That path serves only child processes. This one needs a manifest that says where the library is.
        manifest = json.loads((LAYER / "VkLayer_khronos_validation.json").read_text())
        manifest["layer"]["library_path"] = library
        os.environ["VK_LAYER_PATH"] = folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        Path(folder, "validation.json").write_text(json.dumps(manifest))
    os.environ.setdefault("PUMICE_VALIDATE", "1")


def _validate_modules():
    from pumice import cache
    from pumice.kernels.toolchain import slang

    unchecked = slang.Queue.modules

    @functools.wraps(unchecked)
    def compile_and_validate(queue, sources):
        modules = unchecked(queue, sources)
        command = [SPIRV_VAL, "--target-env", VULKAN_FOR_SPIRV[queue.spirv_version], "-"]
        for module, source in dict(zip(modules, sources, strict=True)).items():
            if cache.read("validated", key := cache.key(*command, module)) is None:
                done = subprocess.run(command, input=module, capture_output=True, check=False)
                if done.returncode:
                    pytest.fail(f"spirv-val: {(done.stdout + done.stderr).decode()}\n{source}")
                cache.write("validated", key, b"")
        return modules

    slang.Queue.modules = compile_and_validate


os.environ.setdefault("PUMICE_CACHE_DIR", str(ENVIRONMENT / "cache"))
os.environ.setdefault("PUMICE_CHECK_PASSES", "1")
if LAYER and sys.platform != "win32":  # Under Wine those folders hold a library for Linux.
    _enable_layer()
if SPIRV_VAL:
    _validate_modules()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for a job in the background.
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    if os.environ.get("PUMICE_TEST_STRICT") and not (LAYER and SPIRV_VAL and os.environ["PUMICE_VALIDATE"] == "1"):
        raise pytest.UsageError("The validation layer or spirv-val is missing or off. scripts/test installs both.")
    config.addinivalue_line("filterwarnings", "ignore:.*software (driver|renderer|device)")


def pytest_report_header():
    return f"validation layer: {LAYER or 'MISSING'}; spirv-val: {SPIRV_VAL or 'MISSING'}"


def pytest_collection_finish():
    """Each export rescans PyTorch's operators dozens of times, which adds up to minutes."""
    utils = sys.modules.get("torch") and importlib.import_module("torch._export.utils")
    if hasattr(utils, "_materialize_cpp_cia_ops"):
        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def _seeded():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Any message from the layer fails the test. One that expects messages drains them itself."""
    from pumice.vulkan import drain_validation_messages

    try:
        result = yield
    finally:
        messages = drain_validation_messages()
    if messages:
        pytest.fail("The validation layer objects:\n" + "\n".join(messages[:5]), pytrace=False)
    return result
