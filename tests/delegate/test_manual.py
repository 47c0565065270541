"""The examples of docs/delegate.md, and the backend's first import."""

import re
import subprocess
from pathlib import Path

import pytest
from executorch import version

from tests.delegate.lowered import exported, in_one_step, partitioner
from tests.support import assert_matches, run_python

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def example(language):
    return re.search(rf"^```{language}\n(.*?)^```", (ROOT / "docs/delegate.md").read_text(), re.M | re.S)[1]


def run(*words, status=0):
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def test_in_python_and_in_an_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("python"), names := {})
    model, x = names["model"], names["x"]
    assert_matches(names["y"], model(x).detach())

    Path("CMakeLists.txt").write_text(example("cmake"))
    Path("main.cpp").write_text(example("cpp"))
    run("cmake", "-B", "build", f"-DPUMICE={ROOT}", f"-Dexecutorch_DIR={Path(version.__file__).parent}/share/cmake")
    run("cmake", "--build", "build", "-j2")
    printed = run("build/app", "model.pte")
    assert [float(word) for word in printed.split()] == pytest.approx(model(x)[0].tolist(), abs=1e-5)

    data = Path("model.pte").read_bytes()
    Path("damaged.pte").write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert "damaged" in run("build/app", "damaged.pte", status=1)

    file = in_one_step(exported(model, x), partitioner(external_constants_max_data_bytes=4096))
    file.save("small.pte")
    file.write_tensor_data_to_file(".")
    pieces = list(tmp_path.glob("*.ptd"))
    assert len(pieces) > 1 and run("build/app", "small.pte", *pieces) == printed
    assert "missing" in run("build/app", "small.pte", *pieces[1:], status=1)


def test_without_a_compiler_the_import_only_warns(tmp_path):
    code = """if True:
        import warnings, pumice
        with warnings.catch_warnings(record=True, action="always") as caught:
            pumice.executorch.PumicePartitioner()
        print(*(x.message for x in caught if x.category is pumice.PumiceWarning))
    """
    assert "apt install g++" in run_python(code, PUMICE_CACHE_DIR=str(tmp_path), CXX="/absent", CC="/absent")
