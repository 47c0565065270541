"""Half precision is right, or says that it is not and what cures it."""

import ast
import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pumice
from pumice.kernels.toolchain.slang import FOLDERS
from pumice.plan.dtypes import DType
from pumice.vulkan import open_device
from tests.targets import bare

pytestmark = pytest.mark.filterwarnings("error:.*too large for float16")
LOWEST = torch.finfo(torch.float32).min


class Net(nn.Module):
    """A function of some layers and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, nn.Buffer(layer) if isinstance(layer, torch.Tensor) else layer)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def linear(gain=1.0, size=(16, 16), bias=False):
    layer = nn.Linear(*size, bias=bias).requires_grad_(False)
    layer.weight *= gain
    return layer


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def overflow_of(program, *inputs):
    """The warning's text, and the keep_fp32 that it offers."""
    with pytest.warns(pumice.PumiceWarning, match="too large for float16") as caught:
        program(*inputs)
    (message,) = (str(x.message) for x in caught if "float16" in str(x.message))
    return message, ast.literal_eval(re.search(r"keep_fp32=(\[.*?\])", message)[1])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.q, self.k, self.v = linear(), linear(), linear(), linear(1e3)
        self.out, self.more, self.after = linear(), linear(), linear()

    def forward(self, x):
        x = self.before(x)
        q, k = self.q(x).tanh(), self.k(x).tanh()
        v = self.v(x).relu()
        y = self.more(self.out(F.scaled_dot_product_attention(q, k, v)))
        return self.after(F.layer_norm(y, (16,)))


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"targets": bare(), "storage": "texture"}],
    ids=["local", "bare textures"],
)
def test_an_overflow_names_its_line_and_a_cure(options, tmp_path):
    model, x = Block().eval(), torch.randn(1, 16, 16)
    pumice.compile(model, (x,), precision="fp16", **options()).save(tmp_path / "block.pumice")
    program = pumice.load(tmp_path / "block.pumice")
    message, cure = overflow_of(program, 1e3 * x)
    lines, first = inspect.getsourcelines(Block)
    line = first + next(number for number, text in enumerate(lines) if "self.v(x)" in text)
    assert message.startswith(f"aten.linear.default at test_precision.py:{line} ")
    assert {"v", "out", "more"} <= set(cure) and not {"before", "after"} & set(cure)
    assert error(program(x), model(x)) < 5e-3
    cured = pumice.compile(model, (x,), precision="fp16", keep_fp32=cure, **options())
    assert error(cured(1e3 * x), model(1e3 * x)) < 2e-2


def gated(m, x):
    return m.c(F.silu(m.a(x)) * m.b(x))


# Each with the size of an input that overflows, and the operator to blame.
OVERFLOWS = {
    "an input of two products": (lambda m, x: m.c(m.a(x).tanh() + m.b(x.flip(0)).relu()), 1e6, "linear"),
    "one element of an odd row": (lambda m, x: m.a(F.pad(x[:, :15].exp(), (0, 1)))[:, :7] @ x[:7], 6, "linear"),
    "a mean on the way": (lambda m, x: m.c(m.b(m.a(x * 1e3).relu() @ m.a.weight / 1e5 * 1e4)), 1e4, "linear"),
    "a gate": (gated, 1e3, "mul"),
    "a bfloat16 input": (lambda m, x: x.bfloat16() @ m.a.weight.bfloat16(), 1e6, "matmul"),
    "a scaled look-up": (lambda m, x: m.a(m.b.weight[(x[0] > 9).long()] * 1e6), 1e3, "linear"),
    "integers": (lambda m, x: m.a(x.int() * m.b.weight), 1e6, "mul"),
    "beside an infinity": (lambda m, x: m.a(x / torch.arange(16.0)[:, None].clamp(max=1))[1:], 1e6, "linear"),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflows(name):
    function, size, culprit = OVERFLOWS[name]
    model, x = Net(function, a=linear(), b=linear(), c=linear()), torch.randn(16, 16)
    message, cure = overflow_of(pumice.compile(model, (x,), precision="fp16"), size * x)
    assert message.startswith(f"aten.{culprit}.")
    assert error(pumice.compile(model, (x,), precision="fp16", keep_fp32=cure)(size * x), model(size * x)) < 1e-2


@pytest.mark.matrix
@pytest.mark.parametrize("large", ["query", "key", "value"])
def test_attention_on_matrix_units_tests_its_operands(large):
    if not open_device().target.fragment(DType.F16):
        pytest.skip("without matrix units, attention does not narrow its inputs")
    model = Net(lambda m, *operands: F.scaled_dot_product_attention(*operands))
    operands = {name: torch.randn(1, 2, 37, 16) for name in ("query", "key", "value")}
    program = pumice.compile(model, tuple(operands.values()), precision="fp16")
    assert error(program(*operands.values()), model(*operands.values())) < 5e-3
    operands[large][0, 1, 36, 15] = 7e4
    assert overflow_of(program, *operands.values())[1] == ["aten.scaled_dot_product_attention.default"]


def test_halves_are_the_nearest_and_end_at_65520():
    ties = torch.arange(1, 0x7BFF, 29, dtype=torch.int16)
    ties = (ties.view(torch.float16).float() + (ties + 1).view(torch.float16).float()) / 2
    x = torch.cat([ties, -ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65519.996])])
    x = F.pad(x, (0, -len(x) % 8)).view(-1, 8)
    program = pumice.compile(Net(lambda m, x: x @ m.eye, eye=torch.eye(8)), (x,), precision="fp16")
    assert torch.equal(program(x), x.half().float())
    for special in (torch.inf, -torch.inf, torch.nan):
        assert not program(x.index_fill(0, torch.tensor(0), special))[0].isfinite().any()
    for too_large in (65520.0, -65520.0, LOWEST):
        overflow_of(program, x.index_fill(0, torch.tensor(0), too_large))


def test_like_layers_share_a_kernel_and_the_first_overflow_is_named():
    model, x = nn.Sequential(*(linear(1e3 if i == 2 else 1) for i in range(6))), torch.randn(16, 16)
    program = pumice.compile(model.eval(), (x,), precision="fp16")
    assert len(program.plan.kernels) == 3
    assert overflow_of(program, 2e3 * x)[1][0] == "2"


def test_a_recurrence_reports_what_it_stores():
    rnn = nn.RNN(16, 16, nonlinearity="relu", bias=False)
    rnn.weight_hh_l0.data = 4 * torch.eye(16)
    model, x = Net(lambda m, x: m.a(m.rnn(x)[0]), rnn=rnn, a=linear()), torch.randn(16, 2, 16)
    _, cure = overflow_of(pumice.compile(model, (x,), precision="fp16"), x)
    assert error(pumice.compile(model, (x,), precision="fp16", keep_fp32=cure)(x), model(x)) < 1e-2


def test_every_skeleton_reports():
    texts = {path.name: path.read_text() for folder in FOLDERS for path in folder.glob("*.slang")}
    assert [name for name, text in texts.items() if ("void main" in text) != ("report_overflows();" in text)] == []


def test_torch_compile_warns_too():
    model, x = Net(gated, a=linear(), b=linear(), c=linear()), 1e3 * torch.randn(16, 16)
    torch.compiler.reset()
    _, cure = overflow_of(torch.compile(model, backend="pumice", options={"precision": "fp16"}), x)
    cured = torch.compile(model, backend="pumice", options={"precision": "fp16", "keep_fp32": cure})
    assert error(cured(x), model(x)) < 1e-2


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.a(x + 1000) - 1000 * m.a.weight.sum(1)


def log_mel(m, x):
    tone = torch.sin(torch.arange(256) * 0.3) + 1e-4 * x.flatten()
    real, imaginary = (tone.unfold(0, 32, 8) @ m.waves).chunk(2, -1)
    return ((real**2 + imaginary**2) @ torch.eye(16).roll(1, 0)).log10()


def with_faint_row():
    layer = linear()
    layer.weight[3] *= 1e-6
    return layer


def waves():
    angles = torch.outer(torch.arange(32), torch.arange(16)) * torch.pi / 16
    return torch.cat([angles.cos(), angles.sin()], 1) * torch.hann_window(32)[:, None] ** 3


def look_up(m, x):
    return m.table[(x.abs() * 1000).long()]


def mask_of(x):
    return (torch.arange(16) % 3 == 0) | (x > 2)


# Each must be right and silent, as a function of the model and a 16 x 16 input.
SOUND = {
    "tiny weights": lambda: Net(lambda m, x: m.c(m.b(m.a(x).relu())), a=linear(1e-7), b=linear(), c=linear()),
    "small weights twice": lambda: Net(lambda m, x: m.c(m.b(m.a(x))), a=linear(3e-3), b=linear(3e-3), c=linear()),
    "huge weights": lambda: Net(lambda m, x: m.b(m.a(x).relu()), a=linear(1e7), b=linear()),
    "huge bfloat16 weights": lambda: Net(lambda m, x: m.a(x.bfloat16()), a=linear(1e6).bfloat16()),
    "tiny bfloat16 weights": lambda: Net(lambda m, x: m.a(x.bfloat16()), a=linear(1e-7).bfloat16()),
    "uniform huge weights": lambda: Net(lambda m, x: x @ m.w, w=torch.full((16, 16), 1e5)),
    "a tiny row": lambda: Net(lambda m, x: m.a(x)[:, 3], a=with_faint_row()),
    "a tiny factor": lambda: Net(lambda m, x: m.b(m.a(x) * 1e-7), a=linear(), b=linear()),
    "whole numbers in a product": lambda: Net(
        lambda m, x: (x > 1).float() @ m.ids % 10, ids=torch.randint(5000, (16, 16)).float()
    ),
    "a table of ids": lambda: Net(lambda m, x: look_up(m, x) - 5e4, table=torch.randint(50, (1 << 16,)) + 5e4),
    "a table of angles": lambda: Net(lambda m, x: (look_up(m, x) * 2).sin(), table=torch.rand(1 << 16) * 1e3),
    "a tiny table": lambda: Net(look_up, table=torch.randn(1 << 16) * 1e-7),
    "a column of fine differences": lambda: Net(
        lambda m, x: look_up(m, x)[..., 0] - 1000, table=torch.rand(8192, 8) + 1000 * torch.eye(8)[0]
    ),
    "a tiny column": lambda: Net(
        lambda m, x: look_up(m, x)[..., 0], table=torch.randn(8192, 8) * torch.tensor([1e-7] + 7 * [1])
    ),
    "a column of ids in a product": lambda: Net(
        lambda m, x: (F.one_hot(x.argmax(1), 16).float() @ m.w)[:, 0] % 10,
        w=torch.cat([torch.randint(5000, 50000, (16, 1)), torch.randn(16, 7)], 1),
    ),
    "tiny on the way": lambda: Net(
        lambda m, x: m.b(F.max_pool1d(m.a(x) * 1e-7, 3, 1, 1) * 1e7), a=linear(), b=linear()
    ),
    "cdist": lambda: Net(lambda m, x: torch.cdist(x.view(64, 4) + 20, x.view(64, 4) * 2 + 20)),
    "autocast turned off": lambda: Net(without_autocast, a=linear()),
    "a spectrum": lambda: Net(log_mel, waves=waves()),
    "a masked maximum": lambda: Net(
        lambda m, x: m.b(m.a(x).masked_fill(mask_of(x)[..., None, :], LOWEST).amax(-1).clamp(min=-9).expand(16, 16)),
        a=linear(),
        b=linear(),
    ),
    "a masked gate": lambda: Net(lambda m, x: (m.a(x) + mask_of(x) * -1e9).sigmoid() @ x, a=linear()),
    "a mask that is multiplied": lambda: Net(lambda m, x: m.a(x.masked_fill(mask_of(x), -1e9)), a=linear()),
    "the model's own half": lambda: Net(lambda m, x: m.b((m.a(x) * 1e5).half().float().tanh()), a=linear(), b=linear()),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_halves_cannot_hold_stays_wide(name):
    model, x = SOUND[name](), torch.randn(16, 16)
    assert error(pumice.compile(model, (x,), precision="fp16", fallback="error")(x), model(x)) < 5e-3


@pytest.mark.parametrize("name", ["cdist", "autocast turned off"])
def test_torch_compile_follows_autocast_too(name):
    model, x = SOUND[name](), torch.randn(16, 16)
    torch.compiler.reset()
    assert error(torch.compile(model, backend="pumice", options={"precision": "fp16"})(x), model(x)) < 5e-3


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tiny_weights_are_quantized_as_well_as_any(quantize, precision):
    model, x = linear(size=(64, 16)).eval(), torch.randn(8, 64)
    model.weight[1:] *= 1e-6
    model.weight[2] = 0
    got = pumice.compile(model, (x,), quantize=quantize, precision=precision)(x)
    assert error(got[:, 1:], model(x)[:, 1:]) < {"int8": 0.02, "int4": 0.12}[quantize]


class Cached(nn.Module):
    """Two layers, so that what the first spoils also reaches the second's cache."""

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(linear(gain, (16, 48)) for gain in (10, 0.1))
        self.keys, self.values = nn.Buffer(torch.zeros(2, 16, 16)), nn.Buffer(torch.zeros(2, 16, 16))
        self.first_keys, self.first_values = nn.Buffer(torch.zeros(16, 16)), nn.Buffer(torch.zeros(16, 16))

    def forward(self, x, places):
        mask = torch.where(torch.arange(16) <= places[:, None], 0.0, LOWEST)
        caches = (self.first_keys, self.first_values), (self.keys[0], self.values[0])
        for project, (keys, values) in zip(self.projections, caches, strict=True):
            q, k, v = project(x).chunk(3, -1)
            keys[places], values[places] = k, v
            x = F.scaled_dot_product_attention(q[None] / 100, keys[None], values[None], mask)[0]
        return x


@pytest.mark.parametrize("size", [3e4, 1e7], ids=["stored", "loaded"])
def test_a_new_prompt_is_not_spoilt_by_an_overflow(size):
    model, x, places = Cached().eval(), torch.randn(4, 16).clamp(-2, 2), torch.arange(4)
    program = pumice.compile(model, (x, places), precision="fp16")
    overflow_of(program, size * x, places + 8)
    assert error(program(x, places), model(x, places)) < 1e-2


def delayed(m, x):
    result = m.b(m.last)
    m.last.copy_(m.a(x))
    return result


def test_verify_finds_an_overflow_that_only_reaches_the_state():
    x = torch.randn(16, 16)
    model = Net(delayed, a=linear(1e3), b=linear(), last=torch.randn(16, 16))
    program = pumice.compile(model, (x,), precision="fp16")
    assert program.verify(x)
    result = program.verify(1e3 * x)
    assert not result and "overflow" in str(result) and result.module == "a"
    cured = pumice.compile(model, (x,), precision="fp16", keep_fp32=result.keep_fp32)
    assert all(error(cured(1e3 * x), model(1e3 * x)) < 1e-2 for _ in range(2))


def test_the_cure_names_what_another_method_does_with_the_state():
    x, last, layers = torch.randn(16, 16), torch.zeros(16, 16), {"a": linear(1e3), "b": linear()}
    steps = {"write": lambda m, x: (m.last.copy_(m.a(x)), x + 1)[1], "read": lambda m, x: m.b(m.last) + x}
    methods = {name: torch.export.export(Net(step, last=last, **layers), (x,)) for name, step in steps.items()}
    _, cure = overflow_of(pumice.compile(methods, precision="fp16").method("write"), 1e3 * x)
    cured = pumice.compile(methods, precision="fp16", keep_fp32=cure)
    cured.method("write")(1e3 * x)
    assert error(cured.method("read")(x), layers["b"](layers["a"](1e3 * x))) < 1e-2


def test_ordinary_weights_are_halves_even_with_dead_units():
    model = nn.Sequential(nn.Embedding(512, 256), linear(size=(256, 256)), nn.ReLU(), linear(0.1, (256, 256))).eval()
    model[1].weight[:150] *= 1e-9
    program = pumice.compile(model, (torch.randint(512, (128,)),), precision="fp16")
    assert program.report().weight_bytes == 2 * sum(x.numel() for x in model.parameters())


def test_verify_finds_an_underflow():
    x = 1e-7 * torch.randn(16, 16)
    result = pumice.compile(linear().eval(), (x,), precision="fp16").verify(x)
    assert not result and "underflow" in str(result) and result.keep_fp32
