import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import pumice
from tests.support import as_module

COUNT = 20_001


def compiled(function, *inputs, **options):
    return pumice.compile(as_module(function), inputs, fallback="error", **options)


def distance(a, b):
    """Kolmogorov and Smirnov's statistic. Two samples of one distribution pass 0.025 once in 100,000 times."""
    a, b = a.flatten().double().sort().values, b.flatten().double().sort().values
    both = torch.cat([a, b])
    return (
        (torch.searchsorted(a, both, right=True) / len(a) - torch.searchsorted(b, both, right=True) / len(b))
        .abs()
        .max()
    )


WEIGHTS = torch.tensor([0.0, 3.0, 1.0, 0.0, 0.5, 2.0, 0.0])
SAMPLERS = {
    "rand": torch.rand_like,
    "rand in half": lambda x: torch.rand(x.shape, dtype=torch.float16),
    "rand in float64": lambda x: torch.rand(x.shape, dtype=torch.float64),
    "randn": torch.randn_like,
    "complex randn": lambda x: torch.randn(x.shape, dtype=torch.complex64).abs(),
    "independent": lambda x: torch.randn_like(x) - torch.randn_like(x),
    "normal": lambda x: torch.normal(x, 3 * x),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "exponential": lambda x: x.clone().exponential_(2),
    "log_normal": lambda x: x.clone().log_normal_(1, 0.5),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(0.3 * x) + x.clone().bernoulli_(0.8),
    "dropout": lambda x: F.dropout(x, 0.75, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "randint": lambda x: torch.randint(-3, 10, x.shape),
    "wide randint": lambda x: torch.randint_like(x, 10**15, dtype=torch.int64),
    "random": lambda x: x.to(torch.uint8).random_(),
    "gamma": lambda x: torch._standard_gamma(x * 0.4) + torch._standard_gamma(x * 2),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * torch.tensor([0.5, 2.0]))[:, 0],
    "poisson": lambda x: torch.poisson(x * 3),
    "large poisson": lambda x: torch.poisson(x * 40),
    "multinomial": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "with replacement": lambda x: torch.multinomial(x[0] * WEIGHTS, COUNT, replacement=True),
    "without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 3)[:, 2],
}


def test_distributions_are_pytorchs():
    x = torch.ones(COUNT)
    got = compiled(lambda x: {name: sample(x) for name, sample in SAMPLERS.items()}, x)(x)
    want = {name: sample(x) for name, sample in SAMPLERS.items()}
    assert {name: (y.dtype, y.shape) for name, y in got.items()} == {n: (y.dtype, y.shape) for n, y in want.items()}
    assert not {name: gap for name in want if not (gap := distance(got[name], want[name])) < 0.025}
    assert got["rand in half"].max() < 1
    assert WEIGHTS[got["with replacement"]].min() > 0


def test_calls_differ_and_seeds_and_reset_repeat(tmp_path):
    def seeded(seed):
        torch.manual_seed(seed)
        return compiled(torch.rand_like, x)

    x = torch.zeros(50)
    program = seeded(1)
    first, second = program(x), program(x)
    assert not torch.isin(first, second).any()
    program.reset()
    assert program(x).equal(first)
    assert seeded(1)(x).equal(first)
    assert not torch.isin(seeded(2)(x), first).any()
    program.save(tmp_path / "noise.pumice")
    assert pumice.load(tmp_path / "noise.pumice")(x).equal(first)


def test_the_numbers_do_not_depend_on_the_target():
    def drawn(**options):
        torch.manual_seed(0)
        return compiled(lambda x: (torch.rand_like(x), torch.randint(10**12, x.shape)), x, **options)(x)

    x = torch.zeros(9)
    torch.testing.assert_close(drawn(targets=["android"]), drawn(), rtol=0, atol=0)


def test_every_reader_sees_the_same_draw():
    def model(x):
        noise = torch.randn_like(x)
        return noise, noise.T + x.T, noise.sum(1)

    x = torch.zeros(6, 9)
    noise, transposed, sums = compiled(model, x)(x)
    assert transposed.equal(noise.T)
    torch.testing.assert_close(sums, noise.sum(1))


def test_permutations_of_dynamic_length():
    program = compiled(
        lambda x: torch.randperm(x.shape[0]), torch.zeros(9), dynamic_shapes=(({0: Dim("n", max=200)},),)
    )
    order = program(torch.zeros(150))
    assert order.sort().values.equal(torch.arange(150))
    assert abs(torch.corrcoef(torch.stack([order, torch.arange(150)]))[0, 1]) < 0.35


@pytest.mark.parametrize(
    ("sample", "bad", "message"),
    [
        (lambda x: torch.multinomial(x, 1), [0.5, torch.nan], "negative, infinite or NaN"),
        (lambda x: torch.multinomial(x, 1), [0.0, 0.0], "all zero"),
        (torch.bernoulli, [0.5, 1.5], "not between 0 and 1"),
    ],
)
def test_bad_parameters_are_input_errors(sample, bad, message):
    good = torch.tensor([0.0, 1.0])
    program = compiled(sample, good)
    with pytest.raises(pumice.InputError, match=message):
        program(torch.tensor(bad))
    assert program(good).equal(sample(good))


def test_attention_drops_weights():
    def model(x, identity):
        return torch.nn.functional.scaled_dot_product_attention(x, x, identity, dropout_p=0.25)

    inputs = torch.zeros(1, 64, 8), torch.eye(64)[None]
    weights = pumice.compile(as_module(model), inputs, fallback="error")(*inputs)
    assert abs((weights == 0).float().mean() - 0.25) < 0.03
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 48]))
