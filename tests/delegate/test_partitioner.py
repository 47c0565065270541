"""What the partitioner claims, and that the file then gives PyTorch's results."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkMemoryLayout, VkStorageType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge
from executorch.exir.pass_base import ExportPass
from torch import nn
from torch.export import Dim

import pumice
from benchmarks.zoo import Fields
from pumice.executorch import PumicePartitioner
from tests.delegate.lowered import (
    OURS,
    XNNPACK,
    agrees,
    contents,
    exported,
    from_edge,
    in_one_step,
    loaded,
    partitioner,
)
from tests.support import assert_matches

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("lower", [in_one_step, from_edge])


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).eval()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.heads = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, ids):
        q, k, v = self.heads(self.norm(self.table(ids))).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return {"states": y / ids.shape[1], "best": y.max(-1).indices}


@both_ways
def test_dynamic_shapes(lower):
    model, calls = Attending().eval(), [(torch.randint(20, shape),) for shape in ((2, 5), (4, 32), (1, 1), (1, 9))]
    file = lower(exported(model, *calls[0], dynamic_shapes=({0: Dim("batch", max=4), 1: Dim("length", max=32)},)))
    assert contents(file) == ([OURS], [])
    agrees(file, model, *calls)


def _changes_its_argument(x):
    return x.mul_(2).sum()


def _branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))


X = torch.linspace(-1, 2, 24).reshape(2, 3, 4)
IMAGE = torch.linspace(-1, 2, 120).reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
CALLS = {
    "dtypes": (lambda x, n: ((x > 0), x.half(), x.bfloat16(), n * 2**33, n.to(torch.uint8)), [(X, torch.arange(3))]),
    "arguments out of order": (lambda a, unused, b: (b - a, b + 1, a.t()), [(X[0], X, X[1])]),
    "a constant argument": (lambda x, n, y: x * n + y, [(X, 3, X.cos())]),
    "no dimensions": (lambda x: x + 1, [(torch.tensor(2.0),)]),
    "channels last": (lambda x: F.avg_pool2d(x, 2) + 1, [(IMAGE,)]),
    "cond": (_branches, [(X,), (-X,)]),
}


@both_ways
@pytest.mark.parametrize("name", CALLS)
def test_kinds_of_call(name, lower):
    function, calls = CALLS[name]
    file = lower(exported(function, *calls[0]))
    assert contents(file) == ([OURS], [])
    agrees(file, function, *calls)


def test_a_changed_argument():
    file = in_one_step(exported(_changes_its_argument, X.clone()))
    assert contents(file)[0] == [OURS]
    assert_matches(loaded(file).load_method("forward").execute([X.clone()]), [X * 2, X.sum() * 2])


def _positives(x):
    return (x[x > 0] * 2).sum() + x


def _window(x, start):
    first = start.item()
    torch._check(first >= 0)
    torch._check(first <= 2)
    return x.narrow(2, first, 2).exp()


@both_ways
@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (_positives, [(X,), (X - 1,)]),
        (lambda x: (x * 2).relu().nonzero() + 1, [(X,), (X - 1,)]),
        (_window, [(X, torch.tensor(1)), (X, torch.tensor(0))]),
    ],
    ids=["inside", "of a result", "read from a tensor"],
)
def test_sizes_that_depend_on_data(function, calls, lower):
    file = lower(exported(function, *calls[0]))
    assert contents(file) == ([OURS], [])
    agrees(file, function, *calls)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4)

    def forward(self, x):
        return self.lstm(torch.fft.rfft(x).abs())[0]


def test_what_the_edge_dialect_cannot_say():
    model, x = Spectral().eval(), torch.randn(6, 1, 8)
    lowered = to_edge_transform_and_lower(exported(model, x), partitioner=[PumicePartitioner(), XnnpackPartitioner()])
    with torch.no_grad():
        assert_matches(lowered.exported_program().module()(x), model(x))
    file = lowered.to_executorch()
    assert contents(file) == ([OURS], [])
    agrees(file, model, (x,))


class Split(nn.Module):
    """Phones have no float64. Both sides of it have sizes that are derived from the argument's."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(4, 8, 3, stride=2, padding=1), nn.Linear(8, 4)

    def forward(self, x):
        y = self.first(x).relu().transpose(1, 2)
        precise = y.double().cumsum(1).float()
        return self.last(precise + y).flatten() * x.shape[2]


def test_an_operator_that_is_declined_splits_the_model():
    model, calls = Split().eval(), [(torch.randn(1, 4, n),) for n in (10, 31, 6)]
    program = exported(model, *calls[0], dynamic_shapes=({2: Dim("length", min=4, max=32)},))
    with pytest.warns(
        pumice.PumiceWarning, match=r"leaves 3 operator.*cumsum.* at test_partitioner.py:\d+ uses float64"
    ):
        file = in_one_step(program, partitioner(), XnnpackPartitioner())
    assert contents(file) == ([OURS, OURS], ["_to_dim_order_copy", "cumsum"])
    agrees(file, model, *calls)


@pytest.mark.parametrize("others", [[], [XnnpackPartitioner()]], ids=["alone", "XNNPACK"])
def test_a_split_language_model_keeps_its_attention_kernel(others, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = Fields(transformers.LlamaForCausalLM(config), "logits", use_cache=False).eval()
    calls = [(torch.randint(50, (1, n)),) for n in (5, 17, 1)]
    program = exported(model, *calls[0], dynamic_shapes=({1: Dim("length", max=32)},))
    file = in_one_step(program, partitioner(operator_blocklist=["sigmoid"]), *others)
    assert contents(file) == (([OURS, XNNPACK, OURS], []) if others else ([OURS, OURS], ["sigmoid"]))
    agrees(file, model, *calls)
    assert any("attention" in kernel.name for kernel in _plans(file, tmp_path)[0].kernels)


@pytest.mark.parametrize(
    ("lists", "backends"),
    [
        ({"operator_blocklist": [edge.edge.aten.tanh.default]}, [OURS, XNNPACK, OURS]),
        ({"operator_blocklist": [edge.edge.aten.linear.default]}, [XNNPACK, OURS, XNNPACK]),
        ({"operator_allowlist": ["tanh"]}, [XNNPACK, OURS, XNNPACK]),
        ({"nn_module_blocklist": ["Tanh"]}, [OURS, XNNPACK, OURS]),
        ({"nn_module_allowlist": ["Tanh"]}, [XNNPACK, OURS, XNNPACK]),
    ],
)
def test_the_next_partitioner_takes_what_is_left(lists, backends):
    model, x = network(), torch.randn(3, 8)
    file = in_one_step(exported(model, x), partitioner(**lists), XnnpackPartitioner())
    assert contents(file) == (backends, [])
    agrees(file, model, (x,))


def test_an_earlier_partitioner_goes_first():
    model, x = network().append(nn.LogSoftmax(-1)), torch.randn(3, 8)
    file = in_one_step(exported(model, x), XnnpackPartitioner(), partitioner())
    assert contents(file) == ([XNNPACK, OURS], [])
    agrees(file, model, (x,))


def test_a_pass_sees_the_operators():
    class ToCosine(ExportPass):
        def call_operator(self, op, *rest):
            return super().call_operator(edge.edge.aten.cos.default, *rest)

    lowered = to_edge_transform_and_lower(exported(torch.sin, X), [ToCosine()], [partitioner()])
    agrees(lowered.to_executorch(), torch.cos, (X,))


@both_ways
@pytest.mark.parametrize("scheme", ["static", "dynamic", "int4"])
def test_quantized_graphs(scheme, lower):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao import quantization as ao
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)).eval(), torch.randn(2, 256)
    if scheme == "int4":
        ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    else:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=scheme == "dynamic")
        observed = prepare_pt2e(exported(model, x).module(), xnnpack.XNNPACKQuantizer().set_global(config))
        observed(x)
        model = convert_pt2e(observed)
    file = lower(torch.export.export(model, (x,)))
    assert contents(file) == ([OURS], [])
    assert len(file.buffer) < 256 * 256 * 4  # The weights stay packed.
    assert_matches(loaded(file).load_method("forward").execute([x]), [model(x).detach()])


def _plans(file, folder):
    data = file.buffer
    start = data.index(b'{"__metadata__":{"format":"pumice"') - 8
    end = start + 8 + int.from_bytes(data[start : start + 8], "little")
    end += max(x["data_offsets"][1] for x in json.loads(data[start + 8 : end]).values() if "data_offsets" in x)
    (path := folder / "inner.pumice").write_bytes(data[start:end])
    return pumice.load(path).bundle.plans


def test_the_options_of_the_vulkan_partitioner(tmp_path):
    options = {"force_fp16": True, "storage_type_override": VkStorageType.TEXTURE_3D, "require_dynamic_shapes": True}
    with pytest.warns(pumice.PumiceWarning, match="memory_layout_override has no effect"):
        ours = PumicePartitioner(options | {"memory_layout_override": VkMemoryLayout.TENSOR_WIDTH_PACKED})
    model, x = network(), torch.randn(3, 8)
    agrees(file := in_one_step(exported(model, x), ours), model, (x,), precision="fp16")
    found = [(plan.target.name, plan.precision, bool(plan.images)) for plan in _plans(file, tmp_path)]
    assert found == [("android15", "fp16", True), ("android", "fp16", True)]


@both_ways
def test_operators_keep_their_modules(lower, tmp_path):
    (plan,) = _plans(lower(exported(network(), torch.randn(3, 8))), tmp_path)
    assert {x.module for dispatch in plan.segments[0].dispatches for x in dispatch.origins} >= {"0", "1", "2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"force_f16": True}, "no option 'force_f16'"),
        ({"force_fp16": True, "precision": "bf16"}, "force_fp16 means precision='fp16'"),
        ({"quantize": "int3"}, "int3"),
        ({"targets": "andriod"}, "andriod"),
        ({"external_constants_max_data_bytes": 0}, "positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pumice.LoweringError, match=message):
        PumicePartitioner(options)


def test_a_whole_method_has_the_bits_of_compile():
    model, x = network(), torch.randn(3, 8)
    want = pumice.compile(copy.deepcopy(model), (x,), targets="android")(x)
    assert torch.equal(loaded(in_one_step(exported(model, x))).load_method("forward").execute([x])[0], want)
