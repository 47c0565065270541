"""The native runner, built with sanitizers, or for another platform."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.runner.platforms import NATIVE, PLATFORM
from tests.support import require

SOURCE = Path(__file__).parents[2] / "runner"
INPUT_ERROR, FILE_ERROR, DEVICE_ERROR, UNSUPPORTED, USAGE_ERROR = 1, 2, 3, 4, 64


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *options):
    found = shutil.which("cmake") and shutil.which("cc") and Path("/usr/include/vulkan").exists()
    require(found, "CMake, a C compiler or the headers of Vulkan", needs_root=True)
    output_of("cmake", "-S", SOURCE, "-B", folder, "-DPUMICE_WERROR=ON", *options)
    output_of("cmake", "--build", folder, "-j2")
    return folder / f"pumice-run{PLATFORM.suffix}"


@pytest.fixture(scope="session")
def executable(tmp_path_factory):
    checked = "-DPUMICE_SANITIZE=ON", "-DCMAKE_BUILD_TYPE=Debug"
    foreign = *PLATFORM.options, "-DCMAKE_C_FLAGS=-DPUMICE_TESTING"
    return build(tmp_path_factory.mktemp("build"), *(checked if NATIVE else foreign))


class Runner:
    def __init__(self, executable, folder):
        self.executable, self.folder, self.model = executable, folder, folder / "m odèle 模型🌋.pumice"
        # Drivers keep memory until the process ends. A sanitizer's report must not pass for an error of ours.
        self.environment = {"ASAN_OPTIONS": "detect_leaks=0:exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
        if os.environ.get("PUMICE_VALIDATE") == "1":
            self.environment |= {
                "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
                "VK_LAYER_VALIDATE_SYNC": "1",
                "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
            }

    def __call__(self, *words, status=0):
        return self.start(self.model, *words, status=status)

    def start(self, *words, status=0):
        """Arrays among the words are passed as files."""
        command = [*PLATFORM.launcher, self.executable]
        for number, word in enumerate(words):
            if isinstance(word, np.ndarray):
                np.save(path := self.folder / f"{number}.npy", word)
            command.append(path if isinstance(word, np.ndarray) else word)
        environment = os.environ | self.environment | PLATFORM.environment
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, check=False)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode in np.atleast_1d(status), printed
        self.printed = printed
        return self

    def outputs(self, name):
        assert "Validation" not in self.printed, self.printed
        folder = self.folder / name
        return [np.load(folder / f"out{number}.npy") for number in range(len(list(folder.iterdir())))]

    def agrees_with(self, program, *calls):
        program.save(self.model)
        self.repeats(program, *calls)

    def repeats(self, program, *calls):
        """Makes the calls in order, on one state, and on one driver gets the same bits as the program."""
        self(*[word for number, call in enumerate(calls) for word in ("--then", *call, "-o", f"o/{number}")][1:])
        for number, call in enumerate(calls):
            wanted = program.method().runner.run([array.copy() for array in call])
            for got, want in zip(self.outputs(f"o/{number}"), map(np.asarray, wanted), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                if PLATFORM.same_driver:
                    assert got.tobytes() == want.tobytes()
                else:
                    tolerance = 2e-3 if program.plan.precision == "fp16" else 1e-5
                    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@pytest.fixture
def run(executable, tmp_path):
    return Runner(executable, tmp_path)


@pytest.fixture(params=["unified", "staged"])
def run_both_ways(request, run):
    run.environment |= {"PUMICE_STAGE_ALL": "1"} if request.param == "staged" else {}
    return run
