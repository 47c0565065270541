"""Other architectures, precisions and targets. Each takes a compilation."""

import pytest
import torch
import transformers

import pumice
from pumice.integrations.transformers.model import generative
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.options import Options
from tests.generation.decoders import BATCH, IDS, SINGLE, assert_generates_alike, on_device
from tests.integrations.checkpoints import tiny

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "head_dim": 8}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
FAMILIES = {
    "qwen3": {},
    "qwen3_moe": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_oss": {"sliding_window": 4},
    "phi3": {"original_max_position_embeddings": 12, "rope_parameters": LONG},
    "deepseek_v3": LATENT | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": HYBRID | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "mamba": {"state_size": 8},
}
OPTIONS = {"phone": {"targets": ("android",), "precision": "fp16"}, "host": {"host_ops": ("silu",), "quantize": "int8"}}
STEPS = {"max_new_tokens": 10, "min_new_tokens": 10}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_tokens_and_logits(family):
    model = tiny(family, **FAMILIES[family])
    ours, real = on_device(model), BATCH["attention_mask"].bool()
    torch.testing.assert_close(ours(**BATCH).logits[real], model(**BATCH).logits[real], atol=2e-4, rtol=2e-4)
    assert_generates_alike(model, ours, **BATCH, **STEPS)
    assert_generates_alike(model, ours, **SINGLE, **STEPS)
    assert_generates_alike(model, ours, **SINGLE, max_new_tokens=4, num_beams=3)
    assert ours.decoder.is_tight == (family == "gpt_neo")


def test_a_family_with_a_cache_of_its_own_is_refused():
    with pytest.raises(pumice.LoweringError, match="RwkvForCausalLM does not use the library's cache"):
        on_device(tiny("rwkv"))


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_other_options(options):
    model = tiny("llama", eos_token_id=None, num_hidden_layers=1)
    ours = on_device(model, **OPTIONS[options])
    tokens = ours.generate(**BATCH, max_new_tokens=8)
    logits = model(tokens[:1, :-1]).logits[0, 6:]
    assert (logits.amax(1) - logits.gather(1, tokens[:1, 7:].T)[:, 0]).max() < 0.05
    for top_k in (1, 0):
        assert torch.equal(ours.generate(**BATCH, max_new_tokens=8, do_sample=True, top_k=top_k, top_p=1e-9), tokens)


@pytest.mark.slow
def test_an_overflow_of_float16_goes_on_in_bfloat16():
    model = tiny("llama", num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight.mul_(300)
    ours = generative(Pretrained(model, Options(precision="fp16"), may_widen=True))
    with pytest.warns(pumice.PumiceWarning, match="goes on in bfloat16"):
        tokens = ours.generate(IDS[:1], **STEPS)
    assert tokens.shape == (1, 17) and ours.report().precision == "bf16"
    assert torch.cosine_similarity(ours(tokens).logits, model(tokens).logits, dim=-1).min() > 0.99


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_on_its_published_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": x}] for x in ("Why does pumice float?", "Name three kinds of volcanic rock.")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours = pumice.from_pretrained(name, precision="fp32", fallback="error")
    assert_generates_alike(model, ours, **prompts, max_new_tokens=16)
    first = {name: x[1:] for name, x in prompts.items()}
    stopped = assert_generates_alike(
        model, ours, **first, max_new_tokens=24, stop_strings=["rock"], tokenizer=tokenizer
    )
    assert "rock" in tokenizer.decode(stopped[0, -1])
