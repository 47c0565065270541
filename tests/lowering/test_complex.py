import pytest
import torch

from tests.lowering.tables import check_table, named
from tests.support import check


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype) * 2


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_arithmetic(dtype):
    table = named(torch, "add sub mul div pow eq ne logical_and logical_or logical_xor") | {
        "numbers": lambda a, b: (2 - a) * 1j + b / (1 + 2j) + a**2 + a**-1 + torch.add(a, b, alpha=0.5j),
        "with reals": lambda a, b: a * b.real + b.imag / a + (a.real * 1j),
        "conjugate": lambda a, b: a.conj() * b + a.conj().imag + a.conj_physical(),
        "parts": lambda a, b: torch.complex(a.imag, b.abs()) + torch.polar(a.abs(), b.angle()) + a.sgn(),
        "where": lambda a, b: torch.where(a.real > 0, a, b.imag).masked_fill(b.imag > 1, 2j),
        "converted": lambda a, b: a.real.to(b.dtype) + a.to(torch.complex64) + b.bool(),
        "made": lambda a, b: torch.full_like(a, 1 - 1j) + torch.ones_like(b) + a.new_zeros(1),
        "product": lambda a, b: (a * b) @ (a + b).mH,
    }
    check_table(table, numbers(7, 1, dtype=dtype), numbers(9, dtype=dtype))


def test_functions():
    names = (
        "exp exp2 expm1 log log2 log10 log1p sqrt sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
    )
    on_cuts = torch.tensor([0, 3, -3, 2j, -2j, 0.5, 1e-6 + 1e-7j, 30 - 20j])
    check_table(named(torch, names), torch.cat([numbers(61), on_cuts]), in_float64=True)


def test_size_and_quotient_neither_overflow_nor_vanish():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j])
    check_table({"abs": torch.abs, "div": lambda z: z / (z * 2j)}, z, rtol=1e-6, atol=0)


def test_rotary_embedding():
    turns = torch.polar(torch.ones(5, 4), torch.randn(5, 4))

    def model(x):
        return torch.view_as_real(torch.view_as_complex(x.reshape(2, 5, 4, 2)) * turns).flatten(2)

    assert check(model, torch.randn(2, 5, 8)).report().dispatches == 1
