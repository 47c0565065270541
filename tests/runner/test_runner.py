"""The native runner against the Python runtime."""

import copy
import json
import random
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.container import write_bundle
from pumice.plan.model import Loop, Segment, Space
from pumice.plan.target import Limits, Target
from pumice.runtime import Program
from tests.plan.test_container import assign, places, rewrite
from tests.runner.conftest import (
    DEVICE_ERROR,
    FILE_ERROR,
    INPUT_ERROR,
    SOURCE,
    UNSUPPORTED,
    USAGE_ERROR,
    build,
    output_of,
)
from tests.runner.platforms import NATIVE, PLATFORM
from tests.runtime import plans
from tests.support import as_module, require
from tests.test_desktop import example

ONES = np.ones(8, np.float32)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(700, 32), nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, ids):
        states = self.layer(self.embed(ids))
        return states.mean(1), states.argmax(-1), ids, ids.shape[1] * 2


@pytest.fixture(scope="module", params=[{}, {"storage": "texture", "precision": "fp16", "targets": ["android"]}])
def encoder(request):
    shapes = ({0: Dim("batch", max=4), 1: Dim("length", max=300)},)
    return pumice.compile(Encoder().eval(), (torch.ones(2, 5).long(),), dynamic_shapes=shapes, **request.param)


def test_a_dynamic_model_gives_the_same_bits(run_both_ways, encoder):
    rng = np.random.default_rng(0)
    shapes = [(2, 5), (3, 200), (2, 5), *((2, length) for length in range(6, 24)), (2, 5)]
    run_both_ways.agrees_with(encoder, *[(rng.integers(700, size=shape),) for shape in shapes])


def test_bad_inputs_are_named_and_the_next_call_is_right(run, encoder):
    encoder.save(run.model)
    good = np.arange(10).reshape(2, 5)
    bad = {
        "has size 301 in dimension 1, but the program was compiled for": [np.zeros((2, 301), np.int64)],
        "has dtype float32, but the program takes int64": [good.astype(np.float32)],
        "has 1 dimensions": [good[0]],
        "takes 1 inputs, but was given 2": [good, good],
        "-5000000000": [good - 5_000_000_000 * (good == 0)],
        "no method 'decode'. Name one of: forward": [good, "--method", "decode"],
        "cannot read missing.npy": ["missing.npy"],
        "not a .npy file": [run.model],
    }
    words = [word for call in bad.values() for word in (*call, "--then")]
    run(*words, np.asfortranarray(good.astype(">i4")), "-o", "o", "--keep-going", status=INPUT_ERROR)
    assert [message for message in (*bad, "from int32 to int64") if message not in run.printed] == []
    np.testing.assert_array_equal(run.outputs("o")[0], encoder(good)[0])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(4.0))

    def forward(self, x, flag):
        self.total.add_(x.float())
        return torch.cond(flag, torch.sin, torch.cos, (self.total + torch.rand(4),)), x.mul_(2)


def test_state_random_numbers_and_branches_give_the_same_bits(run_both_ways):
    program = pumice.compile(Stateful().eval(), (torch.ones(4).bfloat16(), torch.tensor(True)), fallback="error")
    run_both_ways.agrees_with(program, *[(ONES[:4] / n, np.array(n % 2 == 0)) for n in (1, 2, 3)])


@pytest.mark.parametrize("segments", [1, 2])
def test_methods_share_state_which_a_failed_call_leaves_alone(run_both_ways, segments):
    run = run_both_ways
    write_bundle(
        plans.bundle(plans.accumulate_then_look_up(segments=segments), plans.accumulate(flops=10**12)), run.model
    )
    index, show = np.zeros(8, np.int32), (ONES * 0, "--method", "accumulate", "-o")
    both = ("--method", "both", ONES)
    run(*both, index, "--repeat", "3", "--then", *both, index + 9,
        "--then", *show, "a", "--then", *show, "b", "--reset",
        "--keep-going", status=INPUT_ERROR)  # fmt: skip
    assert "The index 9 is outside a table of 8." in run.printed
    np.testing.assert_array_equal(run.outputs("a") + run.outputs("b"), [plans.TABLE + 3, plans.TABLE])


def test_an_overflow_is_a_warning_for_that_call_alone(run):
    write_bundle(plans.bundle(plans.overflowing()), run.model)
    loud = np.array([1, 1, 1e6, 1e6], np.float32)
    run(loud, "--repeat", "2", "-o", "o", "--then", ONES, "--then", loud[::-1].copy())
    warnings = [line for line in run.printed.splitlines() if "warning" in line]
    assert len(warnings) == 2
    assert "warning: aten.mm.default at model.py:3 (in b) has" in warnings[0]
    assert "keep_fp32=['b', 'head']" in warnings[0]
    assert "keep_fp32=['aten.exp']" in warnings[1]
    np.testing.assert_array_equal(run.outputs("o")[0], loud)


def test_a_variant_takes_the_sizes_that_its_method_refuses(run):
    general, (symbol,) = plans.twice_plus(), plans.twice_plus().symbols
    once = Segment((0, 1), (2,), (), (plans.dispatch(plans.ADD, *plans.TWO_INPUTS, plans.write(Space.OUTPUT)),))
    variant = replace(general, name="forward[1]", symbols=(replace(symbol, low=1, high=1),), stages=(once,))
    write_bundle(plans.bundle(replace(general, symbols=(replace(symbol, low=2),), variants=(variant,))), run.model)
    run(
        ONES[:1], ONES[:1], "-o", "a", "--then", ONES, ONES, "-o", "b", "--then", ONES[:0], ONES[:0], status=INPUT_ERROR
    )
    assert [run.outputs(name)[0].tolist() for name in "ab"] == [[2], [3] * 8]
    assert "size 0 in dimension 0, but the program was compiled for 2 or more" in run.printed


def test_loops_cover_their_range_and_cannot_hang_the_host(run):
    program = Program(plans.bundle(plans.looped(Loop("n", 256), Loop(256, 64))))
    run.agrees_with(program, *[(np.arange(size, dtype=np.float32),) * 2 for size in (0, 1, 256, 700)])
    for loop, status, error in ((Loop(5, 0), FILE_ERROR, "never ends"), (Loop(1 << 62, 1), INPUT_ERROR, "too large")):
        write_bundle(plans.bundle(plans.looped(loop)), run.model)
        assert error in run(ONES, ONES, status=status).printed


def test_a_program_outlives_its_file(run):
    """The first call's result is written over the file, through a link."""
    write_bundle(plans.bundle(plans.accumulate()), run.model)
    (run.folder / "out0.npy").symlink_to(run.model)
    run(ONES, "-o", ".", "--then", ONES * 0, "--reset", "-o", "o")
    np.testing.assert_array_equal([np.load(run.model), *run.outputs("o")], [plans.TABLE + 2, plans.TABLE])


@pytest.mark.matrix
def test_both_runtimes_choose_the_same_plan_of_a_desktop_file(run):
    model, ids, options = example("fp16")
    program = pumice.compile(model, (ids,), targets=["desktop"], **options)
    run.agrees_with(program, (ids.numpy(),))
    assert f"(plan for {program.plan.target.name})" in run(ids.numpy(), "--time", "1").printed


def test_paths_may_be_long_and_in_any_script(run):
    write_bundle(plans.bundle(plans.twice_plus()), run.model)
    deep = "/".join(["папка 📁" * 6] * 8)
    (run.folder / deep).mkdir(parents=True)
    np.save(run.folder / deep / "入力.npy", ONES)
    run(f"x={deep}/入力.npy", ONES, "-o", f"{deep}/ü/結果", "--cache", f"{deep}/κρυφή")
    assert run.outputs(f"{deep}/ü/結果")[0].tolist() == [3] * 8
    assert (run.folder / deep / "κρυφή").exists()
    assert "Cannot read 없음.pumice" in run.start("없음.pumice", status=FILE_ERROR).printed


def test_inputs_go_in_order_or_by_name(run):
    write_bundle(plans.bundle(plans.twice_plus()), run.model)
    np.save(run.folder / "x.npy", ONES), np.save(run.folder / "y.npy", ONES * 10)
    for words, result in (("x.npy y.npy", 12), ("y=y.npy x.npy", 12), ("y=x.npy x=y.npy", 21), ("y.npy x.npy", 21)):
        assert run(*words.split(), "-o", "o").outputs("o")[0].tolist() == [result] * 8
        assert (
            ("y.npy goes to 'x'. Write NAME=FILE" in run.printed) == ("warning" in run.printed) == (words[:2] == "y.")
        )
    for words, message in (("z=x.npy y.npy", "names no input"), ("x=x.npy x=y.npy", "twice"), ("y=y.npy", "missing")):
        assert message in run(*words.split(), status=INPUT_ERROR).printed


def test_a_model_that_needs_other_strides_is_refused(run):
    method = plans.twice_plus()
    write_bundle(
        plans.bundle(replace(method, values=(replace(method.values[0], strides=(2,)), *method.values[1:]))), run.model
    )
    run(ONES[:1], ONES[:1], "-o", "o", "--then", ONES, ONES, status=INPUT_ERROR)
    assert (run.outputs("o")[0].tolist(), "strides of 'x'" in run.printed) == ([3], True)


@pytest.mark.parametrize("n", [0, 3])
def test_the_plan_is_chosen_calls_are_timed_and_pipelines_cached(run, n):
    original = plans.bundle(plans.twice_plus())
    foreign = plans.with_plan(original, target=Target("elsewhere", limits=Limits(offset_alignment=4)))
    write_bundle(foreign, run.model)
    assert "For 'elsewhere' it lacks bindings at multiples of 4 bytes" in run(status=DEVICE_ERROR).printed
    write_bundle(type(original)(foreign.plans + original.plans, original.blobs), run.model)
    words = (ONES[:n], ONES[:n], "-o", "o", "--time", "3", "--cache", "cache")
    assert "(plan for by hand): median" in run(*words).printed
    cached = (run.folder / "cache").read_bytes()
    for contents in (cached, cached[:-1], b"junk" * 20):
        (run.folder / "cache").write_bytes(contents)
        assert run(*words).outputs("o")[0].tolist() == [3] * n


def test_what_cannot_run_says_why(run):
    write_bundle(plans.bundle(plans.on_host("aten.neg.default")), run.model)
    assert "runs aten.neg.default on the host" in run(ONES, status=UNSUPPORTED).printed
    assert "No device matches 'nothing'" in run("--device", "nothing", status=DEVICE_ERROR).printed
    assert "--time is not an option, or lacks" in run("--time", "soon", status=USAGE_ERROR).printed
    run.environment["PUMICE_VULKAN_LOADER"] = "missing"
    assert "no Vulkan loader" in run(status=DEVICE_ERROR).printed
    rewrite(run.model, lambda header: assign(header, ("__metadata__", "version"), "3"))
    assert "format version 3" in run(status=FILE_ERROR).printed


def test_a_window_that_leaves_its_buffer_is_refused(run):
    def change(header):
        header["__metadata__"]["plan.0"] = header["__metadata__"]["plan.0"].replace('"offset":0', '"offset":256')

    Program(plans.with_plan(plans.bundle(plans.twice_plus()), weights=(), state=())).save(run.model)
    rewrite(run.model, change)
    assert "leaves it" in run(ONES, ONES, status=FILE_ERROR).printed


def test_a_host_operator_without_an_origin_is_damage(run):
    def change(header):
        header["__metadata__"]["plan.0"] = header["__metadata__"]["plan.0"].replace('"origin":', '"other":')

    write_bundle(plans.bundle(plans.on_host("aten.neg.default")), run.model)
    rewrite(run.model, change)
    assert "op is missing" in run(ONES, status=FILE_ERROR).printed


def test_damaged_files_are_refused(run):
    pumice.compile(as_module(torch.neg), (torch.ones(8),)).save(run.model)
    data, rng = run.model.read_bytes(), random.Random(0)
    bits = rng.sample(range(80 * 8), 30) + rng.sample(range(len(data) * 8), 30)
    flipped = [data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :] for bit in bits]
    for damaged in (*flipped, *(data[:size] for size in (0, 1, 70, 85, len(data) // 2, len(data) - 1))):
        run.model.write_bytes(damaged)
        run(ONES, status=FILE_ERROR)


@pytest.mark.parametrize("count", [80, pytest.param(3000, marks=pytest.mark.slow)])
def test_fuzzed_plans_with_a_good_checksum_do_not_crash_the_reader(run, count):
    write_bundle(plans.bundle(plans.steered(), plans.accumulate_then_look_up(segments=2)), run.model)
    run.environment |= {"PUMICE_VULKAN_LOADER": "missing", "ASAN_OPTIONS": "exitcode=99"}  # So leaks count here.
    data, rng = run.model.read_bytes(), random.Random(0)
    oddities = [None, True, -1, 0, 1, 2**63 - 1, 2**63, 1.5, "", "n", "\ud800😀", [], [[]], {}, ["mod", "n", 0]]

    def change(header):
        text = header["__metadata__"]["plan.0"]
        document = json.loads(text)
        spots, pieces = zip(*places(document), strict=True)
        assign(document, rng.choice(spots), copy.deepcopy(rng.choice(rng.choice([oddities, pieces]))))
        cut = rng.randrange(len(text))
        broken = text[:cut] + rng.choice(["", "\\", '"', '"\\u12', "[" * 200, "-"]) + rng.choice(["", text[cut:]])
        header["__metadata__"]["plan.0"] = json.dumps(document) if rng.random() < 0.8 else broken

    refused = 0
    for _ in range(count):
        run.model.write_bytes(data)
        rewrite(run.model, change)
        refused += "damaged" in run(status=(FILE_ERROR, DEVICE_ERROR)).printed
    assert count / 2 < refused < count


@pytest.mark.skipif(not NATIVE, reason="Once is enough.")
def test_each_file_calls_only_those_before_it(executable):
    listed = subprocess.run(
        ["nm", "-g", executable.with_name("libpumice.a")], capture_output=True, text=True, check=True
    )
    defined, members = set(), listed.stdout.strip().split("\n\n")
    assert len(members) == len([*SOURCE.glob("src/*.c"), "os/posix.c"])
    for member in members:
        symbols = re.findall(r"(\w) (p(?:m|umice)_\w+)", member)
        assert {name for kind, name in symbols if kind == "U"} <= defined, member.splitlines()[0]
        defined.update(name for _, name in symbols)


@pytest.mark.skipif(NATIVE, reason="This build has sanitizers.")
def test_it_is_small(executable, tmp_path):
    output_of(PLATFORM.compiler.replace("gcc", "strip"), executable, "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 300_000


@pytest.mark.skipif(not NATIVE, reason="Once is enough.")
def test_it_cross_compiles_for_aarch64_and_is_small(tmp_path):
    require(shutil.which("aarch64-linux-gnu-gcc"), "the aarch64 cross compiler", needs_root=True)
    program = build(tmp_path, "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
    subprocess.run(["aarch64-linux-gnu-strip", program], check=True)
    assert program.read_bytes()[18] == 183  # ELF's number for the machine.
    assert program.stat().st_size < 300_000
