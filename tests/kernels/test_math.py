"""What kernels must get right on any driver: rounding, NaN, exact arithmetic, and code of a bounded length."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pumice.ir.length import FUNCTIONS, LONGEST_UNROLLED
from pumice.kernels.toolchain import slang, spirv
from pumice.plan.target import Feature
from pumice.vulkan import open_device
from tests.lowering.tables import check_table, named, spread, with_edges
from tests.support import as_module, check

FUNCTION_END, CALL, LOAD, STORE, COPY, LABEL, RETURNS = 56, 57, 61, 62, 83, 248, (253, 254)
FREE = {LOAD, STORE, COPY, LABEL, *RETURNS, spirv.Op.VARIABLE, 55, 65, 79, 80, 81, 124, 246, 247, 249}
NO_CONTRACTION, FLOAT_ARITHMETIC = 42, (129, 131, 133)


def needs(dtype):
    if dtype is torch.float64 and not open_device(None).target.has(Feature.FLOAT64):
        pytest.skip("the device has no float64")


def modules(program):
    return [program.bundle.blobs[kernel.spirv].tobytes() for kernel in program.plan.kernels]


def inlined_length(module):
    """Of the entry point once each call is replaced by its function, without what only names or moves values."""
    bodies, entry = {}, None
    for op, operands in spirv.instructions(module):
        if op == spirv.Op.ENTRY_POINT:
            entry = operands[1]
        elif op == spirv.Op.FUNCTION:
            body = bodies[operands[1]] = []
        elif bodies and op not in FREE and op != FUNCTION_END:
            body.append(operands[2] if op == CALL else None)

    def count(function):
        return sum(1 if callee is None else count(callee) for callee in bodies[function])

    return count(entry)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_rounding_keeps_ties_signs_and_large_values(dtype):
    needs(dtype)
    steps = torch.tensor([-1.5, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.5], dtype=torch.float64)
    sizes = torch.tensor([0, 2, 2**10, 2**22, 2**23, 2**24, 2**31, 2**32, 2**51, 2**52, 2**53, 1e30])
    x = (sizes.double()[:, None] + steps).flatten().to(dtype)
    x = with_edges(torch.cat([x, -x, torch.nextafter(x, x * 0)[x.abs() > 0.1]]), dtype)
    table = named(torch, "floor ceil trunc round")
    table |= {f"sign of {name}": lambda v, f=f: f(v).signbit() & ~v.isnan() for name, f in table.items()}
    check_table(table | {"to half": lambda v: (v.float() * 2**-24).half().float()}, x, rtol=0, atol=0)


def test_nan_passes_through_every_function():
    names = "exp exp2 expm1 tanh sigmoid erf erfc erfinv sinh cosh log log1p log2 sin cos tan atan asinh sqrt rsqrt"
    table = named(torch, names + " lgamma") | named(F, "gelu silu mish elu softplus logsigmoid")
    table |= {"softmax": lambda x: x.softmax(0), "logsumexp": lambda x: x.logsumexp(0), "pow": lambda x: 3.0**x}
    table["attention"] = lambda x: F.scaled_dot_product_attention(x[None, :, None], *torch.ones(2, 1, 9, 1))[0, :2]
    check_table(table, torch.tensor([math.nan, -math.nan, 0.5]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_products_with_zero_and_differences_keep_nan(dtype):
    needs(dtype)
    table = {
        "itself": lambda x: 1 / (x - x),
        "times zero": lambda x: 1 / (x * 0),
        "zero over": lambda x: 1 / torch.div(0, x),
        "plus zero": lambda x: 1 / (x + 0.0),
        "masked": lambda x: x * (x > 1),
    }
    check_table(table, with_edges(torch.tensor([7.0]), dtype), rtol=0, atol=0)


def test_operators_round_one_at_a_time():
    table = {
        "fused": lambda a, b: a * b - b * (a + 0.0),
        "shifted": lambda a, b: (a + 1e8) - 1e8,
        "scaled": lambda a, b: a * 1e30 * 1e-30 + (b - 1) * 1e3,
        "lost bits": lambda a, b: (a + b) - a - b,
        "peak": lambda a, b: a * 0.3 - (a * 0.3).amax(),
    }
    check_table(table, *(spread(-3, 12, 33).float() for _ in range(2)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "shape", "most"),
    [
        (nn.Sequential(nn.Linear(64, 64), nn.GELU()), (40, 64), 0),
        (lambda x: F.silu(x * x.flip(0)).sum(1), (8, 512), 0),
        (lambda x: x * x.flip(0) + x, (3,), 1),
    ],
    ids=["product", "sum", "product and sum"],
)
def test_only_what_could_be_merged_is_marked_exact(model, shape, most):
    code = [x for module in modules(check(model, torch.randn(shape), atol=1e-4)) for x in spirv.instructions(module)]
    assert sum(op == spirv.Op.DECORATE and operands[1] == NO_CONTRACTION for op, operands in code) == most
    assert sum(op in FLOAT_ARITHMETIC for op, _ in code) > most


@pytest.mark.parametrize("target", [None, "android"])
def test_division_is_exact_without_a_fused_multiply_add(target):
    """A software driver has none, and takes a GPU's way through a reciprocal if it is not known for what it is.

    A phone's kernels have no float controls, which leaves a driver free to reorder their sums.
    """
    target = target or dataclasses.replace(open_device(None).target, software=False, family="gcn")
    whole = torch.arange(1.0, 400.0)
    a, b = ((whole[:, None] * whole).flatten(), whole.repeat(len(whole)))
    a, b = torch.cat([a, spread(-15, 15, 2000).float()]), torch.cat([b, spread(-15, 15, 2000).float()])
    program = check(torch.div, a, b, targets=[target], rtol=0, atol=0)
    a[:4], b[:4] = torch.tensor([1e-34, 3e38, 3e38, 1e-37]), torch.tensor([7.3, 2.9e38, 1.1, 1e-37])
    torch.testing.assert_close(program(a, b), a / b, rtol=3e-7, atol=0)


def test_the_lengths_of_functions_are_about_right():
    arguments = dict.fromkeys(("min", "max", "copysign", "div", "fmod", "pow", "atan2"), 2) | {"philox": 6}
    only_floats = {"philox": "uint", "erf": "float", "normal_cdf": "float"}
    cases = [
        (name, kind)
        for name in FUNCTIONS
        for kind in ([only_floats.get(name)] if name in only_floats else ["float", "double"])
    ]
    sources = [
        f"import math; RWStructuredBuffer<{kind}> x; [numthreads(1, 1, 1)] void main() "
        f"{{ x[0] = math::{name}({', '.join(f'x[{i}]' for i in range(arguments.get(name, 1)))}); }}"
        for name, kind in cases
    ]
    found = dict(zip(cases, map(inlined_length, slang.compile_all(sources, (1, 3))), strict=True))
    wrong = {case: n for case, n in found.items() if abs(FUNCTIONS[case[0]][case[1] == "double"] - n) > 0.4 * n + 4}
    assert not wrong


def repeated(function, count):
    def model(x):
        for _ in range(count):
            x = x * 0.5 + function(x) * 0.25
        return x

    return model


LONG = {
    "sines": (repeated(torch.sin, 60), (4, 8)),
    "powers": (repeated(lambda x: x**0.3, 40), (4, 8)),
    "lgamma and erfinv": (repeated(lambda x: (x + 2).lgamma().tanh().erfinv(), 8), (4, 8)),
    "sine after a long norm": (lambda x: repeated(torch.sin, 3)(F.instance_norm(x)), (1, 8, 4800)),
    "norms and sines": (repeated(lambda x: F.layer_norm(x, (2048,)).sin(), 6), (64, 2048)),
    "sines before a vector product": (nn.Sequential(as_module(repeated(torch.cos, 15)), nn.Linear(512, 2)), (1, 512)),
    "sines after a product": (nn.Sequential(nn.Linear(64, 64), as_module(repeated(torch.cos, 15))), (64, 64)),
}


@pytest.mark.parametrize("name", LONG)
def test_long_functions_make_kernels_of_a_bounded_length(name):
    model, shape = LONG[name]
    program = check(model, torch.rand(shape), atol=1e-4)
    assert max(map(inlined_length, modules(program))) < 2 * LONGEST_UNROLLED
