"""Whole models, each as one blob in ExecuTorch's runtime."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from benchmarks import zoo
from benchmarks.measure import cosine, is_right
from pumice.executorch import PumicePartitioner
from tests.delegate.lowered import OURS, agrees, contents, exported, from_edge, in_one_step, loaded, partitioner

pytestmark = [pytest.mark.slow, pytest.mark.network]


@pytest.mark.parametrize("lower", [in_one_step, from_edge])
def test_minilm_with_its_published_weights(lower):
    from transformers import AutoTokenizer

    model, _ = zoo.build("minilm", pretrained=True)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    texts = [["Pumice floats on water.", "It is a volcanic rock, full of small holes."], ["Hello"]]
    batches = [tokenizer(each, padding=True, return_tensors="pt") for each in texts]
    calls = [(batch["input_ids"], batch["attention_mask"]) for batch in batches]
    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=256)}
    chosen = PumicePartitioner() if lower is in_one_step else partitioner()
    file = lower(exported(model, *calls[0], dynamic_shapes=(sizes, sizes)), chosen)
    assert contents(file) == ([OURS], [])
    agrees(file, model, *calls)


def test_whisper_encodes_any_length():
    model, _ = zoo.build("whisper_encode", pretrained=True)
    samples = ({1: Dim("samples", min=400, max=479_999)},)
    file = in_one_step({"encode": exported(model, torch.randn(1, 16_000), dynamic_shapes=samples)})
    assert contents(file, "encode") == ([OURS], [])
    program = loaded(file)
    for length in (23_457, 479_999):
        audio = 0.1 * torch.randn(1, length)
        assert cosine(program.load_method("encode").execute([audio]), [model(audio)]) > 0.999999


def test_rf_detr():
    model, inputs = zoo.build("rf_detr")
    file = in_one_step(exported(model, *inputs), partitioner())
    assert contents(file) == ([OURS], [])
    got = loaded(file).load_method("forward").execute(inputs)
    assert is_right(got, tree_leaves(model(*inputs)), "fp32", ranked=True)
