"""Stable Diffusion 1.5 under `pumice.optimize`, beside stock diffusers on CUDA in fp16.

  python -m benchmarks.diffusion
  python -m benchmarks.diffusion --tiny      # only shows that it works

The weights are seeded, so nothing is downloaded. The first image is timed from `optimize` on, in two new processes:
with empty caches, and with those that this left. The second then times whole images, and so does stock diffusers.
"""

import argparse
import math
import multiprocessing
import os
import string
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor


def _seeded(make):
    """PyTorch's own initialisation would take one core many seconds."""
    import torch

    def fill(numbered):
        seed, (name, weight) = numbered
        bound = 1 / math.sqrt(weight[0].numel()) if weight.dim() > 1 else 0.05
        weight.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
        weight += weight.dim() == 1 and name.endswith("weight")  # The scale of a norm.

    with torch.device("meta"):
        model = make()
    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, enumerate(model.to_empty(device="cpu").state_dict().items())))
    return model.eval()


def build(tiny=False):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    width, depth = (32, 1) if tiny else (768, 12)
    text = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=depth,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = {"sample_size": 64, "cross_attention_dim": width}
    channels, layers = ((32,), 1) if tiny else ((128, 256, 512, 512), 2)
    if tiny:
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
        unet |= {"sample_size": 8, "block_out_channels": channels, **blocks}
    vae = {
        "block_out_channels": channels,
        "layers_per_block": layers,
        "down_block_types": ("DownEncoderBlock2D",) * len(channels),
        "up_block_types": ("UpDecoderBlock2D",) * len(channels),
    }
    words = ["<|startoftext|>", "<|endoftext|>", *(x + end for x in string.ascii_lowercase for end in ("", "</w>"))]
    pipe = diffusers.StableDiffusionPipeline(
        vae=_seeded(lambda: diffusers.AutoencoderKL(**vae)),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer({x: n for n, x in enumerate(words)}, [], model_max_length=77),
        unet=_seeded(lambda: diffusers.UNet2DConditionModel(**unet)),
        scheduler=diffusers.DDIMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, steps):
    """From the prompt to pixels on the host, with guidance. The noise is the same on any device."""
    import torch

    side = pipe.unet.config.sample_size
    noise = torch.randn(1, 4, side, side, generator=torch.Generator().manual_seed(0)).to(pipe.unet.dtype)
    return pipe("a floating rock", num_inference_steps=steps, latents=noise, output_type="np").images


def measure(options, start):
    """Given an event to wait for, it is the second process."""
    import torch

    import pumice
    from benchmarks.measure import latency

    pipe = build(options.tiny)
    if start:
        start.wait()
    began = time.perf_counter()
    image = draw(pumice.optimize(pipe), options.steps)
    print(f"first image, {'warm' if start else 'empty'} caches: {time.perf_counter() - began:.1f} s", flush=True)
    if not start:
        return
    print(pumice.report(pipe), end="\n\n")
    ours = latency(draw, (pipe, options.steps), runs=5)
    print(f"Pumice: {ours:.0f} ms an image", flush=True)
    if torch.cuda.is_available():
        stock = build(options.tiny).to("cuda", torch.float16)
        error = abs(draw(stock, options.steps) - image)
        theirs = latency(draw, (stock, options.steps), runs=5, seconds=4)
        ours = latency(draw, (pipe, options.steps), runs=5)
        print(f"diffusers on CUDA in fp16: {theirs:.0f} ms")
        print(f"Pumice beside that CUDA context: {ours:.0f} ms, or {ours / theirs:.2f} of the time")
        print(f"pixels, from 0 to 1, differ by {error.mean():.4f} on average and {error.max():.3f} at most")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tiny", action="store_true", help="a model of a few layers")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as os.environ["PUMICE_CACHE_DIR"]:
        start = context.Event()
        cold, warm = (context.Process(target=measure, args=(options, event)) for event in (None, start))
        cold.start()
        warm.start()  # It builds its model meanwhile.
        cold.join()
        start.set()
        warm.join()
    return bool(cold.exitcode or warm.exitcode)


if __name__ == "__main__":
    sys.exit(main())
