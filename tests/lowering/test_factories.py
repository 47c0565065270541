import torch
from torch.export import Dim

from tests.support import check


def test_factories_of_dynamic_size():
    def model(x):
        n = x.shape[0]
        return (
            (torch.zeros(n, 2), torch.ones(n, dtype=torch.bool), torch.full((2, n), 7, dtype=torch.uint8)),
            (torch.full_like(x, -torch.inf), x.new_full((3,), n), x.clone().fill_(x[0]), torch.ones_like(x).half()),
            (torch.arange(n), torch.arange(n, 0, -2, dtype=torch.int32), torch.arange(2**40, 2**40 + 3) + n),
            (torch.arange(n, dtype=torch.float32), torch.arange(0, n, 0.5), torch.eye(n), torch.eye(2, n).long()),
        )

    check(model, torch.randn(6), dynamic_shapes=({0: Dim.DYNAMIC},), more_inputs=[(torch.randn(9),)], rtol=0, atol=0)


def test_fixed_ranges_and_windows_are_exactly_pytorchs():
    def model(x):
        made = [torch.arange(-1, 1, 0.1), torch.linspace(-1, 1, 7), torch.linspace(0, 50, 12, dtype=torch.int64)]
        made += [torch.logspace(0, 3, 5), torch.hann_window(9), torch.hamming_window(8), torch.kaiser_window(5)]
        return [y * x for y in (*made, torch.fft.rfftfreq(9), torch.tril_indices(3, 4))]

    check(model, torch.tensor(2), rtol=0, atol=0)


def test_ranges_between_tensors():
    def model(a, b):
        whole = torch.linspace(a, 40, 9, dtype=torch.int32)
        return torch.linspace(a, b, 8), torch.linspace(1, b, 1), torch.logspace(a, b, 5, base=2), whole

    check(model, torch.tensor(-2.0), torch.tensor(3.5))


def test_empty_tensors_are_zeros():
    def model(x):
        y = torch.empty_like(x)
        y[:2], y[2:] = x[3:], x[:3]
        return y

    check(model, torch.randn(5))
