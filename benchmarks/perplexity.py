"""What quantizing costs a language model in perplexity, and saves in file size.

    python -m benchmarks.perplexity [--model NAME] [--text FILE] [--tokens 3072]

Every figure comes from a compiled program on the local device. The default text is Python's language reference.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn

import pumice

WINDOW = 256


class Losses(nn.Module):
    """The negative log-likelihood of each token after the first."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.model(tokens, use_cache=False).logits[0, :-1]
        losses: torch.Tensor = -logits.log_softmax(-1).gather(1, tokens[0, 1:, None])
        return losses


def default_text() -> str:
    paragraphs = (" ".join(x.split()) for name in sorted(topics) for x in topics[name].split("\n\n"))
    return "\n\n".join(x for x in paragraphs if len(x) > 300 and not re.search(r"::=|>>>|[|{}]|--", x))


def perplexity(run: Callable[[torch.Tensor], torch.Tensor], windows: torch.Tensor) -> float:
    return math.exp(torch.cat([run(window[None]) for window in windows]).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    parser.add_argument("--quantize", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8") if args.text else default_text()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text[: 20 * args.tokens]).input_ids[: args.tokens]
    if len(tokens) < WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, and at least {WINDOW} are needed")
    windows = torch.tensor(tokens[: len(tokens) // WINDOW * WINDOW]).view(-1, WINDOW)
    module = Losses(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)).eval()
    exported = torch.export.export(module, (windows[:1],))
    reference, full_size = perplexity(module, windows), sum(x.nbytes for x in module.parameters())

    print(f"{windows.numel()} tokens\n\n| weights | perplexity | rise | file, of the fp32 weights |\n|---|---|---|---|")
    print(f"| PyTorch fp32 | {reference:.3f} | | |", flush=True)
    for quantize in args.quantize:
        with pumice.compile(exported, quantize=quantize, precision=args.precision, fallback="error") as program:
            with tempfile.TemporaryDirectory() as folder:
                program.save(path := Path(folder) / "model.pumice")
                share = path.stat().st_size / full_size
            found = perplexity(program, windows)
        print(f"| {quantize} | {found:.3f} | {found / reference - 1:.1%} | {share:.3f} |", flush=True)


if __name__ == "__main__":
    main()
