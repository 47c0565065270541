"""What quantize="int4" adds to the time that an 8B Llama takes to become ready, and how large its weights come out.

    python -m benchmarks.quantizing [--layers 32] [--no-baseline]

The model has Llama 3.1 8B's shape, with seeded bfloat16 weights, no two tensors alike. It is exported once, and each
compilation starts from an empty cache and ends with a first call. All 32 layers take 16 GB of memory.
"""

import argparse
import os
import tempfile
import time

import torch
import transformers
from torch import nn

import pumice

LAYERS, SECONDS, GIGABYTES = 32, 30, 5.5
NOISE = 1 << 24


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens, use_cache=False).logits
        return logits


def llama(layers: int, shrink: int) -> nn.Module:
    """Drawing every weight would take minutes, so they are runs of one stretch of noise, each from another place."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**{name: size // shrink for name, size in sizes.items()}, **heads)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    torch.manual_seed(0)
    noise = (torch.randn(2 * NOISE) * 0.02).bfloat16()
    for weight in model.parameters():
        for run in weight.view(-1).split(NOISE):
            run.copy_(noise[int(torch.randint(NOISE, ())) :][: len(run)])
        if weight.dim() == 1:
            weight.add_(1)
    return Logits(model).eval()


def ready(exported: torch.export.ExportedProgram, tokens: torch.Tensor, **options: str) -> tuple[float, float]:
    """The seconds, and the gigabytes of weights."""
    with tempfile.TemporaryDirectory() as os.environ["PUMICE_CACHE_DIR"]:
        start = time.perf_counter()
        with pumice.compile(exported, fallback="error", precision="fp16", **options) as program:
            assert program(tokens).isfinite().all()
            found = time.perf_counter() - start, program.report().weight_bytes / 1e9
    print(f"| {options.get('quantize', 'fp16')} | {found[0]:.1f} | {found[1]:.2f} |", flush=True)
    return found


@torch.no_grad()
def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--shrink", type=int, default=1, help="divides every width, to try it on a small machine")
    parser.add_argument("--no-baseline", action="store_true", help="leaves out the compilation without quantizing")
    args = parser.parse_args()

    tokens = torch.tensor([[1]])
    exported = torch.export.export(llama(args.layers, args.shrink), (tokens,))
    print("| weights | seconds until ready | GB |\n| --- | --- | --- |", flush=True)
    seconds, gigabytes = ready(exported, tokens, quantize="int4")
    if args.no_baseline:
        return gigabytes > GIGABYTES
    added = seconds - ready(exported, tokens)[0]
    print(f"\nQuantizing adds {added:.1f} s.")
    return added > SECONDS or gigabytes > GIGABYTES


if __name__ == "__main__":
    raise SystemExit(main())
