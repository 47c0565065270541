"""Whole architectures follow PyTorch's losses, in memory that does not grow."""

import gc

import peft
import pytest
import torch
import transformers as tf

import pumice
from pumice.vulkan import open_device
from tests.training.judge import assert_synced, follow, pair

WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def images():
    return torch.randn(8, 3, 32, 32), torch.randint(2, (8,))


def texts():
    ids = torch.randint(64, (4, 16))
    return ids, ids.where(torch.rand(4, 16) < 0.8, -100)


def resnet():
    return tf.ResNetForImageClassification(tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]))


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(image_size=32, patch_size=8, num_hidden_layers=2, **WIDTHS))


def llama(layers=2):
    sizes = {"vocab_size": 64, "num_hidden_layers": layers, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, **WIDTHS))


def lora(layers=1):
    return peft.get_peft_model(llama(layers), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]))


def loss_function(model, x, labels):
    return model(x, labels=labels).loss


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6)


MODELS = {
    "resnet": (resnet, images, lambda model: torch.optim.SGD(model.parameters(), 0.003, 0.9)),
    "vit": (vit, images, adam),
    "llama": (llama, texts, adam),
    "lora": (lora, texts, adam),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_fifty_steps(name):
    make, draw, make_optimizer = MODELS[name]
    model, data = make().train(), [draw() for _ in range(5)] * 10
    step, eager = pair(model, loss_function, optimizer := make_optimizer(model), data[0])
    follow(step, eager, data[:2], rtol=1e-5)
    gc.collect()
    held = open_device().allocated_bytes, open_device().live_objects()
    follow(step, eager, data[2:], rtol=1e-3)
    assert (open_device().allocated_bytes, open_device().live_objects()) == held
    assert_synced(step, eager, model, optimizer, rtol=0.01, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"precision": "fp16", "dynamic_shapes": True}, {"precision": "bf16", "quantize": "int4"}], ids=str
)
def test_lora_in_little_memory(options):
    model, batch = lora(3).train(), texts()
    model.gradient_checkpointing_enable()
    step, eager = pair(model, loss_function, torch.optim.AdamW(model.parameters(), 0.01), batch, **options)
    follow(step, eager, [batch] * 12, rtol=0.01)
    assert "recomputed" in str(pumice.report(step)) and not step.skipped
