"""A model is written as a GGUF file and read back. Deferred weights also run in PyTorch, which checks them cheaply."""

import struct

import pytest
import torch
import transformers

import pumice
from pumice.integrations.transformers import loading
from tests.integrations.checkpoints import TOKENS, converted, load, program_of, tiny, write_gguf
from tests.support import assert_matches

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
SERIAL = {"use_parallel_residual": False}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 4}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# The architecture, the model's type and settings, and what else the file says.
FAMILIES = [
    ("llama", "llama", {"attention_bias": True, "rms_norm_eps": 0.01}, {}),
    ("llama", "llama", {"rope_parameters": YARN, "tie_word_embeddings": True}, YARN_KEYS),
    ("llama", "mistral", {"sliding_window": 4}, {}),
    ("llama", "mixtral", {}, {}),
    ("qwen2", "qwen2", {}, {}),
    ("qwen2moe", "qwen2_moe", {}, {}),
    ("qwen3", "qwen3", {"head_dim": 32}, {}),
    ("qwen3moe", "qwen3_moe", {"head_dim": 32, "norm_topk_prob": True}, {}),
    ("gemma", "gemma", {}, {}),
    ("gemma2", "gemma2", GEMMA | {"final_logit_softcapping": 3.0}, {}),
    (
        "gemma3",
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
        {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    ("phi2", "phi", {}, {"rope.dimension_count": 8}),
    ("phi3", "phi3", {}, {}),
    ("gpt2", "gpt2", {}, {"feed_forward_length": 256}),
    ("gptneox", "gpt_neox", SERIAL, SERIAL | {"rope.dimension_count": 4}),
    ("gpt-oss", "gpt_oss", {"sliding_window": 4, "rope_parameters": YARN | {"truncate": False}}, YARN_KEYS),
    ("granite", "granite", {"logits_scaling": 3.0}, {"logit_scale": 3.0, "attention.scale": 1.0}),
    ("olmo2", "olmo2", {}, {}),
    ("olmoe", "olmoe", {}, {}),
    ("smollm3", "smollm3", {"num_hidden_layers": 4}, {}),
    ("stablelm", "stablelm", {"use_qkv_bias": True}, {"rope.dimension_count": 4}),
    ("starcoder2", "starcoder2", {}, {}),
]  # fmt: skip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_same_model(source, model):
    assert_matches(load(source).model(TOKENS).logits, model(TOKENS).logits, atol=1e-4)


@pytest.mark.filterwarnings("error:.*does not know")
@pytest.mark.parametrize(("architecture", "model_type", "settings", "more"), FAMILIES, ids=[x[1] for x in FAMILIES])
def test_a_family_is_read_back(path, architecture, model_type, settings, more):
    model = tiny(model_type, **settings)
    metadata, tensors = converted(model, architecture)
    write_gguf(path, architecture, metadata | {f"{architecture}.{key}": x for key, x in more.items()}, tensors)
    assert_same_model(path, model)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma2", "gpt2", "phi3", "starcoder2"])
def test_transformers_reads_these_files_alike(path, architecture):
    """So the layouts are not only what the tests' own writer takes them to be."""
    pytest.importorskip("accelerate")
    settings = {"gemma2": {"head_dim": 256}, "gpt2": {"n_positions": 1024}}.get(architecture, {})
    metadata, tensors = converted(tiny(architecture, **settings), architecture)
    more = {"vocab_size": 96} | {"gpt2": {"feed_forward_length": 256}}.get(architecture, {})
    metadata |= {f"{architecture}.{key}": x for key, x in more.items()}
    metadata |= {"general.name": "tiny", "tokenizer.ggml.padding_token_id": 0}
    write_gguf(path, architecture, metadata | {"tokenizer.ggml.tokens": [*map(str, range(96))]}, tensors, "Q8_0")
    assert_same_model(path, transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name))


def test_llama_3s_rotation_comes_from_its_factors(path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    model = tiny("llama", rope_parameters={"rope_type": "llama3", "rope_theta": 100.0} | scaling)
    metadata, tensors = converted(model, "llama")
    factors = 100.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
    write_gguf(path, "llama", metadata, tensors | {"rope_freqs.weight": factors})
    assert_same_model(path, model)


def test_phi_3s_rotation_comes_from_its_factors(path):
    factors = {"long": torch.arange(2.0, 10), "short": torch.linspace(1, 2, 8)}
    rope = {"rope_type": "longrope", "rope_theta": 100.0} | {f"{x}_factor": y.tolist() for x, y in factors.items()}
    model = tiny("phi3", original_max_position_embeddings=4, rope_parameters=rope)
    metadata, tensors = converted(model, "phi3")
    tensors |= {f"rope_factors_{name}.weight": x for name, x in factors.items()}
    write_gguf(path, "phi3", metadata | {"phi3.rope.scaling.original_context_length": 4}, tensors)
    assert_same_model(path, model)


def test_projections_that_the_file_has_together_are_cut_apart(path):
    model = tiny("phi")
    metadata, tensors = converted(model, "phi2")
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    write_gguf(path, "phi2", metadata | {"phi2.rope.dimension_count": 8}, tensors)
    assert_same_model(path, model)


def test_a_split_model_is_found_from_any_part_or_its_folder(path):
    model = tiny("llama")
    write_gguf(path, "llama", *converted(model, "llama"), split_max_tensors=8)
    _, second, third = sorted(path.parent.iterdir())
    assert_same_model(second, model)
    assert_same_model(path.parent, model)
    third.unlink()
    with pytest.raises(pumice.FileFormatError, match="00003-of-00003.gguf is missing"):
        load(second)


@pytest.mark.parametrize(("kind", "most_bytes"), [("Q4_0", 0.9), pytest.param("BF16", 4.1, marks=pytest.mark.slow)])
def test_blocks_reach_the_device_as_they_are(tmp_path, kind, most_bytes):
    model = tiny("llama", num_hidden_layers=1, hidden_size=256, head_dim=64, intermediate_size=256)
    metadata, tensors = converted(model, "llama")
    rounded = write_gguf(tmp_path / "packed.gguf", "llama", metadata, tensors, kind)
    write_gguf(tmp_path / "plain.gguf", "llama", metadata, rounded)
    program = program_of(load(tmp_path / "packed.gguf", precision="fp32"))
    assert_matches(program(TOKENS), load(tmp_path / "plain.gguf").model(TOKENS).logits, atol=1e-4)
    assert program.report().weight_bytes < most_bytes * model.num_parameters()


def test_a_tokenizer_and_its_ends_come_from_the_metadata(path):
    words = ["<s>", "</s>", "<end>", *"abc", "ab", "ca", *(f"w{n}" for n in range(1999))]
    tokenizer = {
        "ggml.model": "gpt2", "ggml.tokens": words, "ggml.merges": ["a b", "c a"],
        "ggml.token_type": [3] * 3 + [1] * 2004,
        "ggml.bos_token_id": 0, "ggml.eos_token_id": 1, "ggml.eot_token_id": 2,
        "chat_template": "{{ messages[0].content }}<end>",
    }  # fmt: skip
    metadata, tensors = converted(tiny("llama", vocab_size=len(words)), "llama")
    write_gguf(path, "llama", metadata | {f"tokenizer.{key}": x for key, x in tokenizer.items()}, tensors)
    assert load(path).generation_config.eos_token_id == [1, 2]
    assert loading.find(path).tokenizer().apply_chat_template([{"content": "abc"}])["input_ids"] == [6, 5, 2]


def with_type(number):
    def change(data):
        at = data.index(b"output_norm.weight") + len("output_norm.weight") + 12
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    return change


DAMAGE = {
    "is cut short: it has": lambda data: data[:-100],
    "cut short or damaged: its header": lambda data: data[:200],
    "cut short or damaged": lambda data: data[:4],
    "is empty": lambda data: b"",
    "is not a GGUF file": lambda data: b"GGML" + data[4:],
    "version 9": lambda data: data[:4] + b"\x09" + data[5:],
    "output_norm.weight in .* has the block type IQ2_XXS": with_type(16),
    "has the block type number 99": with_type(99),
    "has the architecture 'lemur'": lambda data: data.replace(b"llama", b"lemur"),
    "lacks 'block_count'": lambda data: data.replace(b"block_count", b"block_cOunt"),
    "has blk.1.ffn_UP.weight, for which": lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_UP"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused(path, message):
    write_gguf(path, "llama", *converted(tiny("llama"), "llama"))
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    with pytest.raises(pumice.PumiceError, match=message):
        load(path)


def test_tensors_must_be_those_of_the_settings(path):
    metadata, tensors = converted(tiny("llama"), "llama")
    write_gguf(path, "llama", metadata | {"llama.feed_forward_length": 32}, tensors)
    with pytest.raises(pumice.FileFormatError, match=r"down_proj.weight has the shape \[64, 96\]"):
        load(path)
    write_gguf(path, "llama", metadata, {name: x for name, x in tensors.items() if name != "output_norm.weight"})
    with pytest.raises(pumice.FileFormatError, match="lacks model.norm.weight"):
        load(path)
    write_gguf(path, "llama", metadata | {"llama.attention.max_alibi_bias": 8.0}, tensors)
    with pytest.warns(pumice.PumiceWarning, match="does not know.*max_alibi_bias"):
        load(path)
