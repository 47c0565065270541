"""The Java binding, on this machine's JVM. scripts/check-java installs what these need."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import pumice

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("javac"), reason="a JDK is missing")]
ROOT = Path(__file__).parents[2]
NAME, OFFSET = "modèle 🌋.pumice", 1001


def run(*words, **options):
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False, **options)
    printed = done.stdout + done.stderr
    assert done.returncode == 0 and not re.search("WARNING in native|warning:|Validation", printed), printed
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("java")
    run("cmake", "-S", ROOT / "runner/bindings/java", "-B", folder, "-DPUMICE_WERROR=ON", "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--build", folder, "-j2", "--target", "all", "pumice-run")
    return folder


def java(built, *words, classes=".", **options):
    path = f"{built / 'pumice.jar'}:{classes}"
    return run("java", "-Xcheck:jni", f"-Djava.library.path={built}", "-cp", path, *words, **options)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(5, 8), nn.Linear(8, 4)

    def forward(self, x, ids):
        y = self.layer(x + self.table(ids)).softmax(-1)
        return {"scores": y, "best": y.argmax(-1), "half": y.half(), "any": (y > 0.5).any(), "none": y[:0] + 1}


class Count(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([10], dtype=torch.int32))

    def forward(self, step):
        self.total += step
        step += 1
        return self.total


def test_java_has_the_bits_of_python_and_c(built, tmp_path):
    x, ids, rows = torch.randn(3, 8), torch.tensor([3, 1, 4]), {0: Dim("rows")}
    methods = {
        "forward": export(Scores(), (x, ids), dynamic_shapes=(rows, rows)),
        "count": export(Count(), (torch.ones(1, dtype=torch.int32),)),
    }
    program = pumice.compile(methods, fallback="error")
    program.save(model := tmp_path / NAME)
    (archive := tmp_path / "archive").write_bytes(bytes(OFFSET) + model.read_bytes() + bytes(77))
    x.numpy().tofile(tmp_path / "x.bin")
    with archive.open("rb") as file:
        assert java(built, Path(__file__).with_name("Checks.java"), str(OFFSET), cwd=tmp_path, stdin=file) == "passed\n"

    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "ids.npy", ids)
    run(built / "runner/pumice-run", model, "x.npy", "ids.npy", "-o", "c", cwd=tmp_path)
    for number, result in enumerate(program(x, ids).values()):
        from_c = np.load(tmp_path / f"c/out{number}.npy").tobytes()
        assert (tmp_path / f"out{number}.bin").read_bytes() == result.numpy().tobytes() == from_c


def test_the_library_fits_pages_of_16_kb_and_exports_only_its_methods(built):
    library = built / "libpumice_jni.so"
    alignments = re.findall(r"LOAD .* (0x\w+)\n", run("readelf", "--program-headers", "--wide", library))
    assert alignments and all(int(x, 16) >= 16384 for x in alignments)
    names = re.findall(r" T (\w+)", run("nm", "--dynamic", "--defined-only", library))
    assert names and all(name.startswith("Java_org_pumice_Native_") for name in names)


@pytest.mark.parametrize("language", ["java", "kotlin"])
def test_the_manual(built, language, tmp_path):
    if language == "kotlin" and not shutil.which("kotlinc"):
        pytest.skip("Kotlin's compiler is missing")
    model = nn.Linear(4, 2)
    pumice.compile(model.eval(), (torch.zeros(1, 4),)).save(tmp_path / "model.pumice")
    code = re.search(rf"^```{language}\n(.*?)^```", (ROOT / "docs/java.md").read_text(), re.M | re.S)[1]
    (source := tmp_path / ("Main.java" if language == "java" else "Main.kt")).write_text(code)
    if language == "kotlin":
        words = ["kotlinc", source, "-cp", built / "pumice.jar", "-include-runtime", "-d", "main.jar"]
        subprocess.run(words, cwd=tmp_path, check=True)
    printed = java(built, source if language == "java" else "MainKt", classes="main.jar", cwd=tmp_path)
    want = model(torch.tensor([1.0, 2, 3, 4])).tolist()
    assert [float(x) for x in printed.strip("[]\n").split(",")] == pytest.approx(want, abs=1e-5)
