"""Long runs: freeing, interrupts, and failures of the device and the process."""

import functools
import gc
import itertools
import os
import sys
import traceback
import weakref
from pathlib import Path

import numpy as np
import pytest

from pumice.errors import DeviceError, PumiceError
from pumice.plan.container import write_bundle
from pumice.plan.model import Block
from pumice.plan.target import Target
from pumice.runtime import Program, engine, load, upload
from pumice.vulkan import bindings as vk
from pumice.vulkan import open_device
from tests.runtime import plans
from tests.support import run_python

X = np.ones(8, np.float32)
LARGE = np.ones(200_000, np.float32)


@pytest.fixture
def bundle():
    return plans.bundle(plans.twice_plus(), plans.accumulate(), plans.accumulate_then_look_up(segments=2))


@pytest.fixture
def path(bundle, tmp_path):
    write_bundle(bundle, tmp_path / "m.pumice")
    return tmp_path / "m.pumice"


def exercise(program):
    program.method("both")(X, np.zeros(8, np.int32))
    return program(X, X).sum() + program(LARGE, LARGE).sum()


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_every_object_is_freed_without_waiting_for_the_collector(route, bundle, closes):
    device = open_device()
    exercise(Program(bundle))
    gc.collect()
    before = device.live_objects()
    gc.disable()
    try:
        program = Program(bundle)
        exercise(program)
        assert device.live_objects() > before
        if closes:
            program.close()
        else:
            del program
        assert device.live_objects() == before
    finally:
        gc.enable()


def test_a_closed_program_says_so_and_its_results_live_on(bundle):
    with Program(bundle) as program:
        result, there = program(LARGE, LARGE), program(program.upload(X), X)
    program.close()
    for use in (lambda: program(X, X), program.reset):
        with pytest.raises(PumiceError, match="closed"):
            use()
    assert (result.min(), result.max(), there.numpy().tolist()) == (3, 3, [3] * 8)


def test_recordings_are_bounded(bundle, monkeypatch):
    monkeypatch.setattr(engine, "RECORDINGS", 4)
    program = Program(bundle)
    counts = []
    for n in [50, *range(1, 20)]:
        assert program(LARGE[:n], LARGE[:n]).sum() == 3 * n
        counts.append(program.device.live_objects())
    assert counts[0] < counts[3] == counts[-1]


def test_running_out_of_memory_leaves_the_program_usable(route, bundle, monkeypatch):
    program = Program(bundle)
    program(X, X)
    allocate = program.device.api.vkAllocateMemory

    def stingy(device, info, *others):
        return vk.ERROR_OUT_OF_DEVICE_MEMORY if info._obj.allocationSize > 1 << 19 else allocate(device, info, *others)

    with monkeypatch.context() as patch:
        patch.setattr(program.device.api, "vkAllocateMemory", stingy)
        with pytest.raises(DeviceError, match="out of memory: .* MiB more are needed.*fp16"):
            program(LARGE, LARGE)
        with pytest.raises(DeviceError, match="out of memory"):
            Program(plans.with_plan(bundle, weights=(Block(1 << 20, ()),)))
        assert program(X, X).tolist() == [3] * 8
    assert program(LARGE, LARGE).min() == 3


def test_memory_stays_within_the_users_limit(bundle, monkeypatch):
    program = Program(bundle)
    program(X, X)
    monkeypatch.setenv("PUMICE_MEMORY_MEGABYTES", str(program.device.allocated_bytes / 1e6 + 0.5))
    assert 0 < program.device.free_bytes <= 600_000
    with pytest.raises(DeviceError, match="out of memory: .* under PUMICE_MEMORY_MEGABYTES"):
        Program(plans.with_plan(bundle, weights=(Block(1 << 26, ()),)))
    monkeypatch.setenv("PUMICE_MEMORY_MEGABYTES", "much")
    with pytest.raises(PumiceError, match="PUMICE_MEMORY_MEGABYTES is 'much'"):
        program(LARGE, LARGE)


def test_a_lost_device_is_an_error_and_can_be_opened_again(bundle, monkeypatch):
    apart = Target("so that no other test's programs are lost")
    program = Program(bundle, open_device(only=apart))
    program(X, X)
    monkeypatch.setattr(program.device.api, "vkQueueSubmit", lambda *arguments: vk.ERROR_DEVICE_LOST)
    for use in (lambda: program(X, X), lambda: program(X, X), program.reset):
        with pytest.raises(DeviceError, match="Load or compile the program again"):
            use()
    program.close()
    assert Program(bundle, open_device(only=apart))(X, X).tolist() == [3] * 8


def interrupted(function, moment):
    """Raises KeyboardInterrupt at one of the moments where Python delivers signals. Returns whether it got so far."""
    moments = itertools.count()

    def hook(frame, event, argument):
        if event not in ("call", "c_return") or not frame.f_globals["__name__"].startswith("pumice"):
            return
        # Python drops an exception in a destructor, and may run one to close a generator.
        for outer, _ in traceback.walk_stack(frame):
            if outer.f_code.co_name in ("__del__", "_run_backwards", "<genexpr>"):
                return
        if next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_anywhere_in_a_call_leaves_the_program_usable(route, bundle):
    program = Program(bundle)
    x, moment = LARGE[:5000], 0
    while interrupted(lambda: program(x, x), moment):
        np.testing.assert_array_equal(program(x * moment, x), x * (2 * moment + 1))
        moment += 1
    assert moment > 20


def test_ctrl_c_while_recording_leaves_the_program_usable(bundle):
    program, moment = Program(bundle), 0
    while interrupted(functools.partial(program, x := LARGE[: 8 + moment], x), moment):
        np.testing.assert_array_equal(program(x * moment, x), x * (2 * moment + 1))
        moment += 3
    assert moment > 100


def test_an_interrupted_call_changes_all_of_the_state_or_none(bundle):
    program = Program(bundle)
    exercise(program)
    program.method("both")(X, np.zeros(8, np.int32))
    program.reset()
    moment, outcomes = 0, set()
    while interrupted(lambda: program.method("both")(X, np.zeros(8, np.int32)), moment):
        outcomes.add(tuple(program.method("accumulate")(X * 0) - plans.TABLE))
        program.reset()
        moment += 1
    assert outcomes == {(0,) * 8, (1,) * 8}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_use_after_fork_is_an_error_and_the_parent_goes_on(path):
    code = """
import os, signal, sys, numpy
from pumice import errors, runtime
program, x = runtime.load(sys.argv[1]), numpy.ones(2, "f4")
program(x, x)
if not os.fork():
    signal.alarm(60)
    for use in (lambda: program(x, x), program.reset, lambda: program.upload(x), lambda: runtime.load(sys.argv[1])):
        try:
            use()
        except errors.DeviceError as error:
            print("spawn" in str(error), flush=True)
    program.close()
    os._exit(0)
print(os.wait()[1], program(x, x))
"""
    assert run_python(code, path).split("\n")[:5] == ["True"] * 4 + ["0 [3. 3.]"]


def test_the_interpreter_exits_cleanly_in_the_middle_of_everything(path):
    code = """
import sys, threading, numpy
from pumice import errors, runtime
program, x = runtime.load(sys.argv[1]), numpy.ones(1_000_000, "f4")
lent, there, started = program(x, x), program.upload(x), threading.Event()
def forever():
    try:
        while True:
            started.set()
            program(x, x)
    except errors.DeviceError:
        pass
threading.Thread(target=forever, daemon=True).start()
started.wait()
print(lent[0])
"""
    assert run_python(code, path).strip() == "3.0"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("what", "count"), [("calls", 10_000), ("sizes", 1500), ("loads", 100)])
def test_memory_is_flat(path, what, count):
    program = load(path)
    step = {
        "calls": lambda i: program(X, X) if i % 50 else program(LARGE, LARGE),
        "sizes": lambda i: program(LARGE[: 2000 - i], LARGE[: 2000 - i]),
        "loads": lambda i: exercise(load(path)),
    }[what]

    def use(steps):
        for i in steps:
            step(i)
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, (
            program.device.allocated_bytes,
            program.device.live_objects(),
            len(os.listdir("/proc/self/fd")),
        )

    host, device = use(range(count // 5))
    host_after, device_after = use(range(count // 5, count + count // 5))
    print(f"{count} {what}: {(host_after - host) / 1e6:+.2f} MB")
    assert device_after == device
    assert host_after - host < 4 << 20


def test_a_tensor_in_a_cycle_comes_back_to_its_pool_whole():
    gc.collect()
    cycle = [upload(LARGE)]
    cycle.append(cycle)
    buffer = weakref.ref(cycle[0].lease.buffer)
    del cycle
    gc.collect()
    assert buffer() is not None
    assert (again := upload(2 * LARGE)).lease.buffer is buffer() and (again.numpy() == 2).all()
