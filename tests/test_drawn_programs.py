"""A few of the programs of `python -m fuzz`."""

import pytest

from fuzz.trial import run


@pytest.mark.parametrize("seed", range(24))
def test_drawn_program(seed):
    result = run(seed)
    assert not result.verdict.fails, str(result)
