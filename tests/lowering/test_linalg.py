import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import pumice
from tests.support import check


def matrices(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_lu_and_what_comes_of_it():
    def run(a, b):
        lu, pivots = linalg.lu_factor(a)
        solved = linalg.solve(a, b), linalg.lu_solve(lu, pivots, b.mT, left=False), linalg.inv(a)
        return lu, pivots, solved, linalg.det(a), *linalg.slogdet(a), *linalg.lu(b)

    check(run, matrices(2, 3, 3), matrices(3, 2), atol=1e-4)


def test_cholesky_and_triangular_systems():
    def run(a, b):
        factor = linalg.cholesky(a)
        return factor, torch.cholesky_solve(b, factor), linalg.solve_triangular(a, b, upper=True, unitriangular=True)

    root = matrices(2, 3, 3)
    check(run, root @ root.mT + torch.eye(3), matrices(3, 2))


def test_qr():
    check(lambda a: (*linalg.qr(a, "complete"), *linalg.qr(a.mT), torch.ormqr(*torch.geqrf(a), a)), matrices(2, 4, 2))


def test_a_singular_matrix():
    singular = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    check(lambda a: (linalg.det(a), *linalg.slogdet(a), linalg.inv_ex(a).info, linalg.cholesky_ex(a).info), singular)
    program = check(linalg.inv, torch.eye(2))
    with pytest.raises(pumice.InputError, match="singular"):
        program(singular)


def test_less_common_products():
    def run(a, b, v):
        products = torch.addbmm(v, a, b, beta=2), torch.addmv(v, a[0], v), F.bilinear(a[0], b[0], a, v[:2])
        return products, linalg.cross(a, b), a[0].trace(), torch.addr(a[0], v, v), torch.kron(a[0], b[1])

    check(run, matrices(2, 3, 3), matrices(2, 3, 3) + 1, matrices(3))


@pytest.mark.parametrize("ends", [[2, 2, 5], [33, 33, 70]], ids=["row by row", "in tiles"])
def test_grouped_products(ends):
    x, weights = matrices(ends[-1], 16).bfloat16(), matrices(3, 16, 24).bfloat16()
    calls = [(x, weights, torch.tensor(given, dtype=torch.int32)) for given in (ends, [0, 1, ends[-1]])]
    check(torch._grouped_mm, *calls[0], more_inputs=calls[1:])
