"""Searches the lines of a text file by meaning, with all-MiniLM-L6-v2.

One program, compiled once, takes batches of any size and length.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import pumice

BATCH = 32


class MeanPooled(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return F.normalize((states * mask[..., None]).sum(1), dim=-1)


class Embedder:
    def __init__(self, name, **options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = MeanPooled(transformers.AutoModel.from_pretrained(name, dtype=torch.float32)).eval()
        self.longest = min(self.tokenizer.model_max_length, self.model.encoder.config.max_position_embeddings)
        sizes = {0: Dim("batch", max=BATCH), 1: Dim("length", max=self.longest)}
        example = self.tokenize(["An example.", "Another, which is there only for its shape."])
        self.program = pumice.compile(self.model, example, dynamic_shapes=(sizes, sizes), **options)

    def tokenize(self, texts):
        batch = self.tokenizer(texts, padding=True, truncation=True, max_length=self.longest, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def __call__(self, texts):
        """A unit vector for each text. Texts of like length share a batch, so that little of it is padding."""
        order = torch.tensor([len(text) for text in texts]).argsort()
        vectors = [self.program(*self.tokenize([texts[i] for i in batch])) for batch in order.split(BATCH)]
        return torch.cat(vectors)[order.argsort()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text, with a passage on each line")
    parser.add_argument("queries", nargs="*", help="by default, the lines of standard input")
    parser.add_argument("--top", type=int, default=3, help="how many lines to show for each query")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    args = parser.parse_args(arguments)
    try:
        text = args.file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.file} as UTF-8 text: {error}")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        sys.exit(f"{args.file} has no text to search.")

    embed = Embedder(args.model, precision=args.precision)
    passages = embed([line for _, line in lines])
    for query in args.queries or filter(None, map(str.strip, sys.stdin)):
        print(query)
        scores = passages @ embed([query])[0]
        for i in scores.argsort(descending=True)[: args.top]:
            number, line = lines[i]
            print(f"  {scores[i]:5.2f}  line {number}: {line}", flush=True)


if __name__ == "__main__":
    main()
