"""A small Llama on the device, which several files of tests share."""

import functools

import torch

from pumice.integrations.transformers.model import generative
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.options import Options
from tests.integrations.checkpoints import tiny

VOCABULARY = 8300  # Enough for both rounds of a shortlist, and a multiple of neither's groups.
CONTEXT = 320
IDS = torch.tensor([[5, 9, 33, 7, 12, 50, 3], [0, 0, 0, 8, 21, 4, 77], [0, 3, 3, 8, 21, 4, 7]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
SINGLE = {name: x[:1] for name, x in BATCH.items()}


def on_device(model, **options):
    return generative(Pretrained(model, Options(fallback="error", **options)))


@functools.cache
def llama():
    """The library's model, and ours."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tiny("llama", vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, hidden_size=32, head_dim=8)
    return model, on_device(model)


def assert_generates_alike(model, ours, **arguments):
    want = model.generate(**arguments)
    assert ours.generate(**arguments).tolist() == want.tolist()
    return want
