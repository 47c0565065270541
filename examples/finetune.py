"""Teaches SmolLM2-135M the text of a file, with LoRA, and saves the adapter."""

import argparse
import sys
from pathlib import Path

import peft
import torch
import transformers
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import pumice


def next_token_loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return number


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("-o", "--output", type=Path, default=Path("adapter"), help="a folder, for peft to load")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=256, help="the tokens in each sample")
    parser.add_argument("--rate", type=float, default=1e-3, help="the highest learning rate")
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp16")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="for the weights that are not trained")
    args = parser.parse_args(arguments)
    try:
        text = args.file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.file} as UTF-8 text: {error}")
    if not text.strip():
        sys.exit(f"{args.file} has no text to learn.")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if (length := min(args.length, len(tokens))) < 2:
        sys.exit("A sample needs two tokens or more: one to read, and one to predict.")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {args.output}: {error}")
    samples = tokens.unfold(0, length, 1)

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW(model.parameters(), args.rate)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, args.steps // 20, args.steps)

    def draw():
        return samples[torch.randint(len(samples), (args.batch,))]

    options = {"precision": args.precision, "quantize": args.quantize, "max_grad_norm": 1.0}
    step, losses = pumice.trainer(model, next_token_loss, optimizer, (draw(),), **options), []
    with Progress(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task("Training", total=args.steps)
        try:
            for _ in range(args.steps):
                losses.append(step(draw()).item())
                schedule.step()
                bar.update(task, advance=1, description=f"Loss {losses[-1]:.3f}")
        except KeyboardInterrupt:  # What has been learned so far is kept.
            bar.stop()
    step.sync()
    model.save_pretrained(args.output)
    if step.skipped:
        print(f"{step.skipped} of the steps overflowed, and were skipped. A few do while fp16 finds its loss scale.")
    if losses:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The adapter is in {args.output}.")


if __name__ == "__main__":
    main()
