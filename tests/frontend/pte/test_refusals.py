"""Files that cannot be run: each gets an error that names the cause and the way out."""

import shutil
from pathlib import Path

import pytest
import torch

from pumice.errors import FileFormatError, LoweringError
from pumice.frontend import pte
from pumice.frontend.pte import operators
from tests.support import run_python

SAMPLES = Path(__file__).parent / "samples"


def swap(old, new):
    def edit(data):
        assert old in data
        return data.replace(old, new)

    return edit


def flip_last_weight(data):
    return data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]


@pytest.mark.parametrize(
    ("name", "edit", "error", "message"),
    [
        ("xnnpack_refused", bytes, LoweringError, "'XnnpackBackend'.*VulkanPartitioner"),
        ("ambiguous_input", bytes, FileFormatError, "which is which.*Remove the unused input"),
        ("external_host", bytes, FileFormatError, "kept in a .ptd file.*model.ptd"),
        ("external_blob", bytes, FileFormatError, "kept in a .ptd file.*model.ptd"),
        ("mlp", swap(b"aten.gelu", b"mine.gelu"), LoweringError, "'mine.gelu.default'.*custom operator"),
        ("portable_only", swap(b"aten::relu", b"aten::rely"), LoweringError, "'aten.rely.out'"),
        ("mlp", swap(b"ET12", b"ET13"), FileFormatError, "ET13.*Upgrade"),
        ("mlp", swap(b"eh00", b"eh01"), FileFormatError, "eh01.*Upgrade"),
        ("mlp", swap(b"VH00", b"VH01"), FileFormatError, "VH01.*Upgrade"),
        ("mlp", swap(b"VK00", b"VK01"), FileFormatError, "VK01.*Upgrade"),
        ("mlp", flip_last_weight, FileFormatError, "checksum.*again"),
        ("mlp", lambda data: data[:-1], FileFormatError, "truncated.*again"),
        ("mlp", lambda data: data[:100], FileFormatError, "truncated.*again"),
        ("mlp", lambda data: b"", FileFormatError, "only 0 bytes"),
        ("mlp", lambda data: b"version https://git-lfs.github.com/spec/v1\n", FileFormatError, "git lfs pull"),
        ("mlp", lambda data: b"PK\3\4" + bytes(99), FileFormatError, "not an ExecuTorch program"),
    ],
)
def test_refusal(tmp_path, name, edit, error, message):
    path = tmp_path / "model.pte"
    path.write_bytes(edit((SAMPLES / f"{name}.pte").read_bytes()))
    with pytest.raises(error, match=f"model.pte.*{message}"):
        pte.load(path)


def test_missing_file_and_weights_in_place_of_a_program(tmp_path):
    with pytest.raises(FileFormatError, match="cannot be read"):
        pte.load(tmp_path / "absent.pte")
    with pytest.raises(FileFormatError, match="a .ptd file of weights"):
        pte.load(SAMPLES / "external_host.ptd")


@pytest.mark.parametrize("name", ["aten.from_file.out", "aten._print.default", "aten.__class__.out", "aten..out", ""])
def test_a_file_can_call_nothing_but_tensor_arithmetic(name):
    with pytest.raises(LoweringError, match="does not know"):
        operators.resolve(name)


class TestWeightsBeside:
    @pytest.fixture
    def program(self, tmp_path):
        return Path(shutil.copy(SAMPLES / "external_host.pte", tmp_path / "model.pte"))

    weights = (SAMPLES / "external_host.ptd").read_bytes()

    def test_file_of_any_name_is_found(self, program):
        program.with_name("_default_external_constant.ptd").write_bytes(self.weights)
        torch.testing.assert_close(
            *(pte.load(p)["forward"].constants for p in (program, SAMPLES / "external_host.pte"))
        )

    def test_files_that_disagree_are_refused_until_one_has_the_programs_name(self, program):
        program.with_name("a.ptd").write_bytes(self.weights)
        program.with_name("b.ptd").write_bytes(flip_last_weight(self.weights))
        with pytest.raises(FileFormatError, match="a.ptd and b.ptd differ.*model.ptd"):
            pte.load(program)
        program.with_name("a.ptd").rename(program.with_suffix(".ptd"))
        assert list(pte.load(program)) == ["forward"]

    def test_another_programs_file_is_not_taken(self, program):
        program.with_name("other.ptd").write_bytes(self.weights)
        program.with_name("other.pte").touch()
        with pytest.raises(FileFormatError, match="kept in a .ptd file"):
            pte.load(program)

    def test_truncated_file_is_named(self, program):
        program.with_suffix(".ptd").write_bytes(self.weights[:-4])
        with pytest.raises(FileFormatError, match="model.ptd.*truncated"):
            pte.load(program)


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_files_are_loaded_or_refused(count):
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    loaded, refused, megabytes = map(int, run_python(code, Path(__file__).with_name("mutate.py"), count).split())
    assert loaded + refused == count
    assert min(loaded, refused) > count // 50, "the mutations no longer try both outcomes"
    assert megabytes < 500
