"""Many elementwise functions in one program, since compiling costs more than running. Failures come by name."""

import math

import torch

import pumice
from tests.support import as_module, assert_matches

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, math.inf, -math.inf, math.nan]


def spread(low, high, count=400):
    """Both signs, with sizes spread evenly over the powers of ten from `low` to `high`."""
    sizes = 10 ** torch.empty(count, dtype=torch.float64).uniform_(low, high)
    return torch.cat([sizes, -sizes])


def with_edges(x, dtype=torch.float32):
    """Of odd length: such kernels are not unrolled, and the driver builds them several times faster."""
    return torch.cat([x.double(), torch.tensor([4.0] * (1 - len(x) % 2) + EDGES, dtype=torch.float64)]).to(dtype)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def check_table(table, *inputs, rtol=None, atol=None, in_float64=False, **options):
    """With `in_float64`, the judge is PyTorch in float64, whose own rounding does not count against us."""
    module = as_module(lambda *xs: {name: function(*xs) for name, function in table.items()})
    got = pumice.compile(module, inputs, fallback="error", **options)(*inputs)
    want = module(*inputs)
    if in_float64:
        exact = module(*(x.to(torch.complex128 if x.is_complex() else torch.float64) for x in inputs))
        want = {name: exact[name].to(want[name].dtype) for name in table}
    assert_each_matches(got, want, rtol, atol, inputs)


def assert_each_matches(got, want, rtol, atol, inputs=()):
    """With `inputs`, an elementwise function's failure names those at which it went wrong."""
    failures = []
    for name in want:
        try:
            assert_matches(got[name], want[name], rtol, atol)
        except AssertionError as error:
            failures.append(f"{name}: {_first_differences(got[name], want[name], inputs, rtol, atol) or error}")
    assert not failures, "\n".join(failures)


def _first_differences(got, want, inputs, rtol, atol):
    if not isinstance(want, torch.Tensor) or (got.dtype, got.shape) != (want.dtype, want.shape):
        return None
    if not inputs or want.shape != torch.broadcast_shapes(*(x.shape for x in inputs)):
        return None
    wrong = ~torch.isclose(got, want, rtol or 0, atol or 0, equal_nan=True)
    columns = (x.expand(want.shape)[wrong][:4].tolist() for x in (got, want, *inputs))
    return "; ".join(f"{a}, not {b}, at {at}" for a, b, *at in zip(*columns, strict=True))
