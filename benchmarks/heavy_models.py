"""Models that fill a GPU, where the zoo's mostly wait for dispatches. Weights are seeded, in published shapes."""

import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import varied_models
from benchmarks.zoo import Fields

_DRAWN = 1_000_003  # A prime, so that no two rows are alike.


class _RepeatingDraws(TorchDispatchMode):
    """Fills a large weight with copies of a million draws. A billion would take one core half a minute."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        draws = op in (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)
        if not draws or args[0].numel() <= _DRAWN or not args[0].is_contiguous():
            return op(*args, **kwargs or {})
        first, *others = args[0].view(-1).split(_DRAWN)
        op(first, *args[1:], **kwargs or {})
        for other in others:
            other.copy_(first[: len(other)])
        return args[0]


class Denoiser(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, latents, times, condition):
        return self.model(latents, times, condition).sample


class DenseBlock(nn.Module):
    """ESRGAN's: each layer reads all that came before it."""

    def __init__(self, width=64, growth=32):
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(width + growth * i, growth, 3, padding=1) for i in range(4))
        self.last = nn.Conv2d(width + growth * 4, width, 3, padding=1)

    def forward(self, x):
        features = (x,)
        for layer in self.growing:
            features += (F.leaky_relu(layer(torch.cat(features, 1)), 0.2),)
        return x + 0.2 * self.last(torch.cat(features, 1))


def _guided_step(model, condition):
    """Of an image of 512 by 512, with and without its condition."""
    return Denoiser(model), (torch.randn(2, 4, 64, 64), torch.full((2,), 500), condition)


def _sd_unet():
    from diffusers import UNet2DConditionModel

    return _guided_step(UNet2DConditionModel(sample_size=64, cross_attention_dim=768), torch.randn(2, 77, 768))


def _sd_vae():
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return decoder, (torch.randn(1, 4, 64, 64),)


def _dit():
    from diffusers import DiTTransformer2DModel

    return _guided_step(DiTTransformer2DModel(sample_size=64, out_channels=8), torch.tensor([207, 1000]))


def _upscaler():
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *(DenseBlock() for _ in range(12)))
    for _ in range(2):
        model.extend([nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)])
    return model.append(nn.Conv2d(64, 3, 3, padding=1)), (torch.rand(1, 3, 256, 256),)


def _whisper_medium():
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = tf.WhisperConfig(d_model=1024, encoder_ffn_dim=4096, encoder_layers=24, encoder_attention_heads=16)
    return Fields(WhisperEncoder(config), "last_hidden_state"), (torch.randn(1, 80, 3000),)


def _bert_batch():
    return Fields(tf.BertModel(tf.BertConfig()), "pooler_output"), (torch.randint(1000, 30000, (32, 512)),)


def _llama_prefill():
    """Llama 3.2 1B, on a prompt of 2,048 tokens."""
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = tf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    model = Fields(tf.LlamaForCausalLM(config), "logits", use_cache=False, logits_to_keep=1)
    return model, (torch.randint(0, config.vocab_size, (1, 2048)),)


MODELS = {
    "sd_unet": _sd_unet,
    "sd_vae": _sd_vae,
    "dit": _dit,
    "upscaler": _upscaler,
    "whisper_medium": _whisper_medium,
    "bert_batch": _bert_batch,
    "llama_prefill": _llama_prefill,
}


def build(name):
    torch.manual_seed(0)
    with _RepeatingDraws():
        module, inputs = (MODELS | varied_models.MODELS)[name]()
    return module.eval().requires_grad_(False), inputs
