"""quantize="int8" and "int4", and weights that come already quantized."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.frontend.quantization.dequantize_op import dequantize
from pumice.weights.blocks import device_steps, packed_levels
from tests.support import assert_matches, check
from tests.targets import bare

ERROR = {"int8": 0.008, "int4": 0.085}  # Relative, for normally distributed weights.


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


def weight_bytes(program):
    return sum(block.size for block in program.plan.weights)


@pytest.mark.matrix
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("quantize", "share"), [("int8", 0.27), ("int4", 0.18)])
def test_every_kernel_sees_the_same_weights(quantize, share, precision):
    layer = nn.Linear(256, 72, bias=False).eval().requires_grad_(False)
    nn.init.normal_(layer.weight)
    options = {"quantize": quantize, "precision": precision, "fallback": "error"}
    many = pumice.compile(layer, (torch.eye(256),), **options)
    used = many(torch.eye(256)).T
    assert 0 < relative_error(used, layer.weight) < ERROR[quantize]
    assert weight_bytes(many) < share * layer.weight.nbytes
    x = torch.randn(1, 256)
    assert relative_error(pumice.compile(layer, (x,), **options)(x), x @ used.T) < (
        1e-3 if precision == "fp16" else 1e-6
    )


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 64)
        self.odd, self.back, self.narrow = nn.Linear(64, 75), nn.Linear(75, 64), nn.Linear(3, 400)

    def forward(self, tokens, x):
        return self.back(self.odd(self.table(tokens)).relu()) @ self.table.weight.T, self.narrow(x)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_tied_table_is_stored_once_and_odd_layers_are_reported(quantize, tmp_path):
    model, inputs = Tied().eval().requires_grad_(False), (torch.tensor([[0, 299, 7]]), torch.randn(2, 3))
    pumice.compile(model, inputs, quantize=quantize, targets=bare()).save(tmp_path / "m.pumice")
    program = pumice.load(tmp_path / "m.pumice")
    (logits, narrow), want = program(*inputs), model(*inputs)
    assert relative_error(logits, want[0]) < 2 * ERROR[quantize]
    assert_matches(narrow, want[1])
    assert weight_bytes(program) < 2 * 300 * 64 + 2 * 64 * 75
    report = " ".join(str(program.report()).split())
    assert "left unquantized" in report and "narrow." in report
    assert ("padded to a multiple of 32: back" in report and "8 bits: table" in report) == (quantize == "int4")


@pytest.mark.parametrize("scale", [0.0, 1e-7, 1.0, 3e3])
def test_groups_that_are_constant_one_sided_tiny_or_huge(scale):
    table = nn.Embedding(4, 64).eval().requires_grad_(False)
    table.weight.copy_(torch.stack([torch.ones(64), torch.rand(64) + 1, -torch.rand(64), torch.randn(64)]) * scale)
    got = pumice.compile(table, (torch.arange(4),), quantize="int4")(torch.arange(4))
    assert ((got - table.weight).abs() <= 0.1 * table.weight.abs().amax(1, keepdim=True) + 2.0**-24).all()


class Given(nn.Module):
    def __init__(self, use, shape, group, bits, dtype, asymmetric):
        super().__init__()
        self.use, self.group, self.bits = use, group, bits
        low = -(2 ** (bits - 1)) if dtype is torch.int8 else 0
        groups = (shape[0], -(-torch.Size(shape[1:]).numel() // group))
        self.register_buffer("q", torch.randint(low, low + 2**bits, shape, dtype=dtype))
        self.register_buffer("scales", torch.rand(groups) / 2**bits)
        self.register_buffer("zeros", torch.randint(low, low + 2**bits, groups, dtype=dtype) if asymmetric else None)

    def forward(self, x):
        return self.use(x, dequantize(self.q, self.scales, self.zeros, self.group, self.bits))


@pytest.mark.parametrize(
    ("use", "x", "weight"),
    [
        (F.linear, torch.randn(5, 100), ((200, 100), 32, 4, torch.int8, False)),
        (F.linear, torch.randn(1, 128), ((200, 128), 64, 3, torch.uint8, True)),
        (lambda x, w: x @ w.T, torch.randn(5, 99), ((200, 99), 99, 8, torch.int8, True)),
        (F.embedding, torch.tensor([3, 199]), ((200, 128), 16, 4, torch.uint8, True)),
        (F.conv2d, torch.randn(1, 16, 5, 5), ((100, 16, 3, 3), 144, 8, torch.int8, False)),
    ],
)
def test_weights_that_come_quantized_keep_their_numbers_and_stay_packed(use, x, weight):
    model = Given(use, *weight)
    assert weight_bytes(check(model, x, atol=1e-4)) < 1.5 * model.q.numel()


def test_sums_of_levels_are_scaled_before_they_become_halves():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = nn.Linear(64, 128, bias=False), nn.Linear(64, 16)

        def forward(self, x):
            gate, value = self.both(x).chunk(2, -1)
            return self.down(gate.sigmoid() * value)

    model, x = Gated().eval(), 300 * torch.randn(9, 64)
    want = pumice.compile(model, (x,), quantize="int8")(x)
    got = pumice.compile(model, (x,), quantize="int8", precision="fp16")(x)
    assert (got - want).abs().max() < 0.05 * want.abs().max()


def kept_in_eight_bits(model, *inputs):
    notes = pumice.compile(model.eval(), inputs, quantize="int4", targets=["android"]).bundle.plans[0].notes
    return next((note.partition(": ")[2].rstrip(".").split(", ") for note in notes if "8 bits" in note), [])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4000, 64), nn.Linear(64, 4000)
        self.q, self.k, self.v, self.up = (nn.Linear(64, rows) for rows in (64, 16, 16, 256))
        self.router = nn.Linear(256, 8)

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(self.q(x)), self.k(x) * self.v(x), self.router(self.up(x))


def test_eight_bits_go_by_role_however_large_the_vocabulary():
    assert sorted(kept_in_eight_bits(Decoder(), torch.arange(3))) == ["k", "router", "v"]


class Experts(nn.Module):
    def __init__(self, use, shape):
        super().__init__()
        self.use, self.weight = use, nn.Parameter(torch.randn(shape))

    def forward(self, x, chosen):
        return self.use(x, self.weight, chosen)


ENDS = torch.tensor([2, 2, 5, 6], dtype=torch.int32)
EXPERTS = {
    "batched": (lambda x, w, _: torch.bmm(x.expand(4, -1, -1), w), (4, 64, 96)),
    "grouped": (lambda x, w, _: torch._grouped_mm(x.bfloat16(), w.bfloat16().mT, ENDS).float(), (4, 96, 64)),
    "gathered": (lambda x, w, i: torch.bmm(w[i], x[..., None]), (4, 96, 64)),
    "gathered on the right": (lambda x, w, i: x[:, None] @ w.index_select(0, i), (4, 64, 96)),
    "gathered and transposed": (lambda x, w, i: x[:, None] @ w[i].mT, (4, 96, 64)),
}


@pytest.mark.parametrize(("name", "quantize"), [*((name, "int4") for name in EXPERTS), ("gathered", "int8")])
def test_experts_are_quantized_along_the_axis_that_is_summed(name, quantize):
    model, inputs = Experts(*EXPERTS[name]).eval(), (torch.randn(6, 64), torch.tensor([3, 0, 0, 2, 1, 3]))
    with torch.no_grad():
        # Columns of very different sizes, which groups that ran across them would ruin.
        sizes = torch.logspace(-2, 1, 96)
        model.weight *= sizes[:, None] if model.weight.shape[1] == 96 else sizes
        want = model(*inputs)
    program = pumice.compile(model, inputs, quantize=quantize, fallback="error")
    got, want = (y.reshape(-1, 96) / sizes for y in (program(*inputs), want))
    assert 0 < relative_error(got, want) < 1.2 * ERROR[quantize]
    assert weight_bytes(program) < {"int4": 0.17, "int8": 0.28}[quantize] * model.weight.nbytes


@pytest.mark.slow
def test_a_device_packs_levels_as_the_host_does():
    weight, scales = torch.randn(4, 64), torch.full((4, 2), 0.25)
    steps = device_steps(lambda module, inputs, shapes: pumice.compile(module, inputs, dynamic_shapes=shapes))
    given = weight, scales, torch.full_like(scales, 8)
    assert torch.equal(steps[packed_levels.op](*given, True), packed_levels.function(*given, False))


def test_levels_beyond_their_declared_bits_keep_their_numbers():
    model = Given(F.linear, (20, 64), 32, 4, torch.int8, False)
    model.q[3, 5] = 100
    check(model, torch.randn(2, 64), atol=1e-4)
