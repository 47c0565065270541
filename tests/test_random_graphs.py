"""Random graphs of views, broadcasts, casts, reductions and products, against eager PyTorch.

Values are small integers, so every dtype and every order of summation gives exactly one answer.
For a longer search: `PUMICE_TEST_GRAPHS=500 pytest tests/test_random_graphs.py`.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import pumice
from pumice.compiler import build
from pumice.options import Options
from tests.support import as_module, assert_matches
from tests.targets import bare

DTYPES = [torch.float32, torch.float32, torch.int32, torch.int64, torch.float16, torch.int8, torch.uint8, torch.bool]


def small(x):
    return x.float().clamp(-5, 5)


def steps(rng):
    """Functions of two tensors with at least one dimension. One that does not suit its operands raises."""
    a, b, n, dtype = rng.randrange(12), rng.randrange(12), rng.randint(1, 3), rng.choice(DTYPES)
    extent = rng.choice([2, 3, 4, 8])
    return [
        lambda x, y: x.transpose(a % x.dim(), b % x.dim()),
        lambda x, y: x.transpose(0, -1).flatten(max(x.dim() - 2, 0)),
        lambda x, y: x.unflatten(-1, (extent, -1)),
        lambda x, y: x.unsqueeze(-2).expand(*x.shape[:-1], n, -1),
        lambda x, y: x[..., n - 1 :: 1 + a % 2],
        lambda x, y: x.flip(a % x.dim()),
        lambda x, y: F.pad(x, (a % 3, b % 5), value=1),
        lambda x, y: torch.cat([x, y.to(x.dtype)], a % x.dim()),
        lambda x, y: x.index_select(-1, y.flatten()[:7].long() % x.shape[-1]),
        lambda x, y: small(x).abs().to(dtype),
        lambda x, y: small(x) * small(y) - 2,
        lambda x, y: torch.where(y > 1, small(x), -small(y)),
        lambda x, y: small(x).sum(a % x.dim(), keepdim=x.dim() == 1 or n > 1) % 7,
        lambda x, y: small(x) - small(x).amax(a % x.dim(), keepdim=True),
        lambda x, y: small(x) + small(x).sum(-1, keepdim=True) % 3,
        lambda x, y: (small(x) * small(y).sum(-1)).sum(-1) % 5 + small(y).sum(-1) % 3,
        lambda x, y: x.float().argmax(a % x.dim(), keepdim=True) % 9,
        lambda x, y: (small(x) @ small(y).mT) % 5 - 2,
        lambda x, y: (small(x) @ (torch.arange(x.shape[-1] * 24).reshape(-1, 24) % 3).float()) % 4,
        lambda x, y: small(x).slice_scatter(small(x)[..., :1] + 1, -1, 0, 1),
        lambda x, y: small(x).cumsum(a % x.dim()) % 5,
        lambda x, y: small(x).flatten().argsort(stable=True).view(x.shape) % 7,
        lambda x, y: small(x).scatter_add(-1, y.long() % x.shape[-1], small(y)) % 6,
        lambda x, y: torch.cat([-small(x)[..., x.shape[-1] // 2 :], small(x)[..., : x.shape[-1] // 2]], -1) + small(x),
    ]


def random_model(rng):
    shape = (rng.choice([3, 5, 20]), *rng.choices([2, 3, 8, 12, 24, 33], k=rng.randint(1, 2)))
    shape = (8, 8) if rng.random() < 0.4 else shape  # Equal extents let any axis meet any other.
    generator = torch.Generator().manual_seed(rng.randrange(1000))

    def inputs(rows):
        return tuple(torch.randint(0, 4, (rows, *shape[1:]), generator=generator).to(dtype) for dtype in dtypes)

    def run(values):
        for step, x, y in recipe:
            values = [*values, step(values[x], values[y])]
        return values

    dtypes, recipe = rng.choices(DTYPES, k=2), []
    calls = [inputs(shape[0]), inputs(7)]
    while len(recipe) < 14:
        count = len(recipe) + 2
        recipe.append((rng.choice(steps(rng)), rng.randrange(max(count - 3, 0), count), rng.randrange(count)))
        try:
            suits = all(0 < run(list(call))[-1].numel() < 20_000 for call in calls)
        except (RuntimeError, IndexError, ZeroDivisionError):
            suits = False
        if not suits:
            recipe.pop()
    kept = rng.sample(range(2, 15), 3)
    return as_module(lambda *xs: [run(list(xs))[i] for i in (*kept, 15)]), calls


@pytest.mark.parametrize("seed", range(int(os.environ.get("PUMICE_TEST_GRAPHS", "8"))))
def test_random_graph(seed):
    module, calls = random_model(random.Random(seed))
    rows = dict.fromkeys(range(1 + seed // 4 % 2), torch.export.Dim.AUTO)
    exported = torch.export.export(module, calls[0], dynamic_shapes=((rows, rows),) if seed % 2 else None)
    others = [Options(fuse=False), Options(targets=tuple(bare(groups=16, buffer_range=1 << 22)))]
    for options in (Options(), others[seed // 2 % 2]):
        program = pumice.Program(build(exported, None, options))
        assert not program.report().host_ops
        for call in calls[: 1 + bool(exported.range_constraints)]:
            try:
                exported.module()(*call)
            except (AssertionError, RuntimeError):
                continue  # Export assumed something of the first call's sizes.
            assert_matches(program(*call), module(*call), rtol=0, atol=0)
