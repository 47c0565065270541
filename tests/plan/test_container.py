"""Files: what is written, and that no damage to one gets past the reader."""

import json
import os
import random
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.errors import FileFormatError
from pumice.plan.codec import from_json, to_json
from pumice.plan.container import read_bundle, write_bundle
from pumice.plan.model import Condition, Plan
from pumice.plan.operators import is_allowed
from pumice.plan.sizes import SizeOp, evaluate, size_text
from pumice.plan.validation import validate
from pumice.runtime import Report, load
from tests.runtime import plans
from tests.support import run_python


@pytest.fixture
def bundle():
    return plans.bundle(plans.twice_plus(), plans.accumulate(), plans.look_up(), plans.on_host("aten.neg.default"))


@pytest.fixture
def path(bundle, tmp_path):
    write_bundle(bundle, path := tmp_path / "modèle 1.pumice")
    return path


def rewrite(path, change):
    """Changes the header and mends the checksum, as docs/file-format.md describes it."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    data = len(text).to_bytes(8, "little") + text + data[end:]
    path.write_bytes(data[:55] + b"%08x" % zlib.crc32(data[:55] + data[63:]) + data[63:])


def assign(document, place, value):
    *steps, last = place
    for step in steps:
        document = document[step]
    document[last] = value


def test_a_file_is_safetensors_and_reads_back_the_same(bundle, path):
    again = read_bundle(path)
    assert again.plans == bundle.plans
    for blobs in (again.blobs, safetensors.numpy.load_file(path)):
        assert {name: blob.tobytes() for name, blob in blobs.items()} == {
            n: b.tobytes() for n, b in bundle.blobs.items()
        }
    before = path.read_bytes()
    write_bundle(again, path)  # Over the very file that it looks into.
    assert path.read_bytes() == before


def test_loading_and_running_needs_only_numpy(tmp_path):
    write_bundle(plans.bundle(plans.twice_plus()), tmp_path / "m.pumice")
    code = """
import sys, numpy, pumice.runtime
print(pumice.runtime.load(sys.argv[1])(*numpy.ones((2, 2), "f4")), {"torch", "sympy", "slangpy"} & set(sys.modules))
"""
    assert run_python(code, tmp_path / "m.pumice").strip() == "[3. 3.] set()"


def test_a_failed_save_leaves_the_old_file(bundle, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FileFormatError, match="No space left"):
        write_bundle(plans.bundle(plans.look_up()), path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:99], lambda data: data[:-1] + b"?"])
@pytest.mark.skipif(sys.platform == "win32", reason="A mapped file cannot be overwritten.")
def test_a_program_outlives_its_file(path, damage):
    program, data, before = load(path), path.read_bytes(), path.stat()
    time.sleep(0.02)  # A file's times tick slowly.
    path.write_bytes(damage(data))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` may leave them.
    program.reset()
    np.testing.assert_array_equal(program.method("accumulate")(np.zeros(8, np.float32)), plans.TABLE)
    with pytest.raises(FileFormatError, match="overwritten after it was loaded") as error:
        program.save(path)
    assert "bug" not in str(error.value)
    path.write_bytes(data)
    program.save(copy := path.with_name("copy"))
    assert copy.read_bytes() == data


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_loaded_file_can_be_replaced_where_mapping_pins_it(path, monkeypatch):
    def replace_as_windows_does(source, destination):
        held = Path("/proc/self/maps").read_text() + str([x.resolve() for x in Path("/proc/self/fd").iterdir()])
        if str(destination) in held:
            raise PermissionError(13, "Access is denied")
        os.replace(source, destination)

    programs, data = [load(path), load(path)], path.read_bytes()
    monkeypatch.setattr(Path, "replace", replace_as_windows_does)
    with pytest.raises(FileFormatError, match="denied"):
        programs[0].save(path)
    monkeypatch.setattr("pumice.plan.mapping._MAPPING_PINS", True)
    write_bundle(plans.bundle(plans.look_up()), path)
    programs[1].save(path)
    assert path.read_bytes() == data


def test_every_flipped_bit_and_truncation_is_refused(path):
    data, rng = path.read_bytes(), random.Random(0)
    bits = [*range(80 * 8), *rng.sample(range(len(data) * 8), 200)]
    flipped = [data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :] for bit in bits]
    truncated = [data[:size] for size in (*range(80), *rng.sample(range(len(data)), 20), len(data) - 1)]
    for damaged in (*flipped, *truncated, data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(FileFormatError):
            read_bundle(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (safetensors.numpy.save({"weight": np.ones(3)}), "plain safetensors"),
        (b"PK\x03\x04" + bytes(100), r"\.pt2"),
        (b"\x20\0\0\0ET12" + bytes(100), "ExecuTorch"),
        (bytes(100), "not a .pumice file"),
    ],
    ids=range(6),
)
def test_a_foreign_file_is_named(tmp_path, data, message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(FileFormatError, match=message):
        read_bundle(tmp_path / "m")


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileFormatError, match="folder"):
        read_bundle(tmp_path)
    with pytest.raises(FileFormatError, match="No such file|not found"):
        read_bundle(tmp_path / "missing")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("__metadata__", "version"), "3", "format version 3.*Upgrade"),
        (("__metadata__", "version"), "0", "version is unknown"),
        (("__metadata__", "plans"), "2", "a plan is missing"),
        (("__metadata__", "plan.0"), "[" * 100_000, "nests more than 96"),
        (("__metadata__", "plan.0"), "9" * 5000, "JSON is invalid"),
        (("extra",), {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}, "the blob 'extra'"),
    ],
    ids=range(6),
)
def test_a_bad_header_is_refused(path, place, value, message):
    rewrite(path, lambda header: assign(header, place, value))
    with pytest.raises(FileFormatError, match=message):
        read_bundle(path)


DISPATCH = ("methods", 1, "stages", 0, "dispatches", 0)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*DISPATCH, "windows", 1, "offset"), 256, "binds 32 bytes at 256, which leaves state 0"),
        ((*DISPATCH, "windows", 0, "size"), 33, "leaves input 0"),
        ((*DISPATCH, "windows", 0, "offset"), -16, "leaves input 0"),
        ((*DISPATCH, "windows", 0, "buffer"), -1, "missing input -1"),
        ((*DISPATCH, "windows", 0, "writes"), True, "writes to input 0"),
        ((*DISPATCH, "windows"), [], "wrong number of buffers"),
        ((*DISPATCH, "kernel"), 9, "no kernel 9"),
        ((*DISPATCH, "kernel"), True, r"plan.methods\[1\].stages\[0\].dispatches\[0\].kernel should be a 64-bit"),
        ((*DISPATCH, "guard"), "m", "'m' is used before it is known"),
        ((*DISPATCH, "guard"), ["pow", 2, 3], "should be one of add"),
        ((*DISPATCH, "groups"), [1, 1], "a list of 3"),
        ((*DISPATCH, "surprise"), 1, "without .'surprise'"),
        (("weights", 0, "contents", 0, "offset"), 16, "leaves its buffer"),
        (("kernels", 0, "spirv"), "nothing", "'nothing' is missing"),
        (("methods", 0, "stages"), [], "'z' is used before it is made"),
        (("methods", 3, "stages", 0, "origin", "op"), "aten.from_file.default", "not an operator that a file may"),
    ],
)
def test_a_bad_plan_is_refused_whatever_its_checksum(path, place, value, message):
    def change(header):
        plan = json.loads(header["__metadata__"]["plan.0"])
        assign(plan, place, value)
        header["__metadata__"]["plan.0"] = json.dumps(plan)

    rewrite(path, change)
    with pytest.raises(FileFormatError, match=message):
        read_bundle(path)


@pytest.mark.parametrize(
    "op",
    ["os.system", "builtins.eval", "torch.load", "operator.call", "mylib.foo.default", "aten._print.default",
     "aten.add_.Tensor", "aten.add.out", "aten.add.__class__", "aten._unsafe_index.Tensor", "aten.add.Tensor.x"],
)  # fmt: skip
def test_operators_that_a_file_may_not_call(op, tmp_path):
    assert not is_allowed(op)
    with pytest.raises(FileFormatError, match=f"cannot be saved: {op} at model.py:9 runs on the host"):
        write_bundle(plans.bundle(plans.on_host(op)), tmp_path / "m.pumice")


def places(document, prefix=()):
    items = document.items() if isinstance(document, dict) else enumerate(document) if type(document) is list else ()
    for key, item in items:
        yield (*prefix, key), item
        yield from places(item, (*prefix, key))


def test_fuzzed_plans_are_refused_or_sound(bundle):
    text, rng = to_json(bundle.plans[0]), random.Random(0)
    spots, pieces = zip(*places(json.loads(text)), strict=True)
    oddities = [None, True, -1, 0, 1, 1 << 63, 1.5, "", "n", "\ud800", [], [[]], {}, ["mod", "n", 0], [{}, 1, 2]]
    refused = 0
    for _ in range(600):
        document = json.loads(text)
        assign(document, rng.choice(spots), rng.choice(rng.choice([oddities, pieces])))
        try:
            plan = from_json(Plan, json.dumps(document))
            validate(plan, bundle.blobs)
        except FileFormatError:
            refused += 1
        else:
            assert from_json(Plan, to_json(plan)) == plan
            assert Report.of(plan).kernels == len(plan.kernels)
    assert 300 < refused < 600


OPERATORS = st.sampled_from(["add", "mul", "floordiv", "mod", "min", "max", "eq", "le"])
SIZES = st.recursive(
    st.integers(-9, 9) | st.just("n"),
    lambda sizes: st.builds(SizeOp, OPERATORS, st.tuples(sizes, sizes)),
    max_leaves=8,
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("n") | OPERATORS,
    lambda junk: st.lists(junk, max_size=4) | st.dictionaries(OPERATORS, junk, max_size=1),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(SIZES, st.text('[]{}"\\é😀', max_size=5))
def test_sizes_survive_json_and_print_as_python(size, message):
    assert from_json(Condition, to_json(Condition(size, message))) == Condition(size, message)
    try:
        want = eval(size_text(size), {"n": 5})
    except ZeroDivisionError:
        return
    assert evaluate(size, {"n": 5}) == want


@settings(derandomize=True, deadline=None, max_examples=200)
@given(JUNK | st.tuples(OPERATORS, JUNK, JUNK).map(list))
def test_fuzzed_sizes_are_refused_or_read_exactly(junk):
    text = json.dumps({"holds": junk, "message": ""}, separators=(",", ":"))
    try:
        condition = from_json(Condition, text)
    except FileFormatError:
        return
    assert to_json(condition) == text
