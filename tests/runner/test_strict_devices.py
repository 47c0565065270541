"""Both runtimes on a device that has a watchdog, and whose cached memory is not coherent."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.container import write_bundle
from tests.runner.conftest import DEVICE_ERROR
from tests.runner.platforms import NATIVE
from tests.runtime import plans
from tests.support import as_module, run_python

CALL = """
import sys, numpy as np, pumice
try:
    np.save(sys.argv[2], pumice.load(sys.argv[1])(np.load(sys.argv[2])))
except pumice.DeviceError as error:
    print(error)
"""
LENT = """
import sys, numpy as np, pumice
program = pumice.load(sys.argv[1])
for size in (5, 200_000) * 3:
    x = np.random.default_rng().random(size, np.float32)
    result = program(x, x)
    assert np.array_equal(result, x + x + x) and np.array_equal(program(program.upload(x), x).numpy(), result)
    result[:] = 7
    del result
"""


@pytest.fixture(scope="module")
def strict(executable):
    if not NATIVE:
        pytest.skip("The stand-in serves this machine's Python too.")
    library = executable.with_name("strict.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("strict_driver.c"), "-o", library], check=True)
    # The layer would see only the real device's memory types.
    return {"PUMICE_VULKAN_LOADER": str(library), "PUMICE_VALIDATE": "0"}


def test_results_come_through_the_cache(run_both_ways, strict):
    run, x = run_both_ways, np.arange(9, dtype=np.float32)
    write_bundle(plans.bundle(plans.twice_plus()), run.model)
    assert "Cached memory is used" in run_python(LENT, run.model, **strict)
    run.environment |= strict
    assert "Cached memory is used" in run(x, x, "--then", x, -x, "-o", "o").printed
    np.testing.assert_array_equal(run.outputs("o")[0], x)


def test_the_setting_that_a_lost_device_names_cures_it(run, strict):
    x = torch.randn(1 << 18)
    program = pumice.compile(as_module(torch.tanh), (x,))
    program.save(run.model)
    np.save(path := run.folder / "x.npy", x)
    run.environment |= (limited := strict | {"MOST_GROUPS": str(max(os.cpu_count(), 32))})
    for message in (run_python(CALL, run.model, path, **limited), run(path, status=DEVICE_ERROR).printed):
        assert all(word in message for word in ("watchdog", "PUMICE_SPLIT", "TdrDelay", "lockup_timeout", "i915", "xe"))
    run.environment["PUMICE_SPLIT"] = limited["PUMICE_SPLIT"] = "1000000"
    run(path, "-o", "o")
    run_python(CALL, run.model, path, **limited)
    assert run.outputs("o")[0].tobytes() == np.load(path).tobytes() == program(x.numpy()).tobytes()
    run.environment["PUMICE_SPLIT"] = "0.5"
    assert "PUMICE_SPLIT is '0.5'. Set it to a positive whole number" in run(path, status=DEVICE_ERROR).printed


def test_a_long_recurrence_gives_the_same_bits(run):
    sizes = ({0: Dim("length")},)
    program = pumice.compile(nn.LSTM(3, 8, bidirectional=True).eval(), (torch.ones(4, 5, 3),), dynamic_shapes=sizes)
    run.environment["PUMICE_SPLIT"] = "100"
    run.agrees_with(program, *[(torch.randn(length, 5, 3).numpy(),) for length in (2, 5001)])
