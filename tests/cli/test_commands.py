import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.cli.dataflow import dataflow
from tests.support import as_module, run_python

PTE = Path(__file__).parent.parent / "frontend/pte/samples"
MARKUP = "<script>alert(1)</script>[bold]"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8)
        self.add_module(MARKUP, nn.Linear(8, 4))

    def forward(self, ids, shift):
        y = getattr(self, MARKUP)(self.words(ids) + shift)
        return y.softmax(-1), y.argmax(-1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("un modèle") / "à part"
    folder.mkdir()
    model, ids, shift = Model().eval(), torch.tensor([3, 1, 4, 1, 5]), torch.randn(5, 8)
    length = Dim("length", max=100)
    exported = torch.export.export(model, (ids, shift), dynamic_shapes=({0: length}, {0: length}))
    torch.export.save(exported, folder / "m.pt2")
    pumice.compile(exported).save(folder / "m.pumice")
    np.save(folder / "ids.npy", ids)
    np.save(folder / "shift.npy", shift)
    return SimpleNamespace(
        source=folder / "m.pt2",
        saved=folder / "m.pumice",
        inputs=(folder / "ids.npy", folder / "shift.npy"),
        ids=ids.numpy(),
        shift=shift.numpy(),
        want=[y.detach().numpy() for y in model(ids, shift)],
    )


def assert_results(path, want):
    got = np.load(path)
    assert list(got) == [f"out{number}" for number in range(len(want))]
    for a, b in zip(got.values(), want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def test_compile_then_run_without_the_compilers_dependencies(command, files):
    assert "Wrote m.pumice" in command("compile", files.source, "-o", "m.pumice").out
    code = """
import subprocess
import sys
sys.modules.update(dict.fromkeys(["torch", "slangpy", "sympy", "flatbuffers"]))
from pumice.cli.main import main
main()"""
    run_python(code, "run", "m.pumice", *files.inputs, "-o", "y.npz")
    assert_results("y.npz", files.want)


def test_run_a_source_directly(command, files):
    assert "out1: int64[5]" in command("run", files.source, *files.inputs, "-o", "y").out
    assert_results("y", files.want)


def test_run_inspect_and_bench_a_pte_file(command):
    sample = np.load(PTE / "mlp.npz")
    inputs, want = ([sample[key] for key in sample if word in key] for word in ("in", "out"))
    np.savez("x.npz", *inputs)
    command("run", PTE / "mlp.pte", "x.npz", "-o", "y.npz")
    assert_results("y.npz", want)
    assert "In ExecuTorch, forward is 1 blob and 0 host calls" in command("inspect", PTE / "mlp.pte").out
    assert "median" in command("bench", PTE / "mlp.pte", "--runs", 2).out


def _named(ids, shift):
    np.save("a.npy", ids), np.save("b=.npy", shift)
    return "shift=b=.npy", "a.npy"


def _unusual(ids, shift):
    np.save("a.npy", ids.astype(">i4")), np.save("b.npy", np.asfortranarray(shift.astype(">f8")))
    return "a.npy", "b.npy"


def _safetensors(ids, shift):
    safetensors.torch.save_file({"shift": torch.tensor(shift), "ids": torch.tensor(ids)}, "x")
    return ("x",)


@pytest.mark.parametrize(
    "write",
    [
        _named,
        _unusual,
        _safetensors,
        lambda ids, shift: np.savez("x.npz", ids, shift) or ("x.npz",),
        lambda ids, shift: np.savez_compressed("x.npz", shift=shift, labels=ids * 0, ids=ids) or ("x.npz",),
    ],
)
def test_inputs_as_people_have_them(command, files, write):
    outcome = command("run", files.saved, *write(files.ids, files.shift), "-o", "y.npz")
    assert_results("y.npz", files.want)
    assert outcome.err.count("converting it") == 2 * (write is _unusual)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run SAVED IDS", "give 1 input, but forward takes ids: int64["),
        ("run SAVED IDS absent.npy", "Cannot read absent.npy"),
        ("run SAVED IDS text", "not a .npy, .npz or safetensors"),
        ("run SAVED IDS cut.npy", "cut.npy is damaged"),
        ("run SAVED IDS objects.npy", "something other than numbers"),
        ("run SAVED other_names.npz", "give 0 inputs"),
        ("run SAVED IDS offset=far.npy", "offset=far.npy names no input. They are: ids, shift."),
        ("run SAVED ids=far.npy ids=far.npy", "give 'ids' 2 times"),
        ("run SAVED halves.npy SHIFT", "cannot hold its value 0.5"),
        ("run SAVED IDS huge.npy", "cannot hold its value 1e+300"),
        ("run SAVED far.npy SHIFT", "77"),
        ("run SAVED IDS SHIFT -m decode", "one of: forward"),
        ("run SAVED IDS SHIFT -o nowhere/y.npz", "folder does not exist"),
        ("run SAVED IDS cut.npy -o cut.npy", "would be lost"),
        ("run SAVED IDS SHIFT --precision fp16", "already compiled"),
        ("run SAVED IDS SHIFT --device voodoo", "No device matches"),
        ("run text", "not a .pumice file"),
        ("run absent.pt2", "Cannot read absent.pt2"),
        ("compile other_names.npz", "other_names.npz"),
        ("compile SAVED", "already compiled"),
        ("verify SAVED", "--program"),
        ("inspect SAVED --kernel 99", "no kernel '99'"),
        ("inspect SAVED --html g.html --profile text", "not a trace"),
        ("bench SAVED --size depth=3", "not NAME=NUMBER"),
        ("selftest --only nothing", "No check is named"),
    ],
)
def test_an_error_is_one_message(command, files, words, message):
    Path("text").write_text("These are words, and there are too many of them for a short file. " * 3)
    Path("cut.npy").write_bytes(files.inputs[1].read_bytes()[:-9])
    np.save("objects.npy", np.array([{}]))
    np.save("halves.npy", np.full(5, 0.5)), np.save("huge.npy", np.full((5, 8), 1e300))
    np.save("far.npy", np.full(5, 77))
    np.savez("other_names.npz", b=files.shift, a=files.ids)
    paths = {"SAVED": files.saved, "IDS": files.inputs[0], "SHIFT": files.inputs[1]}
    outcome = command(*(paths.get(word, word) for word in words.split()), status=1)
    (error,) = (line for line in outcome.err.splitlines() if not line.startswith(("note:", "warning:")))
    assert error.startswith("error: ") and message in error and not outcome.out


def test_a_damaged_source_is_one_message_even_from_pytorch(files, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(files.source.read_bytes()[:999])
    done = subprocess.run(
        [sys.executable, "-m", "pumice", "run", tmp_path / "cut.pt2"], capture_output=True, check=False
    )
    assert done.returncode == 1 and done.stderr.startswith(b"error: ") and done.stderr.count(b"\n") == 1


def test_inspect(command, files):
    (plan,) = json.loads(command("inspect", files.saved, "--json").out)["plans"]
    (method,) = plan["methods"]
    (size,) = method["sizes"]
    assert [(x["name"], x["shape"]) for x in method["inputs"]] == [
        ("ids", [size["name"]]),
        ("shift", [size["name"], 8]),
    ]
    assert (size["high"], method["segments"], method["host_ops"]) == (100, 1, [])
    assert method["dispatches"] == sum(kernel["dispatches"] for kernel in plan["kernels"]) > 0
    text = command("inspect", files.saved).out
    assert "to 100" in text and all(kernel["name"] in text for kernel in plan["kernels"])
    assert "void main(" in command("inspect", files.saved, "--kernel", 0).out


def test_a_profile_colours_the_page_whose_names_stay_text(command, files):
    assert "softmax" in command("profile", files.saved, *files.inputs, "--trace", "t.json").out
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if "place" in event["args"]]
    command("inspect", files.saved, "--html", "g.html", "--profile", "t.json")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("g.html").read_text())
    assert sum(tag == "rect" and "style" in attributes for tag, attributes in tags) == len(events) > 0
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in tags)
    assert any(MARKUP in text for text in texts)


def test_the_drawn_graph_follows_the_data():
    two_chains = as_module(lambda a, b, w: ((a @ w) @ w, (b @ b) @ b))
    plan = pumice.compile(two_chains, (torch.randn(8, 16), torch.randn(24, 24), torch.randn(16, 16))).plan
    reached = []
    for number, step in enumerate(dataflow(plan, plan.methods[0], {})):
        reached.append({number} if step.kind == "input" else set().union(*(reached[s] for s in step.sources)))
    assert reached[-2:] == [{0, 2}, {1}]


def test_bench_makes_up_inputs(command, files):
    size = pumice.load(files.saved).plan.methods[0].symbols[0].name
    outcome = command("bench", files.saved, "--json", "--runs", 5, "--size", f"{size}=7")
    timing = json.loads(outcome.out)
    assert timing["runs"] == 5 and 0 < timing["least_ms"] <= timing["median_ms"] and "[7, 8]" in outcome.err


def test_verify_tells_a_file_from_other_weights(command, files):
    assert "agrees with PyTorch" in command("verify", files.source).out
    command("verify", files.source, *files.inputs, "--program", files.saved)
    pumice.compile(
        Model().eval().apply(lambda m: [p.data.neg_() for p in m.parameters(False)]),
        (torch.tensor(files.ids), torch.tensor(files.shift)),
    ).save("other")
    assert "compile it again" in command("verify", files.source, "--program", "other", status=1).out


def test_a_saved_device_is_a_target(command, files):
    name = pumice.vulkan.open_device().name
    assert name in command("devices").out
    command("devices", "--save", "d.json")
    command("compile", files.source, "-o", "m.pumice", "--target", "d.json")
    assert Path("m.pumice").read_bytes() == files.saved.read_bytes()


def test_the_demo_without_the_published_model(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    out = command("demo", "[red]One two.", "One two.").out
    assert "Using a built-in" in out and "[red]One two." in out and "0 host operators" in out and "Latency" in out


@pytest.mark.network
def test_the_demo_finds_the_sentences_that_are_alike(command):
    out = command("demo").out
    assert "built-in" not in out
    similarities = np.array([line.split()[-4:] for line in out.splitlines() if line[:1].isdigit()], float)
    assert (similarities - np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]
