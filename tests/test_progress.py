import io
import sys
import time

import pytest

from pumice import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.task("Outer"):
        for _ in progress.track(range(200 if terminal else 5), "Inner", 200):
            if "Inner" not in stream.getvalue():
                time.sleep(0.05)
    assert ("Outer" in stream.getvalue() and "Inner" in stream.getvalue()) if terminal else not stream.getvalue()
    assert sys.stderr is stream
