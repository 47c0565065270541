"""What is compiled: the self-test, the zoo, and shapes that strain a thread's registers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

from pumice.diagnostics.cases import CASES, Case
from pumice.frontend.constants.deferred import Deferred
from pumice.weights.formats import FORMATS, decoded
from pumice.weights.recipes import filled


def _in_both_precisions(makers: dict[str, Callable[[], tuple[Any, ...]]], **options: Any) -> Iterator[tuple[str, Case]]:
    for name, make in makers.items():
        yield name, Case(make, options)
        yield f"{name}, fp16", Case(make, options | {"precision": "fp16"})


class _Block(nn.Module):
    """A gated layer between a norm and a residual."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm(x)
        result: torch.Tensor = x + self.down(F.silu(self.gate(y)) * self.up(y))
        return result


class _Decoder(nn.Module):
    """Grouped heads with rotary embeddings and capped scores, between their projections."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.size, width = size, heads * size
        self.projections = nn.ModuleList(nn.Linear(width, width // share) for share in (1, 4, 4))
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(2, (-1, self.size)).transpose(1, 2) for layer in self.projections)
        q, k = (y * angles.cos() + y.roll(self.size // 2, -1) * angles.sin() for y in (q, k))
        k, v = (y.repeat_interleave(4, 1) for y in (k, v))
        places = torch.arange(x.shape[1])
        scores = (30 * torch.tanh(q @ k.mT / 30)).masked_fill(places > places[:, None], -torch.inf)
        result: torch.Tensor = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return result


def _decoder(heads: int, size: int) -> tuple[Any, ...]:
    return _Decoder(heads, size), randn(1, 300, heads * size), randn(300, size)


def _mlp() -> tuple[Any, ...]:
    return nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)), randn(512, 768)


def _block(rows: int) -> tuple[Any, ...]:
    return _Block(1024, 2816), randn(rows, 1024)


def _in_blocks(name: str, rows: int) -> tuple[Any, ...]:
    with torch.device("meta"):
        block = _Block(4096, 14336)
    block.norm = nn.RMSNorm(4096)
    for byte, layer in enumerate((block.gate, block.up, block.down)):
        shape = layer.out_features, layer.in_features // FORMATS[name].weights * FORMATS[name].bytes
        weight = decoded(filled(shape, byte, torch.uint8), name, torch.float32)
        layer.weight = nn.Parameter(Deferred(weight, {}), requires_grad=False)
    return block, randn(rows, 4096)


def _long_epilogue(x: torch.Tensor, w: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Any:
    y = F.gelu(x @ w.T + a[0]) * b.sigmoid() + c
    return y, (y * a).tanh()


def _convolution(channels: tuple[int, int], side: int, *window: Any, **options: Any) -> tuple[Any, ...]:
    return nn.Sequential(nn.Conv2d(*channels, *window, **options), nn.SiLU()), randn(1, channels[0], side, side)


def _depthwise_after_a_product() -> tuple[Any, ...]:
    layers = nn.Conv2d(32, 96, 1), nn.Conv2d(96, 96, 7, 1, 3, groups=96), nn.Conv2d(96, 32, 1)
    return nn.Sequential(*layers), randn(1, 32, 56, 56)


def _norms_around_a_convolution(channels: int, side: int, window: int) -> tuple[Any, ...]:
    first, second = (nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU()) for _ in range(2))
    middle = nn.Conv2d(channels, channels, window, padding="same")
    layers = nn.Conv2d(8, channels, 1), first, middle, second, nn.Conv2d(channels, 8, 3)
    return nn.Sequential(*layers), randn(1, 8, side, side)


def _summed_by_index(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return rows.new_zeros(9000, rows.shape[1]).index_add(0, index, rows)


def _attention(heads: int, queries: int, keys: int, size: int, mask: str = "") -> tuple[Any, ...]:
    masks = {"masked": [randn(queries, keys) < 1], "biased": [randn(heads, queries, keys)]}.get(mask, [])
    attend = partial(F.scaled_dot_product_attention, is_causal=mask == "causal")
    return attend, randn(1, heads, queries, size), *randn(2, 1, heads, keys, size), *masks


_ATTENTIONS = (
    (12, 1500, 1500, 64),
    (12, 197, 197, 64),
    (8, 4096, 4096, 40),
    (8, 1024, 77, 80),
    (16, 197, 197, 96, "biased"),
    (32, 512, 512, 128, "causal"),
    (12, 128, 128, 32, "masked"),
    (8, 512, 512, 256, "causal"),
    (12, 197, 197, 512, "masked"),
    (4, 5, 333, 128, "masked"),
    (1, 49, 4096, 128, "masked"),
    (3, 7, 9, 17),
    (32, 1, 4096, 128, "masked"),
    (9, 1, 512, 64, "masked"),
    (6, 1, 1500, 80),
)
_SHARED_KEYS = partial(F.scaled_dot_product_attention, enable_gqa=True)
_SHAPES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "MLP": _mlp,
    "gated block": partial(_block, 128),
    "gated block for one token": partial(_block, 1),
    "large product": lambda: (torch.mm, randn(2048, 2048), randn(2048, 2048)),
    "odd product": lambda: (F.linear, randn(1001, 777), randn(1003, 777), randn(1003)),
    "tiny product": lambda: (F.linear, randn(9, 5), randn(17, 5)),
    "transposed batches": lambda: (lambda a, b: a.mT @ b, randn(24, 200, 196), randn(24, 200, 64)),
    "long epilogue": lambda: (_long_epilogue, randn(1024, 256), randn(1024, 256), *randn(3, 1024, 1024)),
    "3 x 3 convolution": partial(_convolution, (128, 128), 56, 3, 1, 1),
    "7 x 7 convolution": partial(_convolution, (3, 64), 224, 7, 2, 3),
    "odd convolution": partial(_convolution, (37, 51), 45, 5, 1, 2, dilation=2),
    "7 x 7 depthwise convolution": partial(_convolution, (96, 96), 56, 7, 1, 3, groups=96),
    "depthwise convolution, channels last": _depthwise_after_a_product,
    "transposed convolution": lambda: (nn.ConvTranspose2d(128, 64, 4, 2, 1), randn(1, 128, 32, 32)),
    "grouped convolution": partial(_convolution, (256, 256), 28, 3, 2, 1, groups=32),
    "narrow groups": lambda: (nn.Conv2d(192, 192, 7, padding=3, groups=32), randn(8, 192, 99, 99)),
    "3-d convolution": lambda: (nn.Conv3d(16, 32, 3, padding=1), randn(1, 16, 16, 32, 32)),
    "1-d convolution": lambda: (nn.Sequential(nn.Conv1d(80, 384, 3, 1, 1), nn.Mish()), randn(1, 80, 3000)),
    "decoder 128": partial(_decoder, 8, 128),
    "attention of heads that share keys": lambda: (_SHARED_KEYS, randn(1, 32, 1, 128), *randn(2, 1, 8, 4096, 128)),
    "wide norm": lambda: (nn.LayerNorm(4096), randn(512, 4096)),
    "group norm": lambda: (nn.GroupNorm(32, 320), randn(1, 320, 64, 64)),
    "norms around a wide convolution": partial(_norms_around_a_convolution, 512, 64, 3),
    "norms around a narrow convolution": partial(_norms_around_a_convolution, 64, 256, 5),
    "long softmax": lambda: (nn.Softmax(-1), randn(64, 50257)),
    "sort of a vocabulary": lambda: (partial(torch.sort, stable=True), randn(8, 50257)),
    "sums by index": lambda: (_summed_by_index, randn(50_000, 64), torch.randint(9000, (50_000,))),
    "stack of LSTMs": lambda: (nn.LSTM(80, 264, 2), randn(20, 8, 80)),
    "wide LSTM, both ways": lambda: (nn.LSTM(80, 1024, bidirectional=True), randn(20, 16, 80)),
    "column statistics": lambda: (partial(torch.var_mean, dim=0), randn(4096, 1000)),
    **{f"attention {' '.join(map(str, sizes))}": partial(_attention, *sizes) for sizes in _ATTENTIONS},
}


def shapes() -> dict[str, Case]:
    quantized = {
        f"{name}, {bits}": Case(_SHAPES[name], {"precision": "fp16", "quantize": bits})
        for name in ("MLP", "gated block", "gated block for one token")
        for bits in ("int8", "int4")
    }
    for name, count in itertools.product(("Q4_K", "Q6_K", "IQ4_XS"), (1, 8, 512)):
        quantized.update(_in_both_precisions({f"{name} blocks for {count}": partial(_in_blocks, name, count)}))
    rows, side = Dim("rows", max=4096), Dim("side", min=8, max=512)
    dynamic = {
        "dynamic decoder 64": (partial(_decoder, 12, 64), ({1: rows}, {0: rows})),
        "dynamic convolution": (partial(_convolution, (64, 96), 40, 3, 1, 1), ({2: side, 3: side},)),
    }
    cases = dict(_in_both_precisions(_SHAPES)) | quantized
    for name, (make, sizes) in dynamic.items():
        cases.update(_in_both_precisions({name: make}, dynamic_shapes=(sizes,)))
    return cases


def zoo() -> dict[str, Case]:
    from benchmarks import zoo

    def make(name: str) -> tuple[Any, ...]:
        model, inputs = zoo.build(name)  # type: ignore[no-untyped-call]
        return model, *inputs

    return dict(_in_both_precisions({name: partial(make, name) for name in zoo.MODELS | zoo.HELD_OUT}))


def short() -> dict[str, Case]:
    """The largest tiles of each template, which are the first to spill."""
    names = ("MLP", "MLP, fp16", "3 x 3 convolution, fp16", "attention 32 512 512 128 causal")
    return {name: shapes()[name] for name in (*names, f"{names[-1]}, fp16")}


SUITES: dict[str, Callable[[], dict[str, Case]]] = {
    "short": short,
    "selftest": CASES.copy,
    "shapes": shapes,
    "zoo": zoo,
}
