"""The reference models: the work on which coverage and speed are stated.

`build(name)` returns an eval-mode module and example inputs. Weights are seeded
random numbers in the published architecture, so nothing is downloaded;
`build(name, pretrained=True)` loads the published weights where HUB names them.
"""

import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

HUB = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "whisper_encode": "openai/whisper-tiny",
    "resnet50": "microsoft/resnet-50",
    "vit_base": "google/vit-base-patch16-224",
    "bert_base": "google-bert/bert-base-uncased",
    "smollm2_prefill": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def _model(cls, config, name, pretrained, **options):
    if pretrained and name in HUB:
        return cls.from_pretrained(HUB[name], dtype=torch.float32, **options)
    return cls._from_config(config, **options)


class SentenceEmbedder(nn.Module):
    """Token states averaged under the attention mask, scaled to unit length."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weight = attention_mask[..., None].to(states.dtype)
        return F.normalize((states * weight).sum(1) / weight.sum(1).clamp(min=1e-9), dim=-1)


class WhisperEncode(nn.Module):
    """Up to 30 s of 16 kHz audio -> log-mel spectrogram -> encoder states."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        filters = tf.WhisperFeatureExtractor().mel_filters
        self.register_buffer("filters", torch.from_numpy(filters).float().T.contiguous())
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, audio):
        audio = F.pad(audio, (0, 480_000 - audio.shape[-1]))
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        mel = (self.filters @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        mel = (torch.maximum(mel, mel.max() - 8.0) + 4.0) / 4.0
        return self.encoder(mel).last_hidden_state


class Fields(nn.Module):
    """Picks named fields out of a Hugging Face model's output."""

    def __init__(self, model, *fields, **options):
        super().__init__()
        self.model, self.fields, self.options = model, fields, options

    def forward(self, x):
        out = self.model(x, **self.options)
        picked = tuple(getattr(out, field) for field in self.fields)
        return picked[0] if len(picked) == 1 else picked


class FlowWarp(nn.Module):
    """Warps a frame along an optical flow, as frame interpolators such as RIFE do."""

    def forward(self, frame, flow):
        height, width = frame.shape[-2:]
        ys, xs = torch.meshgrid(
            torch.linspace(-1, 1, height, device=frame.device),
            torch.linspace(-1, 1, width, device=frame.device),
            indexing="ij",
        )
        grid = torch.stack([xs + flow[:, 0] * 2 / (width - 1), ys + flow[:, 1] * 2 / (height - 1)], -1)
        return F.grid_sample(frame, grid.to(frame.dtype), padding_mode="border", align_corners=True)


def _minilm(batch, pretrained):
    config = tf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    encoder = _model(tf.BertModel, config, "minilm", pretrained, attn_implementation="eager")
    mask = torch.ones(batch, 128, dtype=torch.int64)
    mask[:, 100:] = 0
    return SentenceEmbedder(encoder), (torch.randint(1000, 30000, (batch, 128)), mask)


def _whisper_encode(batch, pretrained):
    encoder = _model(tf.WhisperModel, tf.WhisperConfig(), "whisper_encode", pretrained).encoder
    return WhisperEncode(encoder), (0.1 * torch.randn(batch, 480_000),)


def with_batch_statistics(model, images):
    """Fresh batch norms let activations vanish or explode; one pass sets their statistics."""
    for layer in model.modules():
        if isinstance(layer, (nn.BatchNorm2d, nn.BatchNorm3d)):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    return model


def _resnet50(batch, pretrained):
    model = _model(tf.ResNetForImageClassification, tf.ResNetConfig(num_labels=1000), "resnet50", pretrained)
    if not pretrained:
        with_batch_statistics(model, torch.randn(4, 3, 224, 224))
    return Fields(model, "logits"), (torch.randn(batch, 3, 224, 224),)


def _mobilenet_v2(batch, pretrained):
    model = tf.MobileNetV2ForImageClassification(tf.MobileNetV2Config(num_labels=1000, tf_padding=False))
    with_batch_statistics(model, torch.randn(4, 3, 224, 224))
    return Fields(model, "logits"), (torch.randn(batch, 3, 224, 224),)


def _vit_base(batch, pretrained):
    model = _model(tf.ViTForImageClassification, tf.ViTConfig(num_labels=1000), "vit_base", pretrained)
    return Fields(model, "logits"), (torch.randn(batch, 3, 224, 224),)


def _rf_detr(batch, pretrained):
    stages = ["stage3", "stage6", "stage9", "stage12"]
    backbone = tf.RfDetrDinov2Config(
        hidden_size=384, num_attention_heads=6, patch_size=16, image_size=384, num_windows=2, out_features=stages
    )
    model = tf.RfDetrForObjectDetection(tf.RfDetrConfig(backbone_config=backbone, num_labels=91))
    with torch.no_grad():  # The default init zeroes some layers and ties the scores that top-k ranks.
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return Fields(model, "logits", "pred_boxes"), (torch.randn(batch, 3, 384, 384),)


def _rife_warp(batch, pretrained):
    return FlowWarp(), (torch.rand(batch, 3, 1080, 1920), 8 * torch.randn(batch, 2, 1080, 1920))


def _smollm2_prefill(batch, pretrained):
    config = tf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    model = _model(tf.LlamaForCausalLM, config, "smollm2_prefill", pretrained)
    return Fields(model, "logits", use_cache=False, logits_to_keep=1), (torch.randint(0, 49152, (batch, 128)),)


def _bert_base(batch, pretrained):
    model = _model(tf.BertModel, tf.BertConfig(), "bert_base", pretrained)
    return Fields(model, "last_hidden_state"), (torch.randint(1000, 30000, (batch, 128)),)


def _convnext_tiny(batch, pretrained):
    config = tf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)  # The default all but mutes each block.
    return Fields(tf.ConvNextForImageClassification(config), "logits"), (torch.randn(batch, 3, 224, 224),)


MODELS = {
    "minilm": _minilm,
    "whisper_encode": _whisper_encode,
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "vit_base": _vit_base,
    "rf_detr": _rf_detr,
    "rife_warp": _rife_warp,
    "smollm2_prefill": _smollm2_prefill,
}


# Kept apart to show that what was tuned on MODELS carries over.
HELD_OUT = {"bert_base": _bert_base, "convnext_tiny": _convnext_tiny}

# Models whose results are ranked by a top-k of near-ties, which rounding reorders.
RANKED = {"rf_detr"}


def build(name, batch=1, pretrained=False):
    torch.manual_seed(0)
    module, inputs = (MODELS | HELD_OUT)[name](batch, pretrained)
    return module.eval().requires_grad_(False), inputs
