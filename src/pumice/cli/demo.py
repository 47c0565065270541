"""`pumice demo`: sentence similarities from all-MiniLM-L6-v2, or else from a small built-in model."""

import time
import warnings
import zlib
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.cli.text import show, table
from pumice.cli.timing import time_calls
from pumice.diagnostics.compare import compare, tolerance_for
from pumice.errors import InputError, PumiceError
from pumice.vulkan import open_device

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "The cat sleeps on the warm sofa.",
    "A kitten is napping on the couch.",
    "Lava cools into a light, porous rock.",
    "Pumice is a volcanic stone that floats.",
)
_MOST_TOKENS = 256
_BUILT_IN_WORDS = 4096


class Embedder(nn.Module):
    """Token states averaged under the mask, scaled to unit length."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states, weight = self.encoder(ids, mask)[0], mask[..., None].float()
        return F.normalize((states * weight).sum(1) / weight.sum(1), dim=-1)


class BuiltIn(nn.Module):
    """Two untrained transformer layers, so sentences are alike only as far as they share words."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_BUILT_IN_WORDS, 128)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(2))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        states = self.words(ids)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=mask == 0)
        return (states,)


def _hub_answers() -> bool:
    """Asks once. A download would try again for half a minute."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"))
    except Exception:
        return False
    return True


def _published(sentences: list[str]) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    offline = not _hub_answers()
    encoder = transformers.AutoModel.from_pretrained(MODEL, local_files_only=offline)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
    tokens = tokenizer(sentences, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
    return encoder, tokens["input_ids"], tokens["attention_mask"]


def _built_in(sentences: list[str]) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    words = (sentence.lower().replace(".", " ").split()[:_MOST_TOKENS] or [""] for sentence in sentences)
    rows = [torch.tensor([1 + zlib.crc32(word.encode()) % (_BUILT_IN_WORDS - 1) for word in row]) for row in words]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return BuiltIn(), ids, (ids != 0).long()


def _model(sentences: list[str]) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    show(f"Loading {MODEL} ...")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _published(sentences)
    except ImportError:
        reason = "It needs the transformers package (pip install transformers)"
    except Exception as error:  # The hub's client has many ways to say that there is no network.
        reason = f"It could not be downloaded, probably for want of a network ({type(error).__name__})"
    show(f"{reason}. Using a built-in, untrained model instead.")
    return _built_in(sentences)


@torch.no_grad()
def run_demo(sentences: list[str], precision: Literal["fp32", "fp16", "bf16"], selector: str | None) -> None:
    if not all(sentence.strip() for sentence in sentences):
        raise InputError('A sentence is empty. Put each in quotes: pumice demo "A cat." "A dog."')
    device = open_device(selector)  # Before a download, which a machine without Vulkan would make in vain.
    encoder, *inputs = _model(sentences)
    model = Embedder(encoder).eval()
    show(f"Compiling for {device.name} ...")
    start = time.perf_counter()
    program = pumice.compile(model, tuple(inputs), precision=precision, device=device.adapter.index)
    seconds, report = time.perf_counter() - start, program.report()
    embeddings = program(*inputs)
    difference = compare(embeddings, model(*inputs), tolerance_for(precision))
    numbers = [str(number + 1) for number in range(len(sentences))]
    rows = zip(numbers, sentences, (embeddings @ embeddings.T).tolist(), strict=True)
    show(
        "",
        table(("", "similarity of", *numbers), [(n, text, *(f"{x:.2f}" for x in row)) for n, text, row in rows]),
        "",
        f"Device:   {device.name} ({device.adapter.kind}), {precision}",
        f"Program:  {report.dispatches} dispatches, {len(report.host_ops)} host operators, compiled in {seconds:.0f} s",
        f"Error:    {difference.max_abs:.1e} at most, against PyTorch",
        f"Latency:  {time_calls(lambda: program(*inputs), seconds=1).median_ms:.2f} ms, from host to host",
    )
    if difference.fault:
        raise PumiceError(f"The result {difference.fault}. Please run `pumice selftest` and report what it prints.")
