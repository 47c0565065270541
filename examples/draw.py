"""Draws an image from a description, with Stable Diffusion or any other pipeline of diffusers.

`pumice.optimize` is the only line that is about the GPU.
"""

import argparse
import sys
import time
from pathlib import Path

import diffusers
import torch
from PIL import Image

import pumice


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--output", "-o", type=Path, default=Path("image.png"))
    parser.add_argument("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5")
    parser.add_argument("--image", type=Path, help="a picture to start from")
    parser.add_argument("--lora", help="a file, a folder or a name on the Hub; it needs the package peft")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="by default, the model's own")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], help="by default, the fastest that is sound")
    parser.add_argument("--report", action="store_true", help="show where each part ran")
    args = parser.parse_args(arguments)
    if not args.output.parent.is_dir() or args.output.suffix.lower() not in Image.registered_extensions():
        sys.exit(f"Cannot write {args.output}. Name a file such as image.png, in a folder that exists.")

    settings = {"num_inference_steps": args.steps, "generator": torch.Generator().manual_seed(args.seed)}
    kind = diffusers.AutoPipelineForImage2Image if args.image else diffusers.AutoPipelineForText2Image
    try:
        if args.image:
            picture = Image.open(args.image).convert("RGB")
            settings["image"] = picture.resize(args.size or picture.size)
        elif args.size:
            settings["width"], settings["height"] = args.size
        pipe = pumice.optimize(kind.from_pretrained(args.model), precision=args.precision)
        if args.lora:
            pipe.load_lora_weights(args.lora)
        pipe.set_progress_bar_config(desc="Drawing", unit="step")
        started = time.perf_counter()
        image = pipe(args.prompt, **settings).images[0]  # The first call compiles each part, and shows that too.
    except (OSError, ValueError, pumice.PumiceError) as error:
        sys.exit(f"Cannot draw: {error}")
    image.save(args.output)
    print(f"Wrote {args.output}, {image.width} by {image.height}, in {time.perf_counter() - started:.1f} s.")
    if args.report:
        print(pumice.report(pipe))


if __name__ == "__main__":
    main()
