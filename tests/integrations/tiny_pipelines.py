"""Pipelines of `diffusers` with a few thousand seeded weights."""

import string

import diffusers
import torch
import transformers


def tokenizer(length=8):
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = {word: number for number, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=length)


def text_encoder(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=1, max_position_embeddings=8, **sizes, **tokens))


def vae(**options):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        sample_size=16,
        **options,
    )


def unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **{"cross_attention_dim": 16, **options},
    )


def _stable_diffusion():
    return {
        "vae": vae(),
        "text_encoder": text_encoder(),
        "tokenizer": tokenizer(),
        "unet": unet(),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }


def _picture():
    return torch.linspace(0, 1, 3 * 16 * 16).reshape(1, 3, 16, 16)


def text_to_image():
    return diffusers.StableDiffusionPipeline(**_stable_diffusion()), {"prompt": "a rock"}


def image_to_image():
    return diffusers.StableDiffusionImg2ImgPipeline(**_stable_diffusion()), {"prompt": "a rock", "image": _picture()}


def controlnet():
    parts = _stable_diffusion()
    control = diffusers.ControlNetModel.from_unet(parts["unet"], conditioning_embedding_out_channels=(8, 8))
    for weight in control.parameters():  # Some start as zeros, which would hide all the rest.
        weight.data += 0.1 * torch.randn_like(weight)
    pipe = diffusers.StableDiffusionControlNetPipeline(controlnet=control, **parts)
    return pipe, {"prompt": "a rock", "image": _picture(), "control_guidance_end": 0.5}


def xl():
    extra = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "cross_attention_dim": 32}
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=vae(),
        text_encoder=text_encoder(),
        text_encoder_2=text_encoder(transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=unet(projection_class_embeddings_input_dim=40, **extra),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )
    return pipe, {"prompt": "a rock"}


def dit():
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, out_channels=8, num_layers=1, sample_size=8
    )
    return diffusers.DiTPipeline(transformer, vae(), diffusers.DDIMScheduler()), {"class_labels": [7]}


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4),
    )
    config = transformers.T5Config(vocab_size=54, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae(latent_channels=1, use_quant_conv=False, use_post_quant_conv=False, shift_factor=0.1),
        text_encoder=text_encoder(),
        tokenizer=tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(config),
        tokenizer_2=tokenizer(),
        transformer=transformer,
    )
    return pipe, {"prompt": "a rock", "height": 16, "width": 16, "max_sequence_length": 8}


def build(make):
    """A pipeline, and a function that draws with it or with its like."""
    torch.manual_seed(0)
    pipe, arguments = make()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()

    def draw(pipe, **more):
        pipe.set_progress_bar_config(disable=True)
        settings = {"num_inference_steps": 2, "output_type": "np", "generator": torch.Generator().manual_seed(1)}
        return torch.from_numpy(pipe(**{**arguments, **settings, **more}).images)

    return pipe, draw
