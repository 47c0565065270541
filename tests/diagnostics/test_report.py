import re
from pathlib import Path

import pytest

from pumice.cli import machine
from pumice.diagnostics import speeds
from pumice.diagnostics.selftest import Outcome
from pumice.vulkan import open_device
from tests.cli import conftest

command = conftest.command


@pytest.fixture
def one_fails(monkeypatch):
    """In this process, to save starting two more."""

    def timed(names, run, device):
        return [*(run(name, device) for name in names[:2]), Outcome(names[2], "it hung")]

    monkeypatch.setattr(machine, "run_cases", lambda *_: [Outcome("pointwise", "wrong", cure="int64")])
    monkeypatch.setattr(machine, "each_apart", timed)


def test_a_report_has_the_device_the_failures_and_the_speeds(command, one_fails):
    printed = command("selftest", "--only", "pointwise", "--report", "r.md", status=1).out
    text, target = Path("r.md").read_text(encoding="utf-8"), open_device().target
    wanted = (target.name, target.driver, "torch 2.", "FAIL  pointwise", "PUMICE_DISABLE=int64", "layer norm: it hung")
    assert [words for words in wanted if words not in text or words not in printed] == []
    bandwidth = float(re.search(r"Bandwidth: ([\d.,]+) GB/s", text)[1].replace(",", ""))
    rate, share = re.search(r"\nadd +\S+ +\S+ +([\d.,]+) +(\d+)%", text).groups()
    assert int(share) == pytest.approx(100 * float(rate.replace(",", "")) / bandwidth, abs=2)


def test_a_report_that_cannot_be_written_is_told_first(command, monkeypatch):
    monkeypatch.setattr(machine, "run_cases", None)
    for path in ("missing/r.md", ".", "/proc/r.md"):
        assert "Cannot write" in command("selftest", "--report", path, status=1).err


def test_a_report_says_why_there_is_no_device(command):
    command("selftest", "--device", "nothing", "--report", "r.md", status=1)
    assert re.search("pumice .*Stopped: .*'nothing'", Path("r.md").read_text(encoding="utf-8"), re.S)


@pytest.mark.slow
@pytest.mark.parametrize("name", speeds.NAMES)
def test_every_kernel_is_timed(name):
    speed = speeds.time_case(name, None).speed
    assert min(speed.seconds, speed.bytes) > 0
