import pytest
import torch
from torch.export import Dim

import pumice
from tests.support import as_module, check


def rearrangements(x):
    return (
        x.permute(2, 0, 1).reshape(-1, 2),
        x[:, 1:, ::3].flip(0, 2),
        x.roll((2, -9), (1, 2)),
        x.roll(5),
        *torch.unbind_copy(x, -2),
        x.repeat(2, 1, 1, 2),
        x.unfold(2, 3, 2),
        x.diagonal(1, 1, 2),
        x.tril(-1),
        x.triu(2),
        torch.cat([x[:, -1], x[:, 0], x[:, 1]], 1),
    )


def assignments(x):
    y = x.clone()
    y[:, 1::2, -3:] = 7
    y[-1] = x[0, 0]
    y.diagonal(-1, 1, 2).mul_(2)
    y[..., 1:] = y[..., :-1].clone()
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_views_and_assignments(dtype):
    check(lambda x: (rearrangements(x), assignments(x)), torch.arange(140).reshape(5, 4, 7).to(dtype))


def test_a_dynamic_example_that_lies_inside_a_larger_tensor():
    x, longer = torch.randn(20)[5:15], torch.randn(17)
    exported = torch.export.export(
        as_module(lambda x: x.as_strided((2, 2), (1, 2))), (x,), dynamic_shapes=(([Dim.AUTO],),)
    )
    assert torch.equal(pumice.compile(exported, fallback="error")(longer), longer.as_strided((2, 2), (1, 2)))


def test_dynamic_sizes():
    check(
        lambda x: (rearrangements(x), assignments(x)),
        torch.randn(3, 4, 9),
        dynamic_shapes=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}],
        more_inputs=[(torch.randn(2, 4, 12),), (torch.randn(5, 4, 7),)],
    )


def test_a_small_part_of_a_large_tensor_is_written_in_place():
    def run(x):
        y = x * 2
        before = y[3:6].sum(1)
        y[4] = y[5]
        y[5, 1:9] = y[5, :8].clone()
        return y, before, y[3:6].sum(1)

    check(run, torch.randint(9, (300, 256)).float())


def test_as_strided_sees_the_storage():
    def run(x):
        y = x.T * 2  # Stored as x is, so not contiguous.
        beyond_the_view = y[1:, 2:].as_strided((3, 4), (2, 1)), y[2].as_strided((5,), (3,), 1)
        z = x + 1
        z.as_strided((2, 3), (7, 2), 1).neg_()
        return x.as_strided((4, 3), (1, 1)), y.as_strided((2, 6), (6, 1), 3), beyond_the_view, z

    check(run, torch.randn(5, 6))


def test_as_strided_with_a_dynamic_length():
    def frames(x):
        return x.as_strided((2, x.shape[1] - 3, 4), (x.shape[1], 1, 1))

    check(frames, torch.randn(2, 9), dynamic_shapes=[{1: Dim.DYNAMIC}], more_inputs=[(torch.randn(2, 30),)])


def test_memory_outside_the_input_is_refused():
    class Overreach(torch.nn.Module):
        def forward(self, x):
            return x.as_strided((6,), (1,), 0)

    exported = torch.export.export(Overreach(), (torch.randn(9)[2:5],))
    with pytest.raises(pumice.LoweringError, match="no element of its input"):
        pumice.compile(exported)
