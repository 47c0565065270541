"""What llama.cpp's converter does to each family of models, so that it can be undone. The models are transformers'.

A family that is not listed is refused: one reordering of rows that went unnoticed would give wrong numbers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pumice.weights.recipes import Recipe


class Facts:
    """What a file says of its model. It remembers which keys were asked for."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Recipe]) -> None:
        self.tensors = tensors
        prefix = f"{metadata['general.architecture']}."
        self._values = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
        self.unread = set(self._values)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._values else default

    def has(self, name: str) -> bool:
        """Whether the first layer has such a tensor."""
        return f"blk.0.{name}" in self.tensors

    @property
    def head_size(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"])


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: Callable[[Facts], dict[str, Any]] = lambda facts: {}  # Beyond those that all share.
    paired_rotation: bool = False  # The rows of queries and keys that rotate together were made neighbours.
    shifted_norms: bool = False  # One was added to each norm's scale.
    grouped_heads: bool = False  # Each head's query, key and value were together, and are now three blocks.


def _llama(facts: Facts) -> dict[str, Any]:
    """Mistral and Mixtral are written under this name too."""
    size = facts.get("attention.key_length") or facts.get("rope.dimension_count") or facts.head_size
    if facts.get("expert_count"):
        return {"model_type": "mixtral", "head_dim": size}
    if facts.get("attention.sliding_window"):
        return {"model_type": "mistral", "head_dim": size}
    return {"head_dim": size}


def _qwen2_moe(facts: Facts) -> dict[str, Any]:
    """Older files do not state these widths."""
    own, shared = (facts.tensors[f"blk.0.ffn_up_{kind}.weight"].shape[-2] for kind in ("exps", "shexp"))
    return {"moe_intermediate_size": own, "shared_expert_intermediate_size": shared, "norm_topk_prob": False}


def _gemma_scale(facts: Facts, layers_of_27b: int) -> dict[str, Any]:
    """No file states it. As in llama.cpp, the one model that does not scale by its heads' size is told by its depth."""
    is_27b = facts["block_count"] == layers_of_27b
    size = facts["embedding_length"] // facts["attention.head_count"] if is_27b else facts.head_size
    scale = facts.get("attention.scale")
    return {"query_pre_attn_scalar": round(scale**-2) if scale else size}


def _gemma3(facts: Facts) -> dict[str, Any]:
    pattern = facts.get("attention.sliding_window_pattern", 6) if facts.get("attention.sliding_window") else 1
    slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(facts["block_count"])]
    near = {"rope_type": "default", "rope_theta": facts.get("rope.freq_base_swa", 10_000.0)}
    return _gemma_scale(facts, 62) | {
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "rope_parameters": {"sliding_attention": near, "full_attention": rotation(facts, 1e6)},
    }


def _phi3(facts: Facts) -> dict[str, Any]:

    original = facts.get("rope.scaling.original_context_length", facts["context_length"])
    return {
        "original_max_position_embeddings": original,
        "sliding_window": facts.get("attention.sliding_window") or None,
    }


def _granite(facts: Facts) -> dict[str, Any]:
    return {
        "attention_multiplier": facts.get("attention.scale", facts.head_size**-0.5),
        "embedding_multiplier": facts.get("embedding_scale", 1.0),
        "residual_multiplier": facts.get("residual_scale", 1.0),
        "logits_scaling": facts.get("logit_scale", 1.0),
    }


def _stablelm(facts: Facts) -> dict[str, Any]:
    facts.get("use_parallel_residual")  # The converter writes true where a model says nothing, so the tensors decide.
    return {"use_qkv_bias": facts.has("attn_q.bias"), "use_parallel_residual": not facts.has("ffn_norm.weight")}


def _gpt_oss(facts: Facts) -> dict[str, Any]:
    width = facts.tensors["blk.0.ffn_up_exps.weight"].shape[-2]
    found = rotation(facts)
    unrounded = {"truncate": False} if found["rope_type"] == "yarn" else {}
    return {"intermediate_size": width, "rope_parameters": found | unrounded}


def rotation(facts: Facts, theta: float = 10_000.0) -> dict[str, Any]:
    """The `rope_parameters` of a configuration."""
    factor = facts.get("rope.scaling.factor") or facts.get("rope.scale_linear") or 1.0
    kind = facts.get("rope.scaling.type", "linear")
    found = {"rope_type": "default", "rope_theta": facts.get("rope.freq_base", theta)}
    if kind in ("linear", "yarn") and factor != 1:
        found |= {"rope_type": kind, "factor": factor}
    if found["rope_type"] == "yarn":
        original = facts.get("rope.scaling.original_context_length", facts["context_length"])
        found["original_max_position_embeddings"] = original
        found |= {x: value for x in ("beta_fast", "beta_slow") if (value := facts.get(f"rope.scaling.yarn_{x}"))}
    return found


ARCHITECTURES = {
    "gemma": Architecture("gemma", shifted_norms=True),
    "gemma2": Architecture("gemma2", lambda facts: _gemma_scale(facts, 46), shifted_norms=True),
    "gemma3": Architecture("gemma3_text", _gemma3, shifted_norms=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "gpt2": Architecture("gpt2", lambda facts: {"n_inner": facts["feed_forward_length"]}),
    "gptneox": Architecture(
        "gpt_neox", lambda facts: {"attention_bias": facts.has("attn_qkv.bias")}, grouped_heads=True
    ),
    "granite": Architecture("granite", _granite, paired_rotation=True),
    "llama": Architecture("llama", _llama, paired_rotation=True),
    "olmo2": Architecture("olmo2"),
    "olmoe": Architecture("olmoe"),
    "phi2": Architecture("phi"),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", lambda facts: {"norm_topk_prob": True}),
    "smollm3": Architecture("smollm3", paired_rotation=True),
    "stablelm": Architecture("stablelm", _stablelm),
    "starcoder2": Architecture("starcoder2", lambda facts: {"use_bias": facts.has("attn_q.bias")}),
}
