from typing import NamedTuple

import pytest

from pumice.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `pumice ...` in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        with pytest.raises(SystemExit) as ending:
            main([str(word) for word in words])
        outcome = Outcome(ending.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run
