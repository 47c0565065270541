import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import pumice
from tests.lowering.tables import check_table, named, spread, with_edges
from tests.support import check

COMPARISONS = named(torch, "eq ne lt le gt ge logical_and logical_or logical_xor")
ARITHMETIC = named(torch, "add mul maximum minimum fmax fmin")
DIVISIONS = named(torch, "div floor_divide remainder fmod") | {
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc")
}
BITWISE = named(torch, "bitwise_and bitwise_or bitwise_xor")
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def integers(dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7, limits.min + 1, limits.max, limits.max // 3]
    return torch.tensor(values).to(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_as_in_pytorch(dtype):
    table = COMPARISONS | ARITHMETIC | BITWISE | named(torch, "sub pow gcd heaviside")
    table |= {name: lambda a, b, f=f: f(a, b | (b == 0)) for name, f in DIVISIONS.items()}
    table |= named(operator, "lshift rshift") | {
        "unary": lambda a, b: ((-a).abs() + ~b) * a.sign(),
        "numbers": lambda a, b: (a * 77 + 100) // 3 - b**3 + torch.sub(a, b, alpha=5) + (9 - a) % 5,
        "wrapped before compared": lambda a, b: a + b < a,
        "clamp": lambda a, b: a.clamp(2, 50) + a.clamp(max=b) + a.relu(),
        "lcm": lambda a, b: torch.lcm(a % 12, b % 11),
    }
    x = integers(dtype)
    check_table(table, x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_remainders_of_small_negative_numbers(dtype):
    """NVIDIA's driver got half of these wrong, where it could see their range."""
    check(lambda i: (i.to(dtype) % 7 - 1) % 5 - 2, torch.arange(384, dtype=torch.int32))


def test_booleans():
    table = COMPARISONS | ARITHMETIC | BITWISE | named(torch, "div") | {"not": lambda a, b: ~a | b.logical_not()}
    table["where"] = lambda a, b: torch.where(a, b, ~b).masked_fill(b, True).sign()
    x = torch.tensor([False, True])
    check_table(table, x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_float_arithmetic_is_exact(dtype):
    table = COMPARISONS | ARITHMETIC | named(torch, "sub div fmod remainder copysign nextafter")
    unary = named(torch, "neg abs sign floor ceil trunc round frac reciprocal isnan isinf isfinite signbit nan_to_num")
    table |= {name: lambda a, _, f=f: f(a) for name, f in unary.items()}
    table |= {"by zero": lambda a, _: (a * 0, torch.div(0, a), a / 0), "sign of zero": lambda a, _: 1 / (a * 0)}
    table |= {"clamp": lambda a, b: a.clamp(-1, 2).clamp(min=b), "frexp": lambda a, _: torch.frexp(a)}
    x = with_edges(torch.cat([spread(-2, 3, 12), torch.tensor([1.5, 2.5, -3.5, 0.1])]), dtype)
    check_table(table, x[:, None], x, rtol=0, atol=0)


def test_float_division_with_rounding():
    x = with_edges(torch.cat([spread(-2, 3, 20), torch.tensor([0.1, 0.3, 6.0])]))
    check_table(DIVISIONS | {"decimals": lambda a, b: a.round(decimals=2) + b.round(decimals=-1)}, x[:, None], x)


def test_a_quotient_of_halves_is_rounded_before_it_is_truncated():
    check(DIVISIONS["truncated"], torch.tensor([-3.0, 3.0]).half(), torch.tensor([0.3, 0.7]).half())


def test_int64_on_a_target_that_lacks_it():
    table = named(torch, "mul maximum lt pow gcd") | named(operator, "lshift rshift")
    table |= {"remainder": lambda a, b: a % (b | 1), "bits": lambda a, b: b.view(torch.int16)}
    x = integers(torch.int64)
    check_table(table, x[:, None], x, targets=["android"])


def test_promotion():
    table = {
        "int and float": lambda u, i, h, f: i * f + u,
        "narrow pair": lambda u, i, h, f: u + i.to(torch.int8),
        "number keeps the dtype": lambda u, i, h, f: u * 3 + 250,
        "float number": lambda u, i, h, f: u * 0.5,
        "zero dimensions count for less": lambda u, i, h, f: u + i[0],
        "unless of a higher kind": lambda u, i, h, f: u + h[0],
        "half is scaled in float": lambda u, i, h, f: h * 1e-8 * 1e5 + h / 1e5,
        "compared in half": lambda u, i, h, f: h == 0.1,
        "compared in float": lambda u, i, h, f: i < 2.5,
        "int to float": lambda u, i, h, f: u.sqrt() + (i > 0).exp() + i / 2,
        "where": lambda u, i, h, f: torch.where(i > 0, u, f) + torch.where(u > 9, 1, 0.5),
        "fused": lambda u, i, h, f: torch.addcmul(f, f, u, value=2) + torch.addcdiv(f, h, f) + f.lerp(-f, f),
    }
    u, i = torch.tensor([200, 3, 255], dtype=torch.uint8), torch.tensor([300, -2, 2])
    check_table(table, u, i, torch.tensor([0.1, 900.0, -7.0]).half(), torch.randn(3))


def test_uint8_in_comparisons_joins_and_sums():
    def model(a, b):
        return a + b, a - b, a * b, a > b, torch.cat([a, a - b], 1), (a + b).sum(), a.sum(0)

    check(model, *torch.randint(256, (2, 5, 7), dtype=torch.uint8))


def test_zero_dimensional_arithmetic_is_exact():
    check(lambda x: (x.max() - (x.max() - 1.0), x - x.max()), torch.randn(5, 7) * 1000, rtol=0, atol=0)


def test_empty_operands():
    check(lambda x, i: (x + x.sum(), i // i, x.sin() > 0), torch.zeros(2, 0), torch.zeros(0, dtype=torch.int64))


def test_sizes_as_operands():
    def model(x):
        n = x.shape[0]
        positions = torch.arange(n)
        return x * n, x / n**0.5, positions % 3 - positions // n, positions < n - 2, x.clamp(max=n / 8)

    check(model, torch.randn(6), dynamic_shapes=({0: Dim("n")},), more_inputs=[(torch.randn(11),)])


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod])
def test_integer_division_by_zero_is_an_input_error(divide):
    a, b = torch.tensor([7, -7]), torch.tensor([2, 3])
    program = check(divide, a, b)
    with pytest.raises(pumice.InputError, match="divided by zero"):
        program(a, torch.tensor([2, 0]))
    assert program(a, b).equal(divide(a, b))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 5e-7), (torch.float64, 2e-15)], ids=str)
def test_elementary_functions_are_relatively_accurate(dtype, rtol):
    names = "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    x = torch.cat([spread(-30, 30), spread(-2, 2), 1 + spread(-7, 0)])
    tiny = torch.finfo(dtype).tiny
    check_table(named(torch, names + " erf"), with_edges(x, dtype), rtol=rtol, atol=2 * tiny, in_float64=True)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-6), (torch.float64, 5e-15)], ids=str)
def test_functions_of_two_floats(dtype, rtol):
    x = with_edges(torch.cat([spread(-2, 2, 40), spread(-25, 25, 10), torch.tensor([-7.0, 10.0, 25.0])]), dtype)
    tiny = torch.finfo(dtype).tiny
    check_table(named(torch, "pow atan2 hypot xlogy"), x[:, None], x, rtol=rtol, atol=2 * tiny, in_float64=True)


def test_whole_answers_are_exact():
    table = {
        "pow": lambda n: 10.0 ** (n % 7) + (-3.0) ** (n % 9),
        "exp2": lambda n: (n - 60).exp2(),
        "log2": lambda n: n.exp2().log2(),
        "log10": lambda n: (10.0 ** (n % 7)).log10(),
        "sqrt": lambda n: (n * n).sqrt(),
        "ldexp": lambda n: torch.ldexp(n, n.int() - 60),
    }
    check_table(table, torch.arange(121.0), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_activations(dtype):
    names = "relu relu6 gelu silu mish elu celu selu softplus logsigmoid hardsigmoid hardswish hardtanh leaky_relu"
    table = named(F, names + " hardshrink softshrink softsign tanhshrink sigmoid") | {
        "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
        "prelu": lambda x: F.prelu(x, x[:1]),
        "softplus with a threshold": lambda x: F.softplus(x, 3.0, 0.2),
        "threshold": lambda x: F.threshold(x, 0.5, -9.0),
        "logit": lambda x: x.logit(0.125) + x.logit(),
        "logaddexp": lambda x: torch.logaddexp(x, x.flip(0)) + torch.logaddexp2(x, x),
        "sinc": torch.sinc,
    }
    x = torch.cat([torch.linspace(-12, 12, 500), torch.tensor([-1e4, -100, 100, 1e4, math.nan])]).to(dtype)
    tolerance = {torch.float32: 1e-6, torch.float16: 2e-3, torch.float64: 1e-14}[dtype]
    check_table(table, x, rtol=tolerance, atol=tolerance, in_float64=True)
