"""Writes those files in samples/ that are named here, from seeded toy models and the real VulkanPartitioner.

    python tests/frontend/pte/make_samples.py [NAME ...]

It needs executorch and torchao, and makes the samples that belong to the installed executorch (1.4.1 or 1.6.0). Beside
each NAME.pte goes a NAME.npz of calls in order, with eager PyTorch's results: METHOD.in0, METHOD.out0, METHOD@1.in0.
"""

import copy
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.patterns.rope import RotaryEmbeddingPattern
from executorch.backends.vulkan.patterns.rope_hf import HfRotaryEmbeddingPattern
from executorch.backends.vulkan.quantizer.vulkan_quantizer import VulkanQuantizer, get_symmetric_quantization_config
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn, randn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torchao import quantization
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

FOLDER = Path(__file__).parent / "samples"
SAMPLES = {}
et_vk = torch.ops.et_vk


class Model(nn.Module):
    """`function(self, ...)` with the given layers and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@dataclass
class Sample:
    model: nn.Module | dict[str, nn.Module]
    calls: list[tuple]
    """Arguments; with several methods, each starts with a method's name. A method is exported with its first."""
    dynamic: tuple | None = None
    keywords: dict = field(default_factory=dict)
    vulkan: dict | None = field(default_factory=dict)
    """The partitioner's options, or None for no partitioner."""
    config: dict = field(default_factory=dict)
    constant_methods: dict | None = None


def sample(release):
    return lambda function: SAMPLES.setdefault(function.__name__, (release, function))


def write(name, case, folder=FOLDER):
    several = isinstance(case.model, dict)
    models = case.model if several else {"forward": case.model}
    calls = [(call[0], call[1:]) if several else ("forward", call) for call in case.calls]
    programs = {}
    for method, model in copy.deepcopy(models).items():
        args = copy.deepcopy(next(args for called, args in calls if called == method))
        dynamic = case.dynamic and {"args": case.dynamic}
        programs[method] = torch.export.export(model, args, case.keywords, dynamic_shapes=dynamic)
    lowered = to_edge_transform_and_lower(
        programs,
        partitioner=[] if case.vulkan is None else [VulkanPartitioner(case.vulkan)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
        constant_methods=case.constant_methods,
    ).to_executorch(ExecutorchBackendConfig(**case.config))
    (folder / f"{name}.pte").write_bytes(lowered.buffer)
    for content in (lowered._tensor_data or {}).values():
        (folder / f"{name}.ptd").write_bytes(bytes(content))
    arrays = {}
    for number, (method, args) in enumerate(calls):
        label = f"{method}@{number}" if number else method
        tensors = [x for x in tree_leaves((args, case.keywords)) if isinstance(x, torch.Tensor)]
        arrays |= {f"{label}.in{n}": x.numpy().copy() for n, x in enumerate(tensors)}
        with torch.no_grad():
            results = tree_leaves(models[method](*args, **case.keywords))
        arrays |= {f"{label}.out{n}": y.numpy().copy() for n, y in enumerate(results)}
    np.savez_compressed(folder / f"{name}.npz", **arrays)


# The partitioner's plain ATen operators


@sample("1.6.0")
def elementwise():
    def forward(_, x, y):
        unary = (torch.abs, torch.cos, torch.exp, torch.neg, torch.round, torch.sin, F.hardshrink, F.hardswish)
        tests = [x == y, x < y, x <= y, x > y, x >= y, x == 1, x != 1, x < 0, x <= 0, x > 0, x >= 0]
        a, b = tests[1], tests[7]
        return (
            torch.stack([f(x) for f in unary] + [F.hardtanh(x), F.leaky_relu(x, 0.2), F.gelu(x, approximate="tanh")]),
            torch.stack([y.sqrt(), y.rsqrt(), y.log10(), y**x, x.minimum(y), torch.div(x, y, rounding_mode="floor")]),
            torch.stack([*tests, a & b, a | b, ~a, a.logical_or(b)]),
            torch.where(a, x, -torch.inf).exp() + torch.ones_like(x) + torch.zeros(3, 4) + torch.add(x, y, alpha=2),
        )

    return Sample(Model(forward), [(randn(3, 4), randn(3, 4).abs() + 0.5)])


@sample("1.6.0")
def structural():
    def forward(self, x, index):
        rows = x[0, 0]
        return (
            F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.pixel_shuffle(self.norm(x), 2),
            F.pad(x, (1, 0, 0, 1), value=3.0).flip(-1).split([1, 3], 1)[1],
            torch.cat([rows.repeat(2, 1), rows.t() @ rows, rows[index], rows.index_select(0, index)]),
            rows.gather(1, index.expand(4, 3)).log_softmax(-1),
            rows.unfold(1, 2, 2),
            rows.amax(1) - rows.amin(0),
            rows.argmax(1) + rows.argmin(1),
            (rows > 1).any(1),
            self.line(x[:, :, 0]),
            self.up(x),
        )

    layers = {"norm": nn.GroupNorm(2, 4), "line": nn.Conv1d(4, 4, 3), "up": nn.ConvTranspose2d(4, 2, 2, 2)}
    return Sample(Model(forward, **layers), [(randn(1, 4, 4, 4), torch.tensor([3, 0, 2]))])


@sample("1.4.1")
def integers():
    """The blob says int32 throughout, and one value serves for 1, 1.0 and True."""

    def forward(_, big, small, x):
        return big * 3 + 1, (x * 1.0).sum(1, keepdim=True), small + 1, x.long() * 100_000 * 100_000

    return Sample(Model(forward), [(torch.tensor([2**40, -5]), torch.tensor([2**31 - 1, 7]).int(), 9 * randn(2, 3))])


@sample("1.4.1")
def channels_last():
    def forward(self, x):
        y = self.conv(x)
        return y.permute(0, 2, 3, 1).reshape(-1, 4) + 1, y.contiguous().flatten(1)

    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return Sample(Model(forward, conv=conv), [(x,)], vulkan=None)


@sample("1.4.1")
def portable_forms():
    """Several results, lists of results, optional tensor lists and factories."""

    def forward(_, x, index):
        values, where = x.topk(2)
        a, b = x.split([1, 3], 1)
        scattered = x.index_put((index,), torch.full((4,), 2.0))
        return values, where, a * b, x.max(0).values, x[:, index], scattered, x.var(1), x.clamp(x[0], x[0] + 1)

    return Sample(Model(forward), [(randn(3, 4), torch.tensor([2, 0]))], vulkan=None)


# Calling conventions


@sample("1.4.1")
def nested():
    def forward(_, pair, flag, *, scale):
        return {"sum": (pair[0] + pair[1]) * scale, "parts": [pair[0].relu() if flag else pair[0], pair[1] * 2]}

    calls = [([randn(3), randn(3)], True)]
    return Sample(Model(forward), calls, keywords={"scale": randn(3)}, constant_methods={"get_max_seq_len": 128})


@sample("1.4.1")
def mutated_input():
    return Sample(Model(lambda _, x, y: x.add_(y).cumsum(0)), [(randn(4), randn(4))])


@sample("1.4.1")
def unused_input():
    """The blob reads only the shape of `like`, so it leaves it out."""
    return Sample(Model(lambda _, like, x: like.clone().copy_(x.t()) * 2), [(randn(3, 2), randn(2, 3))])


@sample("1.4.1")
def ambiguous_input():
    """The same, but either argument could be the one that is left."""
    return Sample(Model(lambda _, like, x: like.clone().copy_(x) * 2 + x), [(randn(2, 3), randn(2, 3))])


@sample("1.4.1")
def repeated_output():
    def forward(_, x):
        y = x.tanh()
        return y, y.clone()

    return Sample(Model(forward), [(randn(2, 3),)])


@sample("1.4.1")
def branch():
    model = Model(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return Sample(model, [(randn(3),)], vulkan=None)


@sample("1.6.0")
def branches_and_loops():
    def forward(self, x):
        def step(carried, row):
            a, b = carried
            new = torch.cond(row.sum() > 0, lambda a: self.layer(a).tanh(), lambda a: a * b, (a + row,))
            return (new, b + 1), (new * 2, row.sum())

        (a, b), (each, sums) = scan(step, (torch.zeros(4), torch.ones(4)), x)
        rows = map_rows(lambda row, a: (row * a).view(2, 2).softmax(1), each, a)
        return torch.cond(sums.sum() > 0, lambda r: r.sin(), lambda r: r * b[0], (rows,)), sums

    model = Model(forward, layer=nn.Linear(4, 4).requires_grad_(False))
    return Sample(model, [(randn(6, 4),), (randn(4, 4) - 1,), (randn(3, 4) + 1,)], dynamic=({0: Dim("n", max=6)},))


# Weights in a .ptd file


@sample("1.4.1")
def external_host():
    return Sample(nn.Linear(4, 3), [(randn(2, 4),)], vulkan=None, config={"external_constants": True})


@sample("1.6.0")
def external_blob():
    return Sample(nn.Linear(4, 3), [(randn(2, 4),)], vulkan={"external_constants_max_data_bytes": 1 << 20})


# State


@sample("1.6.0")
def state_in_blob():
    model = Model(lambda self, x: self.total.add_(x) * 2, total=randn(2, 4))
    return Sample(model, [(randn(2, 4),) for _ in range(3)], vulkan={"alias_buffer_mutations": True})


@sample("1.4.1")
def state_initialized():
    def forward(self, x):
        before = self.total.view(8) * 1
        self.total.add_(x)
        return before

    config = {"passes": [InitializedMutableBufferPass(["total"])]}
    return Sample(Model(forward, total=randn(2, 4)), [(randn(2, 4),) for _ in range(3)], vulkan=None, config=config)


@sample("1.4.1")
def state_shared():
    total = torch.zeros(4)
    models = {
        "add": Model(lambda self, x: self.total.add_(x) * 2, total=total),
        "scale": Model(lambda self, x: self.total.mul_(x) + 1, total=total),
    }
    config = {"memory_planning_pass": MemoryPlanningPass(share_mutable_buffers=True), "emit_mutable_buffer_names": True}
    return Sample(models, [(name, randn(4)) for name in ("add", "scale", "add")], vulkan=None, config=config)


# Dynamic shapes


@sample("1.6.0")
def dynamic_attention():
    """Bounds that equal a fixed size, a bound of 2, and sizes of 1."""

    def forward(self, ids, mask):
        x = self.words(ids) + self.places[: ids.shape[1]]
        scores = x @ x.transpose(1, 2) + (mask[:, None, :].float() - 1) * 1e4
        return self.out(scores.softmax(-1) @ x)

    model = Model(forward, words=nn.Embedding(10, 8), places=randn(8, 8), out=nn.Linear(8, 4))
    sizes = {0: Dim("batch", max=2), 1: Dim("length", max=8)}
    calls = [(torch.randint(10, shape), torch.randint(2, shape)) for shape in ((2, 5), (1, 1), (2, 8), (1, 3))]
    return Sample(model, [(ids, mask.index_fill(1, torch.tensor(0), 1)) for ids, mask in calls], (sizes, sizes))


@sample("1.4.1")
def dynamic_derived():
    def forward(_, x, longer, double, fours):
        return x + longer[1:], torch.cat([x, x]) * double, fours.view(fours.shape[0] // 4, 4).sum(1)

    n = Dim("n", max=6)
    calls = [(randn(n), randn(n + 1), randn(2 * n), randn(4 * m)) for n, m in ((3, 2), (6, 5), (1, 1))]
    return Sample(Model(forward), calls, ({0: n}, {0: n + 1}, {0: 2 * n}, {0: 4 * Dim("m", max=5)}))


@sample("1.6.0")
def dynamic_image():
    model = Model(lambda self, x: F.max_pool2d(self.conv(x).relu(), 2).mean((2, 3)), conv=nn.Conv2d(3, 4, 3))
    sizes = {2: 2 * Dim("height", min=3, max=8), 3: 2 * Dim("width", min=3, max=8)}
    return Sample(model, [(randn(1, 3, 8, 12),), (randn(1, 3, 16, 6),)], (sizes,))


@sample("1.4.1")
def dynamic_views():
    """A reshape shares the memory of a tensor that is read again after it. Patches fix the image's size."""

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2).contiguous() + self.places
        return x + self.layer(x), F.instance_norm(image)

    model = Model(forward, patches=nn.Conv2d(1, 4, 2, 2), places=randn(6, 4), layer=nn.Linear(4, 4))
    return Sample(model, [(randn(n, 1, 4, 6),) for n in (2, 1, 3)], ({0: Dim("batch", max=3)},), vulkan=None)


# Quantization


def pt2e(model, args, quantizer):
    observed = prepare_pt2e(torch.export.export(model.eval(), args).module(), quantizer)
    observed(*args)
    return Sample(convert_pt2e(observed), [args])


def static(model, *args):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    return pt2e(model, args, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))


@sample("1.4.1")
def static_convolutions():
    def forward(self, x):
        x = self.first(x).relu()
        return self.grouped(self.pointwise(self.depthwise(x)) + x)

    layers = {
        "first": nn.Conv2d(3, 8, (3, 2), padding=1),
        "depthwise": nn.Conv2d(8, 8, (3, 1), padding=(1, 0), groups=8),
        "pointwise": nn.Conv2d(8, 8, 1),
        "grouped": nn.Conv2d(8, 8, 3, stride=2, groups=2),
    }
    return static(Model(forward, **layers), randn(1, 3, 6, 6))


@sample("1.6.0")
def static_transposed():
    return static(nn.Sequential(nn.ConvTranspose2d(4, 8, (3, 2), 2, output_padding=1)), randn(1, 4, 3, 3))


@sample("1.4.1")
def static_linear():
    model = Model(
        lambda self, x, row: (self.b(self.a(x).relu()), self.c(row)), **linears(a=(8, 12), b=(12, 6), c=(8, 4))
    )
    return static(model, randn(2, 3, 8), randn(1, 8))


def linears(**sizes):
    return {name: nn.Linear(*size) for name, size in sizes.items()}


@sample("1.6.0")
def static_others():
    ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def rounded(x, scale, zero_point):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, zero_point, *int8), scale, zero_point, *int8)

    def forward(self, x, rows):
        x = rounded(rounded(x, 0.03, 5).relu(), 0.0213, -100)
        weight = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *int8)
        return rounded(F.pixel_shuffle(x, 2), 0.0213, -100), F.linear(rounded(rows, 0.02, 3), weight, self.bias)

    weights = {"weight": torch.randint(-127, 128, (4, 8)).char(), "scales": torch.rand(4) / 99, "bias": randn(4)}
    return Sample(Model(forward, zeros=torch.zeros(4).long(), **weights), [(randn(1, 16, 2, 2), randn(3, 8))])


@sample("1.4.1")
def int4_rows():
    quantizer = VulkanQuantizer().set_global(get_symmetric_quantization_config(is_dynamic=False, weight_bits=4))
    return pt2e(nn.Sequential(nn.Linear(16, 8)), (randn(3, 16),), quantizer)


@sample("1.4.1")
def int4_dynamic():
    model = Model(lambda self, x: self.layer(x), layer=nn.Linear(32, 8))
    config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(16))
    quantization.quantize_(model, config)
    return Sample(model, [(randn(1, 3, 32),)])


def quantized_embedding(dtype):
    model = nn.Sequential(nn.Embedding(10, 64))
    config = quantization.IntxWeightOnlyConfig(dtype, quantization.PerGroup(32))
    quantization.quantize_(model, config, lambda layer, _: isinstance(layer, nn.Embedding))
    return model


@sample("1.6.0")
def int4_embedding():
    return Sample(quantized_embedding(torch.int4), [(torch.tensor([[1, 9, 4]]),)])


@sample("1.4.1")
def host_embeddings():
    tables = {f"bits{n}": quantized_embedding(getattr(torch, f"int{n}")) for n in (2, 4, 8)}
    model = Model(lambda self, ids: [table(ids) for table in self.children()], **tables)
    return Sample(model, [(torch.tensor([1, 9, 4]),)], vulkan=None, config={"do_quant_fusion_and_const_prop": True})


@sample("1.6.0")
def quantize_by_data():
    ops = torch.ops.quantized_decomposed

    def forward(self, x):
        int8 = (-128, 127, torch.int8)
        by_tensor = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        by_token = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        quantized = (
            ops.quantize_per_tensor.tensor(x, *by_tensor, *int8),
            ops.quantize_per_token(x, *by_token, *int8),
            ops.quantize_per_channel(x, self.scales, self.zeros, 1, *int8),
        )
        return (
            *quantized,
            ops.dequantize_per_tensor.tensor(quantized[0].flip(0), *by_tensor, *int8),
            ops.dequantize_per_token(quantized[1].flip(1), *by_token, *int8, torch.float32),
            ops.dequantize_per_channel(quantized[2].flip(0), self.scales, self.zeros, 1, *int8),
        )

    return Sample(Model(forward, scales=torch.rand(4) / 9 + 0.01, zeros=torch.arange(4)), [(randn(3, 4),)])


# Fused operators


@sample("1.6.0")
def transformer_parts():
    def forward(self, x, q, k):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight
        return (
            F.silu(self.gate(normed)) * self.up(normed),
            *self.neighbours(q, k, self.cos[:, :4].clone(), self.sin[:, :4].clone()),
            *et_vk.apply_rotary_emb_hf(q, k, self.table, self.table.flip(1), 2),
            et_vk.apply_rotary_emb_interleaved(x, self.cos),
            et_vk.sdpa(q, q, q, self.mask, 0.5),
            et_vk.grid_priors(q, 8, 0.5),
        )

    tables = {"weight": randn(8), "cos": randn(3, 8), "sin": randn(3, 8), "table": randn(6, 4), "mask": randn(4, 4)}
    model = Model(forward, neighbours=RotaryEmbeddingPattern(), **linears(gate=(8, 4), up=(8, 4)), **tables)
    return Sample(model, [(randn(1, 3, 8), randn(1, 3, 4, 8), randn(1, 3, 2, 8))])


def cached_decoder(**options):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    def forward(self, q, k, v, position):
        start, length = position[0].item(), q.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= 12)
        q, k = self.rotate(q, k, self.cos.narrow(0, start, length), self.sin.narrow(0, start, length))
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)

    caches = {"keys": torch.zeros(1, 12, 2, 8), "values": torch.zeros(1, 12, 2, 8)}
    model = Model(forward, rotate=HfRotaryEmbeddingPattern(), cos=randn(12, 8), sin=randn(12, 8), **caches)
    steps = ((3, 0), (1, 3), (2, 4))
    calls = [(randn(1, n, 4, 8), randn(1, n, 2, 8), randn(1, n, 2, 8), torch.tensor([at])) for n, at in steps]
    length = {1: Dim("length", max=6)}
    return Sample(model, calls, (length, length, length, None), **options)


@sample("1.4.1")
def cache_in_blob():
    return cached_decoder()


@sample("1.6.0")
def cache_on_host():
    return cached_decoder(vulkan=None)


@sample("1.6.0")
def training():
    def forward(self, x, labels):
        loss, gradient = et_vk.fused_ce(F.linear(x, self.weight), labels, 2.0)
        return loss, et_vk.linear_dW(gradient, x)

    model = Model(forward, weight=randn(4, 8))
    return Sample(model, [(randn(3, 8), torch.tensor([1, -1, 3]))])


if __name__ == "__main__":
    for name in sys.argv[1:] or SAMPLES:
        release, make = SAMPLES[name]
        if version("executorch").partition("+")[0] == release:
            torch.manual_seed(0)
            write(name, make())
