"""A GGUF file's metadata as a configuration."""

import math
import warnings
from typing import Any

import transformers

from pumice.errors import PumiceWarning
from pumice.integrations.gguf.architectures import Architecture, Facts, rotation
from pumice.integrations.gguf.reading import Contents
from pumice.weights.evaluation import Evaluator

# Each key's names in a configuration. A family has one of them, or none.
_NAMES = {
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "block_count": ("num_hidden_layers",),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"),
    "attention.sliding_window": ("sliding_window",),
    "attention.clamp_kqv": ("clip_qkv",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "use_parallel_residual": ("use_parallel_residual",),
    "expert_count": ("num_experts", "num_local_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_weights_norm": ("norm_topk_prob",),
}
_REQUIRED = ("embedding_length", "block_count", "attention.head_count")
# They repeat what the tensors' shapes or other keys say.
_REDUNDANT = {
    "vocab_size", "attention.value_length", "attention.key_length_swa", "attention.value_length_swa",
    "attention.causal", "expert_feed_forward_length", "expert_shared_feed_forward_length", "rope.dimension_count",
    "rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.freq_base_swa",
}  # fmt: skip


def configuration(name: str, contents: Contents, architecture: Architecture) -> Any:
    """Raises KeyError for a key or a tensor that it needs."""
    facts = Facts(contents.metadata, contents.tensors)
    for key in _REQUIRED:
        _ = facts[key]
    own = architecture.settings(facts)
    cls = transformers.CONFIG_MAPPING[own.pop("model_type", architecture.model_type)]
    usual = cls()
    settings = {
        "vocab_size": contents.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        "bos_token_id": contents.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": contents.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": contents.metadata.get("tokenizer.ggml.padding_token_id"),
    }
    where_known = {
        "num_key_value_heads": facts.get("attention.head_count_kv", facts["attention.head_count"]),
        "attention_bias": facts.has("attn_q.bias"),
        "mlp_bias": facts.has("ffn_up.bias"),
    }
    settings |= {setting: x for setting, x in where_known.items() if hasattr(usual, setting)}
    if hasattr(usual, "head_dim") or facts.head_size * facts["attention.head_count"] != facts["embedding_length"]:
        settings["head_dim"] = facts.head_size
    for key, names in _NAMES.items():
        if (setting := next((x for x in names if hasattr(usual, x)), None)) and facts.get(key) is not None:
            settings[setting] = facts[key]
    if hasattr(usual, "rope_parameters") and "rope_parameters" not in own:
        settings["rope_parameters"] = _rotation(facts, contents, own.get("head_dim", facts.head_size))
    if ignored := sorted(key for key in facts.unread - _REDUNDANT if facts.get(key)):
        message = f"{name} has settings that Pumice does not know, so its results may be wrong: {', '.join(ignored)}."
        warnings.warn(message, PumiceWarning, stacklevel=2)
    return cls(**{cls.attribute_map.get(setting, setting): x for setting, x in (settings | own).items()})


def _rotation(facts: Facts, contents: Contents, head_size: int) -> dict[str, Any]:
    found, count = rotation(facts), facts.get("rope.dimension_count", head_size)
    share = count / head_size
    found["partial_rotary_factor"] = share if int(head_size * share) == count else math.nextafter(share, 1)
    if "rope_factors_long.weight" in contents.tensors:
        original = facts["rope.scaling.original_context_length"]
        found |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        found |= {
            "factor": facts["context_length"] / original,
            "attention_factor": facts.get("rope.scaling.attn_factor"),
        }
        for kind in ("long", "short"):
            factors = Evaluator(contents.references).whole(contents.tensors[f"rope_factors_{kind}.weight"])
            found[f"{kind}_factor"] = factors.tolist()
    return found
