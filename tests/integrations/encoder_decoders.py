"""Tiny models that have an encoder, and what to give them."""

import functools

import torch
import transformers

from pumice.integrations.transformers.model import generative
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.options import Options

_TOKENS = {"vocab_size": 96, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 1, "num_decoder_layers": 1, **_TOKENS}
_BART = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, **_TOKENS,
}  # fmt: skip
_STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_CROSSING = {"is_decoder": True, "add_cross_attention": True, **_TOKENS}
_VIT = ("vit", {**_STACK, "hidden_size": 24, "image_size": 16, "patch_size": 4})

# Whisper's tokens are in the published order: text, its end, the start, languages, tasks, others, and timestamps.
FIRST_TIMESTAMP, FRAMES = 60, 70
_WHISPER = {
    "vocab_size": FIRST_TIMESTAMP + FRAMES // 2 + 1, "pad_token_id": 50, "eos_token_id": 50, "bos_token_id": 50,
    "decoder_start_token_id": 51, "num_mel_bins": 8, "max_source_positions": FRAMES // 2, "max_target_positions": 48,
}  # fmt: skip
_WHISPERING = {
    "lang_to_id": {"<|en|>": 52, "<|de|>": 53, "<|fr|>": 54}, "task_to_id": {"translate": 55, "transcribe": 56},
    "prev_sot_token_id": 57, "no_timestamps_token_id": 59, "is_multilingual": True, "max_initial_timestamp_index": 4,
    "suppress_tokens": [*range(1, 50, 5), *range(51, 59)], "begin_suppress_tokens": [7, 50], "max_length": 16,
    "alignment_heads": [[0, 1], [1, 3], [1, 0]], "return_timestamps": False,
    **{name: x for name, x in _WHISPER.items() if name.endswith("token_id")},
}  # fmt: skip

FAMILIES = {
    "t5": _T5 | {"feed_forward_proj": "gated-gelu", "num_layers": 2, "num_decoder_layers": 2},
    "mt5": _T5 | {"num_decoder_layers": 2, "use_cache": False},  # The library's cache is as deep as the encoder.
    "umt5": _T5,
    "bart": _BART | {"forced_eos_token_id": 1},
    "marian": _BART | {"decoder_vocab_size": 96},
    "m2m_100": _BART,
    "whisper": _BART | _WHISPER,
    "speech_to_text": _BART | {"input_feat_per_channel": 8, "conv_channels": 16},
    "moonshine": {
        "hidden_size": 32, "intermediate_size": 48, "encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 2,
        "encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2, **_TOKENS,
    },
}  # fmt: skip
PAIRS = {
    "trocr": (_VIT, ("trocr", {k: x for k, x in _BART.items() if not k.startswith("encoder")} | _CROSSING)),
    "vit_gpt2": (_VIT, ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2, **_CROSSING})),
    "bert_bert": (("bert", _STACK | _TOKENS), ("bert", _STACK | _CROSSING)),
}


def tiny(family):
    """Its weights are large enough that the tokens depend on the source, and on one another."""
    torch.manual_seed(0)
    if family in PAIRS:
        encoder, decoder = (transformers.AutoConfig.for_model(kind, **x) for kind, x in PAIRS[family])
        kind = "VisionEncoderDecoder" if encoder.model_type == "vit" else "EncoderDecoder"
        config = getattr(transformers, f"{kind}Config").from_encoder_decoder_configs(encoder, decoder)
        config.update({name: x for name, x in _TOKENS.items() if name != "vocab_size"})
        model = getattr(transformers, f"{kind}Model")(config)
    else:
        config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
        is_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForSeq2SeqLM if is_text else transformers.AutoModelForSpeechSeq2Seq
        model = auto.from_config(config)
    if family == "whisper":
        model.generation_config = transformers.GenerationConfig(**_WHISPERING)
    for weight in model.eval().requires_grad_(False).parameters():
        weight.add_(torch.randn_like(weight), alpha=0.3)
    return model


def compiled(model, max_length=None, **options):
    return generative(Pretrained(model, Options(fallback="error", **options), max_length))


@functools.cache
def pair(family):
    """The library's model and ours, which several tests share."""
    with torch.random.fork_rng():
        model = tiny(family)
    return model, compiled(model)


def assert_generates_alike(model, ours, **arguments):
    want = model.generate(**arguments)
    assert ours.generate(**arguments).tolist() == want.tolist()
    return want


def sources(model, lengths=(9, 4, 7)):
    """A padded batch."""
    generator, rows, name = torch.Generator().manual_seed(sum(lengths)), len(lengths), model.main_input_name

    def mask(scale):
        return (torch.arange(max(lengths) * scale) < torch.tensor(lengths)[:, None] * scale).long()

    if name == "pixel_values":
        return {name: torch.randn(rows, 3, 16, 16, generator=generator)}
    if name == "input_ids":
        ids = torch.randint(3, 96, (rows, max(lengths)), generator=generator)
        return {name: ids * mask(1), "attention_mask": mask(1)}
    if name == "input_values":
        return {name: torch.randn(rows, max(lengths) * 700, generator=generator), "attention_mask": mask(700)}
    if model.config.model_type == "whisper":
        return {name: torch.randn(rows, 8, FRAMES, generator=generator)}
    return {name: torch.randn(rows, max(lengths) * 5, 8, generator=generator), "attention_mask": mask(5)}
