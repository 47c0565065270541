"""GGUF's blocks in every kernel that reads them, against the `gguf` package's dequantizer."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.errors import FileFormatError
from pumice.frontend.constants.deferred import Deferred
from pumice.weights.formats import FORMATS, decoded
from pumice.weights.recipes import Source, join
from pumice.weights.references import in_memory
from tests.targets import as_a_gpu, bare

gguf = pytest.importorskip("gguf")
SLOW = pytest.mark.slow


class File:
    """Makes weights of random blocks."""

    def __init__(self):
        self.references, self.random = {}, np.random.default_rng(0)

    def recipe(self, name, *shape, peaks=(0.05, 0.2)):
        kind = FORMATS[name]
        blocks = self.random.integers(256, size=(1 << 19 >> kind.weights.bit_length() // 2, kind.bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            peak = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).max(1)
        chosen = self.random.choice(blocks[(peaks[0] < peak) & (peak < peaks[1])], np.prod(shape) // kind.weights)
        data, key = torch.from_numpy(chosen.reshape(*shape[:-1], -1)), f"tensor {len(self.references)}"
        self.references[key] = in_memory(data)
        return decoded(Source(tuple(data.shape), torch.uint8, key), name, torch.float32)

    def model(self, function, *recipes):
        return Weighted(function, [Deferred(x, self.references) for x in recipes])


class Weighted(nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(nn.Parameter(x, requires_grad=False) for x in weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def compare(model, *inputs, **options):
    """Gives the program, and its results with those of the dequantized weights."""
    program = pumice.compile(model.eval(), inputs, fallback="error", **options)
    got, want = program(*inputs), model.function(*inputs, *(x.read() for x in model.weights))
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() < {"fp16": 2e-3, "bf16": 1e-2}.get(options.get("precision"), 2e-6) * b.norm()
    return program, got, want


def stored_share(program, file):
    return sum(x.size for x in program.plan.weights) / sum(x.nbytes for x in file.references.values())


def kernels(program):
    return [program.plan.kernels[x.kernel].name for x in program.plan.segments[0].dispatches]


def every_use(tokens, row, rows, weight):
    return F.embedding(tokens, weight), F.linear(row, weight), F.linear(rows, weight)


def inputs_of(depth):
    return torch.tensor([0, 36, 5]), torch.randn(1, depth), torch.randn(9, depth)


def usually(names, *some):
    return [name if name in some else pytest.param(name, marks=SLOW) for name in names]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_the_dequantizers_numbers_and_stays_packed(name):
    file, depth = File(), 768 if FORMATS[name].weights == 256 else 608
    program, got, want = compare(file.model(every_use, file.recipe(name, 37, depth)), *inputs_of(depth))
    torch.testing.assert_close(got[0], want[0], rtol=2e-7, atol=2e-8)
    assert stored_share(program, file) < 1.08
    assert sorted(kernels(program))[-3:] == ["matmul", "matvec", "pointwise"]


@pytest.mark.matrix
@pytest.mark.parametrize("name", usually(FORMATS, "Q8_0"))
def test_a_format_in_half_precision(name):
    file = File()
    compare(file.model(every_use, file.recipe(name, 37, 1280)), *inputs_of(1280), precision="fp16")


def test_a_phone_keeps_scales_that_are_subnormal_halves():
    file, (phone,) = File(), bare()
    model = file.model(every_use, file.recipe("Q6_K", 37, 256, peaks=(1e-3, 0.1)))
    compare(model, *inputs_of(256), targets=[dataclasses.replace(phone, family="adreno", registers=64)])


def layer(x, gain, q, k, v, gate, up):
    x = F.rms_norm(x, x.shape[-1:], gain)
    return F.linear(x, q), F.linear(x, k), F.linear(x, v), F.silu(F.linear(x, gate)) * F.linear(x, up)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("rows", "precision"), [(1, "fp16"), pytest.param(7, "fp16", marks=SLOW), pytest.param(1, "fp32", marks=SLOW)]
)
def test_a_layer_of_mixed_formats_with_permuted_rows_as_a_gpu_would_run_it(rows, precision):
    file, depth = File(), 256 * 19
    q = file.recipe("Q4_K", 32, depth).reshape((2, 8, 2, depth)).permute((0, 2, 1, 3)).reshape((32, depth))
    model = file.model(layer, q, *(file.recipe(name, 16, depth) for name in ("Q4_K", "Q6_K", "Q4_K", "Q4_K")))
    program, _, _ = compare(
        model, torch.randn(rows, depth), torch.randn(depth), precision=precision, targets=as_a_gpu()
    )
    assert stored_share(program, file) < 1.02
    assert kernels(program).count("matvec") == 3 and (rows > 1 or len(kernels(program)) == 3)


@pytest.mark.parametrize(
    "use", [lambda x, i, w: [torch.bmm(w[i], x[..., None])], lambda x, i, w: [x[:, None] @ w[i].mT]]
)
def test_stacked_experts_stay_packed(use):
    file = File()
    halves = [join([file.recipe("Q4_K", 1, 8, 256) for _ in range(4)]) for _ in range(2)]
    program, _, _ = compare(file.model(use, join(halves, 1)), torch.randn(3, 256), torch.tensor([3, 0, 2]))
    assert stored_share(program, file) < 1.02 and set(kernels(program)) == {"check", "matvec"}


@SLOW
def test_a_prompts_rows_go_to_their_experts_in_tiles():
    def use(x, ends, w):
        return [torch._grouped_mm(x.bfloat16(), w.bfloat16().mT, ends).float()]

    file, ends = File(), torch.tensor([0, 40, 41, 50], dtype=torch.int32)
    model = file.model(use, file.recipe("MXFP4", 4, 16, 512))
    assert stored_share(compare(model, torch.randn(50, 512), ends, precision="bf16")[0], file) < 1.02


@SLOW
def test_a_table_that_is_larger_than_a_binding():
    file = File()
    model = file.model(every_use, file.recipe("Q6_K", 700, 512))
    compare(model, torch.tensor([0, 699, 350]), *inputs_of(512)[1:], targets=bare(buffer_range=1 << 17))


def test_what_is_not_rows_of_one_format_is_decoded_beforehand():
    file = File()
    mixed, plain = join([file.recipe(name, 8, 64) for name in ("Q4_0", "Q8_0")]), file.recipe("Q4_0", 64, 32)
    compare(file.model(lambda x, a, b: [F.linear(x, a), x @ b], mixed, plain), torch.randn(2, 64))


@pytest.mark.matrix
def test_a_row_that_is_not_finite_or_is_zero_or_huge():
    file, x = File(), torch.randn(1, 256)
    model = file.model(lambda x, gain, w: F.linear(F.rms_norm(x, (256,), gain), w), file.recipe("Q4_K", 8, 256))
    program = pumice.compile(model.eval(), (x, x[0]), precision="fp16")
    for gain in (torch.zeros(256), torch.full((256,), 1e20), torch.ones(256).index_fill(0, torch.tensor(9), torch.nan)):
        want = model.function(x, gain, model.weights[0].read())
        torch.testing.assert_close(program(x, gain), want, rtol=1e-3, atol=1e-3 * float(gain[0]), equal_nan=True)


def test_unknown_formats_and_partial_blocks_are_refused():
    with pytest.raises(FileFormatError, match="TQ1_0.*Q4_K"):
        decoded(Source((2, 54), torch.uint8, "w"), "TQ1_0", torch.float32)
    with pytest.raises(FileFormatError, match="100 bytes"):
        decoded(Source((2, 100), torch.uint8, "w"), "Q4_K", torch.float32)
