"""What differs on Windows. These hold everywhere, and `scripts/test-windows --python` runs them under Wine."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import pumice
from pumice import cache
from pumice.plan.container import write_bundle
from tests.runtime import plans
from tests.support import run_python

ONES = np.ones(8, np.float32)
COMPILE = """
import sys, torch, pumice
from pathlib import Path
assert Path(pumice.__file__).is_relative_to(sys.argv[1])
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(1)).eval(), torch.randn(3, 8)
pumice.compile(model, (x,), fallback="error").save(path := Path(sys.argv[1], "模型.pumice"))
torch.testing.assert_close(pumice.load(path)(x), model(x))
"""
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="Elsewhere an open file can be replaced.")


@pytest.fixture
def path(tmp_path):
    write_bundle(plans.bundle(plans.accumulate()), path := tmp_path / "modèle 模型.pumice")
    return path


def test_a_program_that_has_run_can_be_saved_over_its_own_file(path):
    program, data = pumice.load(path), path.read_bytes()
    program(ONES)
    program.save(path)
    program.reset()
    np.testing.assert_array_equal(program(ONES), plans.TABLE + 2)
    assert path.read_bytes() == data


@pytest.mark.parametrize("pretend", [False, True])
def test_a_closed_program_lets_its_file_go(path, monkeypatch, pretend):
    monkeypatch.setattr("pumice.plan.mapping._MAPPING_PINS", pins := pretend or sys.platform == "win32")
    first, second = pumice.load(path), pumice.load(path)
    for program in (first, second):
        program(ONES)
        program.close()
    first.save(copy := path.with_name("copy"))
    assert copy.read_bytes() == path.read_bytes()
    first.close()
    path.unlink()
    if pins:
        with pytest.raises(pumice.FileFormatError, match="load an intact copy"):
            second.save(copy)


def test_a_damaged_file_can_be_replaced_while_its_error_is_handled(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(pumice.FileFormatError, match="checksum") as handled:
        pumice.load(path)
    path.unlink()
    assert handled.tb


@windows_only
def test_a_file_that_cannot_be_replaced_is_explained_and_nothing_is_left(path):
    program = pumice.load(shutil.copy(path, path.with_name("other")))
    with path.open("rb"), pytest.raises(pumice.FileFormatError, match="open in this or another program"):
        program.save(path)
    assert not list(path.parent.glob("*.tmp"))


def test_the_cache_makes_room_around_an_entry_that_is_open(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PUMICE_CACHE_MEGABYTES", "0.01")
    cache.write("kernels", cache.key("first"), bytes(6000))
    with (tmp_path / "kernels" / cache.key("first")).open("rb"):
        cache.write("kernels", cache.key("second"), bytes(6000))
    assert cache.read("kernels", cache.key("second"))


def test_the_cache_is_among_the_users_local_data(monkeypatch, tmp_path):
    for name in ("PUMICE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")
    assert cache.folder() == tmp_path / "pumice"


@pytest.mark.slow
def test_it_compiles_when_installed_under_any_name(tmp_path):
    home = tmp_path / "José 用户"
    shutil.copytree(Path(pumice.__file__).parent, home / "pumice")
    folders = os.pathsep.join(filter(None, (str(home), os.environ.get("PYTHONPATH"))))
    run_python(COMPILE, home, PYTHONPATH=folders, PUMICE_CACHE_DIR=str(home / "cache"))
    assert list((home / "cache/kernels").iterdir())
