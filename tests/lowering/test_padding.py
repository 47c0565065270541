import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import check

MARGINS = [(2, 3), (-1, 2), (1, -2, 3, 0), (1, 2, 0, 1, 2, 1)]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_modes(mode):
    def model(x):
        return [F.pad(x[(0,) * (3 - len(margins) // 2)], margins, mode) for margins in MARGINS]

    check(model, torch.randn(2, 2, 3, 4, 6))


def test_fill_values():
    def model(x):
        return (
            F.pad(x, (1, 1, -1, 2), value=-torch.inf),
            F.pad(x.long(), (2, 0), value=2**40),
            F.pad(x > 0, (0, 1), value=1),
            F.pad(x[:0], (0, 0, 1, 1), value=2.5),
            F.pad(torch.complex(x, -x), (1, 0), value=3),
        )

    check(model, torch.randn(3, 5))


def test_margins_that_depend_on_sizes():
    def model(x):
        return F.pad(x, (0, 12 - x.shape[-1])), F.pad(x, (3, 3), "reflect"), F.pad(x, (2, 1), "circular")

    sizes = [{2: Dim("length", min=4, max=11)}]
    check(model, torch.randn(1, 2, 7), dynamic_shapes=sizes, more_inputs=[(torch.randn(1, 2, n),) for n in (4, 11)])
