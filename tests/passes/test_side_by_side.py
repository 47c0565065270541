"""Independent small nodes as one dispatch."""

import pytest
import torch

from tests.support import check
from tests.targets import bare


class Counters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(5):
            self.register_buffer(f"count{number}", torch.tensor(number))

    def forward(self, x):
        for count in self.buffers():
            count.add_(x[0])
        return x * sum(self.buffers())


CASES = {
    "other shapes and dtypes": (lambda x, y: (x.sin(), y.T > 0, (y * 4).char().flip(0)), [(24,), (4, 6)], 1),
    "other sizes": (lambda x, y: (x.sin(), y.cos()), [(24,), (25,)], 2),
    "a reduction": (lambda x, y: (x.sin(), y.sum(1)), [(24,), (24, 40)], 2),
    "large": (lambda x, y: (x.sin(), y.cos()), [(1 << 18,)] * 2, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_dispatches(name):
    function, shapes, dispatches = CASES[name]
    assert check(function, *map(torch.randn, shapes)).report().dispatches == dispatches


def test_updates_of_state():
    x = torch.tensor([3, 4])
    assert check(Counters(), x, more_inputs=[(x,), (-x,)]).report().dispatches <= 3
    check(Counters(), x, more_inputs=[(x,)], targets=bare())
