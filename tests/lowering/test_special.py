import mpmath
import pytest
import torch
from torch import special

import pumice
from tests.lowering.tables import check_table, named, spread, with_edges
from tests.support import as_module, check

PRECISIONS = pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-6), (torch.float64, 2e-13)], ids=str)


@PRECISIONS
def test_error_functions_are_accurate_in_their_tails(dtype, limit):
    x = with_edges(torch.cat([spread(-8, 1.5), spread(-30, 15, 50), 1 - spread(-7, 0, 50)]), dtype)
    table = named(special, "erfc erfcx erfinv ndtri")
    check_table(table, x, rtol=limit, atol=100 * torch.finfo(dtype).tiny, in_float64=True)


@PRECISIONS
def test_gamma_functions(dtype, limit):
    table = named(special, "gammaln digamma log_ndtr entr") | {
        "polygamma": lambda x: special.polygamma(2, x.abs()) + special.polygamma(4, x.abs()),
        "polygamma below zero": lambda x: special.polygamma(3, x.clamp(min=-30.5)),
        "trigamma": lambda x: special.polygamma(1, x.abs() + 100),
    }
    x = with_edges(torch.cat([spread(-3, 2), spread(2, 12, 20).abs()]), dtype)
    check_table(table, x[~x.isinf()], rtol=2 * limit, atol=2 * limit, in_float64=True)


def test_trigamma_follows_pytorch_at_its_poles():
    check(lambda x: special.polygamma(1, x), torch.tensor([-7, -1, 0, -8.01, -0.3, 0.2, 0.5, 1, 6.5]))


def test_zeta_and_incomplete_gamma():
    a = with_edges(torch.cat([spread(-2, 1.3, 20), torch.tensor([-2.5, 4.0])]))
    check_table(named(special, "zeta"), a[:-3, None].clamp(max=30), a[:-3], rtol=1e-4, atol=1e-5, in_float64=True)
    large = torch.tensor([99.0, 100.0, 110.0, 5000.0, 5050.0, 2e4, 2.01e4, 1e7, 1.0003e7])
    a = torch.cat([a[:-1], large])
    check_table(named(torch, "igamma igammac"), a[:, None], a, rtol=1e-5, atol=1e-5, in_float64=True)


def test_incomplete_gamma_declines_float64():
    with pytest.raises(pumice.LoweringError, match="accuracy of float64"):
        check(torch.igamma, *torch.rand(2, 3, dtype=torch.float64))


def test_bessel_functions():
    x = with_edges(torch.cat([spread(-4, 1.9), torch.linspace(-9, 9, 100)]))
    waves = named(special, "bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 airy_ai")
    check_table(waves, x, rtol=1e-5, atol=1e-5, in_float64=True)
    names = "i0 i1 i0e i1e modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1"
    check_table(named(special, names), x[~x.isinf()], rtol=2e-6, atol=1e-36, in_float64=True)


def test_bessel_functions_in_float64_against_mpmath():
    """PyTorch's own are good to only six digits."""
    table = {
        special.bessel_j0: mpmath.j0,
        special.bessel_y1: lambda x: mpmath.bessely(1, x),
        special.i1e: lambda x: mpmath.besseli(1, x) * mpmath.exp(-x),
    }
    x = spread(-2, 2, 15).abs()[1:]
    got = pumice.compile(as_module(lambda x: [f(x) for f in table]), (x,), fallback="error")(x)
    want = [torch.tensor([float(f(v)) for v in x.tolist()], dtype=torch.float64) for f in table.values()]
    torch.testing.assert_close(list(got), want, rtol=1e-13, atol=1e-14)


def test_orthogonal_polynomials():
    table = {name: getattr(special, name) for name in dir(special) if "_polynomial_" in name}
    x = torch.tensor([-3.0, -1.0, -0.7, 0.0, 0.2, 0.9, 1.0, 2.5])
    check_table(table, x[:, None], torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 9, 14]), rtol=1e-4, atol=1e-4)


def test_a_degree_too_high_is_an_input_error():
    program = check(special.legendre_polynomial_p, torch.tensor(0.5), torch.tensor(3))
    with pytest.raises(pumice.InputError, match="degree is over 8192"):
        program(torch.tensor(0.5), torch.tensor(10**6))
