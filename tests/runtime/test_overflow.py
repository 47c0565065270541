import numpy as np
import pytest

import pumice
from pumice.runtime import Program
from tests.runtime import plans


@pytest.mark.parametrize(
    ("loud", "message"),
    [([2, 3], r"aten.mm.default at model.py:3 \(in b\) .*\['b', 'head'\]"), ([0, 3], r"keep_fp32=\['aten.exp'\]")],
)
def test_a_call_warns_once_of_its_first_overflow(route, recwarn, loud, message):
    program, x = Program(plans.bundle(plans.overflowing())), np.ones(4, np.float32)
    x[loud] = 1e6
    recwarn.clear()
    for _ in range(2):
        with pytest.warns(pumice.PumiceWarning, match=message) as caught:
            np.testing.assert_array_equal(program(x), x)
        assert [each.filename for each in caught] == [__file__]
        program(x / 1e3)
    assert not recwarn
