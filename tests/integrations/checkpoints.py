"""Tiny language models, and GGUF files of them in the layouts that llama.cpp's converter writes."""

import gguf
import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from pumice.integrations.transformers import loading
from pumice.integrations.transformers.pretrained import Traced
from pumice.options import Options

TOKENS = torch.tensor([[5, 17, 3, 80, 41, 9, 62]])
_SHAPE = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 64, "moe_intermediate_size": 32, "num_experts": 4,
    "num_local_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64, "head_dim": 16,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def tiny(model_type, **settings):
    """No weight is left at zero or one, and all are large enough to show a slip."""
    cls = transformers.CONFIG_MAPPING[model_type]
    usual = cls()
    shape = {cls.attribute_map.get(name, name): x for name, x in _SHAPE.items() if hasattr(usual, name)}
    model = transformers.AutoModelForCausalLM.from_config(cls(**shape | settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def load(source, **options):
    return loading.load(loading.find(source), Options(**options))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def program_of(pretrained, builds=None):
    """`builds` gets an entry if the model had to be exported."""

    def build():
        (builds if builds is not None else []).append(pretrained)
        return {"forward": Traced(Logits(pretrained.model).eval(), (TOKENS,))}

    return pretrained.program("logits", build, fallback="error")


def converted(model, architecture):
    """The file's metadata and tensors."""
    config = model.config
    values = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    values["rope.freq_base"] = getattr(config, "rope_parameters", {}).get("rope_theta")
    metadata = {f"{architecture}.{key}": x for key, x in values.items() if x}
    kind = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for key, x in model.named_parameters():
        path, _, last = key.rpartition(".")
        if path.endswith(".experts"):
            tensors |= _experts(key.split(".")[2], last, x, alternating=architecture == "gpt-oss")
            continue
        name = names.get_name(key, (".weight", ".bias")) + (".weight" if last == "sinks" else "")
        if architecture in ("llama", "granite", "smollm3") and path.endswith(("q_proj", "k_proj")):
            x = (
                x.unflatten(0, (-1, 2, config.hidden_size // config.num_attention_heads // 2))
                .transpose(1, 2)
                .flatten(0, 2)
            )
        if path.endswith("query_key_value"):
            x = torch.cat(
                [part.flatten(0, 1) for part in x.unflatten(0, (config.num_attention_heads, 3, -1)).unbind(1)]
            )
        if architecture.startswith("gemma") and "norm" in path:
            x = x + 1
        tensors[name] = x.t() if isinstance(model.get_submodule(path), Conv1D) else x.squeeze(0)
    return metadata, tensors


def _experts(layer, name, x, *, alternating):
    suffix = "bias" if name.endswith("bias") else "weight"
    x = x.mT if alternating and suffix == "weight" else x
    parts = {"down": x}
    if name.startswith("gate_up"):
        parts = dict(zip(("gate", "up"), (x[:, ::2], x[:, 1::2]) if alternating else x.chunk(2, 1), strict=True))
    return {f"blk.{layer}.ffn_{part}_exps.{suffix}": x for part, x in parts.items()}


def write_gguf(path, architecture, metadata, tensors, kind="F32", **options):
    """Matrices get the block type `kind`. Returns the tensors as the file has them."""
    writer, rounded = gguf.GGUFWriter(path, architecture, **options), {}
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        own = gguf.GGMLQuantizationType[kind if x.dim() > 1 and name.endswith("weight") else "F32"]
        data = gguf.quantize(np.ascontiguousarray(x.numpy()), own)
        writer.add_tensor(name, data, raw_dtype=own)
        rounded[name] = torch.from_numpy(gguf.dequantize(data, own).copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded
