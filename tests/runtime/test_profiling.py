import numpy as np

from pumice.plan.model import Space
from pumice.runtime import Program
from pumice.runtime.profiling import profile
from pumice.runtime.timing import Scratch
from pumice.vulkan import open_device
from tests.runtime import plans


def test_a_profile_lists_each_dispatch_with_its_work():
    x = np.ones(1000, np.float32)
    result = profile(Program(plans.bundle(plans.twice_plus(flops="n"))), (x, x))
    assert [(each.kernel.name, each.bytes, each.flops, each.groups) for each in result.dispatches] == [
        ("add", 12_000, 1000, (64, 1, 1))
    ] * 2
    assert result.sizes == {"n": 1000}
    assert result.dispatches[1].start == result.dispatches[0].seconds > 0
    assert min(result.gpu_seconds, result.call_seconds) > 0


def test_profiling_leaves_the_state_alone():
    program = Program(plans.bundle(plans.accumulate()))
    ones = np.ones(8, np.float32)
    program(ones)
    profile(program, (ones,))
    np.testing.assert_array_equal(program(ones * 0), plans.TABLE + 1)


def test_dispatches_run_and_are_timed_on_scratch_buffers(route):
    bundle = plans.bundle(plans.twice_plus())
    dispatches = bundle.plans[0].methods[0].stages[0].dispatches
    x = np.arange(100, dtype=np.float32)
    buffers = {(Space.INPUT, 0): x.view(np.uint8), (Space.INPUT, 1): 400, (Space.ARENA, 0): 400, (Space.OUTPUT, 0): 400}
    with Scratch(open_device(), buffers) as scratch:
        scratch.load(bundle.plans[0].kernels, bundle.blobs)
        scratch.run(dispatches, {"n": 100})
        np.testing.assert_array_equal(scratch.read((Space.OUTPUT, 0)).view(np.float32), 2 * x)
        assert scratch.stopwatch(dispatches, {"n": 100}).run()[0] > 0
