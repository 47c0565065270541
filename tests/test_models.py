"""The reference models, each as one GPU segment with no host operator."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import pumice
from benchmarks import zoo
from benchmarks.measure import cosine, is_right
from pumice.plan.presets import ANDROID
from pumice.vulkan import open_device


def on_the_gpu(source, inputs=None, segments=1, **options):
    program = pumice.compile(source, inputs, fallback="error", **options)
    assert (program.report().segments, len(program.report().host_ops)) == (segments, 0)
    return program


def sentences(batch, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(1000, 30000, (batch, length)), mask


@pytest.mark.network
def test_published_minilm_at_any_size_saved_and_replayed(tmp_path):
    model, _ = zoo.build("minilm", pretrained=True)
    sizes = {0: Dim("batch", max=64), 1: Dim("length", max=512)}
    on_the_gpu(model, sentences(2, 16), dynamic_shapes=(sizes, sizes)).save(tmp_path / "minilm.pumice")
    program = pumice.load(tmp_path / "minilm.pumice")
    for inputs in (sentences(1, 128), sentences(3, 37), sentences(1, 1), sentences(1, 5)):
        first = program(*inputs)
        assert (first - model(*inputs)).abs().max() < 1e-5
    assert all(torch.equal(program(*inputs), first) for _ in range(5))


@pytest.mark.slow
@pytest.mark.network
def test_published_minilm_replays_to_the_bit():
    model, inputs = zoo.build("minilm", pretrained=True)
    program = on_the_gpu(model, inputs)
    first = program(*inputs)
    assert (first - model(*inputs)).abs().max() < 1e-5
    assert program.report().dispatches <= 60
    assert all(torch.equal(program(*inputs), first) for _ in range(90))


@pytest.mark.slow
@pytest.mark.network
def test_published_whisper_with_any_length_of_audio_as_one_method_of_two():
    model, _ = zoo.build("whisper_encode", pretrained=True)
    samples = ({1: Dim("samples", min=400, max=479_999)},)
    methods = {
        "encode": export(model, (torch.randn(1, 16_000),), dynamic_shapes=samples),
        "normalize": export(nn.Sequential(model.encoder.layer_norm), (torch.randn(2, 384),)),
    }
    program = on_the_gpu(methods, segments=2)
    for length in (23_457, 479_999):
        audio = 0.1 * torch.randn(1, length)
        assert cosine([program.method("encode")(audio)], [model(audio)]) > 0.999999


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["fp32", "fp16", "android"])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_zoo(name, variant):
    model, inputs = zoo.build(name)
    precision = "fp16" if variant == "fp16" else "fp32"
    options = {"targets": ["android"], "device": open_device(only=ANDROID)} if variant == "android" else {}
    got = on_the_gpu(model, inputs, precision=precision, **options)(*inputs)
    assert is_right(tree_leaves(got), tree_leaves(model(*inputs)), precision, name in zoo.RANKED) is not False
