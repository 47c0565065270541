"""Which array goes where, what results are called, and what is said of a file of the wrong kind."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import pumice
from tests.support import as_module


class Named(nn.Module):
    def forward(self, a, b):
        return {"difference": a - b, "parts": [a + 1, b + 1], "out0": a * b}


class Builtin(nn.Module):
    def forward(self, input, other):
        return {"difference": input - other}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, one = tmp_path_factory.mktemp("models"), torch.ones(1)
    pumice.compile(as_module(lambda *xs: torch.cat(xs)), (one,) * 11).save(folder / "eleven")
    pumice.compile(Named().eval(), (one, one)).save(folder / "named")
    pumice.compile(Builtin().eval(), (one, one)).save(folder / "builtin")
    return folder


def numbered(prefix, numbers):
    return {f"{prefix}{number}": np.float32([number]) for number in numbers}


@pytest.mark.parametrize(
    "write",
    [
        lambda: safetensors.numpy.save_file(numbered("input_", range(11)), "x.npz"),
        lambda: np.savez("x.npz", **numbered("in", [1, 0, *range(10, 1, -1)])),
        lambda: np.savez("x.npz", **numbered("arr_", sorted(range(11), key=str))),
    ],
)
def test_numbered_arrays_go_by_number(command, saved, write):
    write()
    assert "order" not in command("run", saved / "eleven", "x.npz", "-o", "y.npz").err
    assert np.load("y.npz")["out0"].tolist() == list(range(11))


def test_a_series_goes_by_number_even_if_an_input_has_one_of_its_names(command, saved):
    np.savez("x.npz", input_0=np.float32([5]), input_1=np.float32([3]))
    command("run", saved / "builtin", "x.npz", "-o", "y.npz")
    assert np.load("y.npz")["out0"] == 2


@pytest.mark.parametrize(
    ("words", "difference", "warns"),
    [
        ("a.npy b.npy", 2, False),
        ("b.npy a.npy", -2, True),
        ("b=b.npy a.npy", 2, False),
        ("a=b.npy b=a.npy", -2, False),
        ("x10.npy x2.npy", 8, True),
        ("x2.npy x10.npy", -8, False),
    ],
)
def test_files_go_in_order_with_a_warning_if_their_names_disagree(command, saved, words, difference, warns):
    for name, value in {"a": 5, "b": 3, "x2": 2, "x10": 10}.items():
        np.save(name, np.float32([value]))
    assert ("NAME=FILE" in command("run", saved / "named", *words.split(), "-o", "y.npz").err) == warns
    assert np.load("y.npz")["out0"] == difference


def test_results_keep_their_names_beside_their_numbers(command, saved):
    np.savez("x.npz", a=np.float32([5]), b=np.float32([3]))
    assert "out1 (parts.0): float32[1]" in command("run", saved / "named", "x.npz", "-o", "y.npz").out
    want = {"out0": 2, "out1": 6, "out2": 4, "out3": 15, "difference": 2, "parts.0": 6, "parts.1": 4}
    assert {name: array.item() for name, array in np.load("y.npz").items()} == want
    assert "out0 (difference)" in command("inspect", saved / "named").out


def test_one_named_result_is_one_input(command, saved):
    np.save("x.npy", np.float32([5])), np.save("y.npy", np.float32([3]))
    command("run", saved / "builtin", "x.npy", "y.npy", "-o", "first.npz")
    command("run", saved / "builtin", "first.npz", "y.npy", "-o", "second.npz")
    assert np.load("second.npz")["difference"] == -1


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@pytest.mark.skipif(os.name == "nt", reason="Files have no modes.")
def test_writing_over_a_file_keeps_its_mode(command, saved, mode):
    np.savez("x.npz", a=np.float32([5]), b=np.float32([3]))
    for name in "y.npz", "m.pumice":
        Path(name).touch()
        os.chmod(name, mode)
    pumice.load(saved / "named").save("m.pumice")
    command("run", "m.pumice", "x.npz", "-o", "y.npz")
    assert [os.stat(name).st_mode & 0o777 for name in ("y.npz", "m.pumice")] == [mode, mode]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("m.gguf", lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(99)), "is a GGUF file"),
        ("m.pt2", lambda path: torch.save({"weight": torch.ones(1)}, path), "is a checkpoint"),
        ("m.bin", lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "is a checkpoint"),
        ("m.pt", lambda path: torch.jit.trace(nn.ReLU(), torch.ones(1)).save(path), "is TorchScript"),
        ("m.onnx", lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch"), "is an ONNX model"),
        ("m.st", lambda path: safetensors.numpy.save_file({"weight": np.ones(3)}, path), "is plain safetensors"),
        ("x.npz", lambda path: np.savez(path, np.ones(1)), "NumPy arrays"),
        ("m.txt", lambda path: path.write_text("words"), "nor a .pt2 or .pte file"),
        ("m.pt2", Path.touch, "is empty"),
        ("m", Path.mkdir, "is a folder"),
    ],
)
def test_a_foreign_file_is_named_and_compiling_it_is_not_advised(command, name, write, message):
    write(Path(name))
    for verb in "compile", "run", "inspect", "verify":
        said = " ".join(command(verb, name, status=1).err.split())
        assert message in said and "`pumice compile`" not in said
    for function in pumice.compile, pumice.load:
        with pytest.raises(pumice.FileFormatError, match=message):
            function(name)


def test_a_source_is_known_by_its_content(command):
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), "m.pt2")
    shutil.copy("m.pt2", "exported.pt")
    shutil.copy(Path(__file__).parents[1] / "frontend/pte/samples/mlp.pte", "lowered.bin")
    for name in "exported.pt", "lowered.bin":
        command("compile", name)
        assert pumice.load(Path(name).with_suffix(".pumice")).methods == ("forward",)
