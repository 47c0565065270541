"""Every way into and out of the device, on plans written by hand."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pumice.errors import FileFormatError, InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import Block, Placement, Segment, Space, blob_name
from pumice.plan.sizes import SizeOp
from pumice.runtime import DeviceTensor, Program, pool, upload
from tests.runtime import plans
from tests.runtime.plans import ADD, BYTES, TABLE, bundle, dispatch, method, read, write

ONES = np.ones(8, np.float32)


def pair(n, seed=0):
    return np.random.default_rng(seed).standard_normal((2, n), np.float32)


@pytest.mark.parametrize("flops", [0, 10**12], ids=["whole", "in-pieces"])
def test_every_size_takes_its_route(route, flops):
    program = Program(bundle(plans.twice_plus(flops=flops)))
    results = []
    for seed, n in enumerate([1, 0, 63, 65, 1023, 1025, 4097, 30_001, 5, 1025, 1_100_003, 30_001]):
        x, y = pair(n, seed)
        results.append((program(x, y), x + y + x))
    for got, want in results:  # Only now, to show that later calls changed nothing.
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("n", [7, 20_000])
@pytest.mark.parametrize(
    "form", [lambda x: x[::-1], lambda x: x.astype(">f4"), lambda x: np.broadcast_to(x[0], x.shape)]
)
def test_any_strides_and_byte_order(route, form, n):
    x, y = map(form, pair(n))
    np.testing.assert_array_equal(Program(bundle(plans.twice_plus()))(x, y), x + y + x, strict=True)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("n", [3000, 600_001])
def test_large_torch_tensors(route, monkeypatch, threads, n):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    program = Program(bundle(plans.twice_plus()))
    for mode in (torch.inference_mode, torch.inference_mode, torch.enable_grad):
        x, y = torch.randn(n + 1)[1:], torch.randn(n, requires_grad=True)
        with mode():
            assert torch.equal(program(x, y), x + y + x)


def test_kept_results_are_copied_out_once_too_many_are_on_loan(route, monkeypatch):
    monkeypatch.setattr(pool, "_LENT_BUFFERS", 3)
    program = Program(bundle(plans.twice_plus()))
    x = np.ones(140_000, np.float32)
    results = [program(x, x * i) for i in range(5)]
    allocations = program.device.live_objects()["allocation"]
    results += [program(x, x * i) for i in range(5, 10)]
    assert program.device.live_objects()["allocation"] == allocations
    program.close()
    assert [(result.min(), result.max()) for result in results] == [(i + 2, i + 2) for i in range(10)]


@pytest.mark.parametrize("n", [0, 5, 20_001])
def test_tensors_stay_on_the_device_between_programs(route, n):
    first, second = Program(bundle(plans.twice_plus())), Program(bundle(plans.twice_plus()))
    x, y = pair(n)
    there = first(first.upload(x), y)
    result = second(there, upload(y))
    assert isinstance(result, DeviceTensor)
    np.testing.assert_array_equal(there.numpy(), x + y + x, strict=True)
    np.testing.assert_array_equal(np.asarray(result), (x + y + x) + y + (x + y + x), strict=True)


def test_weights_are_placed_with_zeros_between(route):
    a, b = (np.arange(n, dtype=np.float32) + 1 for n in (20_000, 3))
    blobs = {blob_name(data.view(np.uint8)): data.view(np.uint8) for data in (a, b)}
    block = Block(160_000, tuple(map(Placement, blobs, (1024, 131_072))))
    add = dispatch(ADD, read(Space.INPUT), read(Space.WEIGHTS), write(Space.OUTPUT))
    original = bundle(method("forward", [DType.F32] * 2, Segment((0,), (1,), (), (add,))))
    original.blobs.update(blobs)
    want = np.zeros(40_000, np.float32)
    want[256:20_256], want[32_768:32_771] = a, b
    np.testing.assert_array_equal(Program(plans.with_plan(original, weights=(block,)))(want * 0), want)


@pytest.mark.parametrize("flops", [0, 10**12], ids=["whole", "in-pieces"])
def test_state_lasts_until_reset(route, flops):
    program = Program(bundle(plans.accumulate(flops=flops)))
    for _ in range(2):
        np.testing.assert_array_equal([program(ONES), program(ONES)], [TABLE + 2, TABLE + 3])
        program.reset()


@pytest.mark.parametrize("bad", [8, -3])
def test_a_failed_check_names_its_value_and_does_not_stick(route, bad):
    program = Program(bundle(plans.look_up()))
    with pytest.raises(InputError, match=f"index {bad} is outside a table of 8"):
        program(np.array([1, bad], np.int32))
    np.testing.assert_array_equal(program(np.array([1, 7], np.int32)), TABLE[[1, 7]])


@pytest.mark.parametrize("segments", [1, 2])
def test_a_failed_call_leaves_the_state_as_it_was(route, segments):
    program = Program(bundle(plans.accumulate_then_look_up(segments=segments), plans.accumulate()))
    program.method("both")(ONES, np.zeros(8, np.int32))
    with pytest.raises(InputError, match="index 9"):
        program.method("both")(ONES, np.full(8, 9, np.int32))
    np.testing.assert_array_equal(program.method("accumulate")(ONES * 0), TABLE + 1)


def test_guards_choose_a_variant_and_a_skipped_dispatch_keeps_its_barrier():
    x, y, out = read(Space.INPUT, 0), read(Space.INPUT, 1), write(Space.OUTPUT)
    dispatches = (
        dispatch(ADD, x, y, write(Space.ARENA)),
        dispatch(ADD, x, x, out, n=0, barrier=True),
        dispatch(ADD, read(Space.ARENA), x, out, guard=SizeOp("le", ("n", 1))),
        dispatch(ADD, read(Space.ARENA), y, out, guard=SizeOp("le", (2, "n"))),
    )
    program = Program(bundle(method("forward", [DType.F32] * 3, Segment((0, 1), (2,), (BYTES,), dispatches))))
    assert program(ONES[:1], ONES[:1] * 10).tolist() == [12]
    assert program(ONES[:2], ONES[:2] * 10).tolist() == [21, 21]
    assert program.report().dispatches == 3


def test_an_indirect_dispatch_takes_its_groups_from_the_device(route):
    x = read(Space.INPUT, 0, 32)
    update = dispatch(plans.ACCUMULATE, x, write(Space.STATE, size=32), n=8, indirect=read(Space.INPUT, 1, 12))
    show = dispatch(ADD, read(Space.STATE, size=32), x, write(Space.OUTPUT, size=32), n=8, barrier=True)
    segment = Segment((0, 1), (2,), (), (update, show))
    program = Program(bundle(method("forward", [DType.F32, DType.I32, DType.F32], segment, shape=(8,))))
    np.testing.assert_array_equal(program(ONES, np.zeros(8, np.int32)), TABLE + 1)
    np.testing.assert_array_equal(program(ONES, np.ones(8, np.int32)), TABLE + 2)


def _with_last_dispatch(**changes):
    original = plans.twice_plus()
    segment = original.stages[0]
    dispatches = (segment.dispatches[0], dataclasses.replace(segment.dispatches[1], **changes))
    return bundle(dataclasses.replace(original, stages=(dataclasses.replace(segment, dispatches=dispatches),)))


_HUGE = SizeOp("add", (1, SizeOp("mul", (SizeOp("eq", ("n", 5)), 1 << 40))))  # 1, unless n is 5.


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"groups": (1, _HUGE, 1)}, InputError, r"too large \(n = 5\): test.add at model.py:7 needs .* workgroups"),
        ({"constants": (_HUGE,)}, InputError, "past 32-bit indexing"),
        ({"windows": (read(Space.ARENA, size=SizeOp("mul", (4, _HUGE))), read(Space.INPUT), write(Space.OUTPUT))},
         InputError, "bytes in one binding"),
        ({"windows": (read(Space.ARENA, offset=SizeOp("mul", (256, SizeOp("eq", ("n", 5))))), read(Space.INPUT),
                      write(Space.OUTPUT))}, FileFormatError, "binds 20 bytes at 256 of arena 0"),
    ],
)  # fmt: skip
def test_what_passes_a_limit_never_reaches_the_driver(changes, error, message):
    program = Program(_with_last_dispatch(**changes))
    with pytest.raises(error, match=message):
        program(ONES[:5], ONES[:5])
    assert program(ONES[:1], ONES[:1]).tolist() == [3]


def test_400_calls_of_mixed_sizes_from_8_threads(route):
    program = Program(bundle(plans.twice_plus()))
    start = threading.Barrier(8)

    def wrong_results(thread):
        start.wait()
        inputs = (pair(n, thread) for n in np.random.default_rng(thread).choice([1, 9, 300, 2000, 5000], 50))
        return sum(not np.array_equal(program(x, y), x + y + x) for x, y in inputs)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(wrong_results, range(8))) == [0] * 8
