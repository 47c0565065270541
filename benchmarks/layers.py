"""Single layers of drawn shapes and layouts. A seed and a number decide each, whichever process draws it."""

import math
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

_CHANNELS = (3, 8, 16, 24, 32, 48, 64, 80, 96, 100, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
_LENGTHS = (8, 17, 49, 64, 77, 128, 197, 256, 384, 500, 768, 1000, 1024, 1500, 2048, 3072, 4096, 11008, 32000)
_MOST_ELEMENTS, _MOST_FLOPS = 1 << 25, 2e11
_FEWEST_ELEMENTS = 1 << 19


class Layer(nn.Module):
    """With `channels_last`, the first input and the result have their second axis last in memory."""

    def __init__(self, text, function, *inputs, channels_last=False, flops=0):
        super().__init__()
        self.function, self.channels_last, self.flops = function, channels_last, flops
        self.makers = [partial(torch.randn, x, dtype=torch.half) if isinstance(x, tuple) else x for x in inputs]
        self.shapes = [x for x in inputs if isinstance(x, tuple)]
        self.text = (
            f"{text} of {' '.join('x'.join(map(str, x)) for x in self.shapes)}{', channels last' * channels_last}"
        )

    def example(self):
        first, *others = (make() for make in self.makers)
        return (first.movedim(1, -1).contiguous() if self.channels_last else first), *others

    def forward(self, x, *others):
        if not self.channels_last:
            return self.function(x, *others)
        return self.function(x.movedim(-1, 1), *others).movedim(1, -1).contiguous()


def _image(pick, rank, channels=None):
    sides = {1: (300, 1500, 3000, 16000, 65536), 2: (7, 14, 28, 33, 56, 64, 100, 128, 224, 512), 3: (8, 14, 32, 56)}
    return pick((1, 1, 2, 8, 32)), channels or pick(_CHANNELS), *(pick(sides[rank]),) * rank


def _product(pick):
    batch, (m, n, k) = pick((1, 1, 1, 4, 24, 192)), (pick(_LENGTHS) for _ in range(3))
    flops = 2 * batch * m * n * k
    if batch * m * n > _MOST_ELEMENTS or n * k > _MOST_ELEMENTS:
        return None
    if batch == 1 and pick((True, False)):
        return Layer(f"linear to {n}", partial(nn.Linear, k, n), (m, k), flops=flops)
    left, right = pick((True, False)), pick((True, False))
    shapes = (batch, k, m) if left else (batch, m, k), (batch, n, k) if right else (batch, k, n)
    text = f"a{'.mT' * left} @ b{'.mT' * right}"
    return Layer(text, lambda a, b: (a.mT if left else a) @ (b.mT if right else b), *shapes, flops=flops)


def _convolution(pick):
    rank, transposed = pick((1, 2, 2, 2, 3)), pick((False, False, False, True))
    shape, kernel, stride = _image(pick, rank), pick((1, 3, 3, 3, 4, 5, 7)), pick((1, 1, 2)) * (1 + transposed)
    inputs, dilation = shape[1], pick((1, 1, 1, 2)) if not transposed else 1
    groups = pick([x for x in (1, 1, 1, 1, 4, 32, inputs) if inputs % x == 0])
    outputs = inputs if groups > 1 else pick(_CHANNELS)
    pixels = math.prod(shape) / inputs * stride ** (rank if transposed else -rank)
    if pixels * outputs > _MOST_ELEMENTS:
        return None
    name = f"Conv{'Transpose' * transposed}{rank}d"
    settings = {"stride": stride, "padding": (kernel - 1) // 2 * dilation, "dilation": dilation, "groups": groups}
    text = f"{name} to {outputs}, kernel {kernel}" + "".join(f", {k} {v}" for k, v in settings.items() if v > 1)
    flops = 2 * pixels * outputs * inputs / groups * (kernel / (stride if transposed else 1)) ** rank
    make = partial(getattr(nn, name), inputs, outputs, kernel, **settings)
    return Layer(text, make, shape, channels_last=pick((True, False)), flops=flops)


def _attention(pick):
    batch, heads, size = pick((1, 2, 16)), pick((1, 8, 12, 32)), pick((32, 40, 64, 64, 80, 96, 128, 128, 256, 512))
    queries = pick((1, 49, 197, 256, 1024, 1500, 4096))
    keys, kind = pick((queries, queries, 77, 4096)), pick(("plain", "causal", "padded", "biased"))
    shapes = [(batch, heads, length, size) for length in (queries, keys, keys)]
    masks = {"padded": [lambda: torch.rand(batch, 1, 1, keys) < 0.9], "biased": [(1, heads, queries, keys)]}
    function = partial(F.scaled_dot_product_attention, is_causal=kind == "causal")
    flops = 4 * batch * heads * queries * keys * size
    return Layer(f"{kind} attention", function, *shapes, *masks.get(kind, ()), flops=flops)


def _norm(pick):
    shape, channels_last = _image(pick, rank := pick((1, 2, 2, 3))), pick((True, False))
    channels, width = shape[1], pick(_LENGTHS)
    groups = pick([x for x in (1, 8, 32) if channels % x == 0])
    choices = {
        f"group norm in {groups}": partial(nn.GroupNorm, groups, channels),
        "instance norm": partial(getattr(nn, f"InstanceNorm{rank}d"), channels, affine=True),
        "batch norm": partial(getattr(nn, f"BatchNorm{rank}d"), channels, track_running_stats=False),
    }
    if (text := pick((*choices, "LayerNorm", "RMSNorm"))) in choices:
        return Layer(text, choices[text], shape, channels_last=channels_last)
    return Layer(text, partial(getattr(nn, text), width), (pick(_LENGTHS), width))


def _along_an_axis(pick, functions):
    shape = tuple(pick((2, 5, *_LENGTHS, 1 << 20)) for _ in range(pick((1, 2, 2, 3))))
    name, dim = pick(list(functions)), pick(range(len(shape)))
    return Layer(f"{name} along {dim}", lambda x: functions[name](x, dim), shape)


def _reduction(pick):
    names = ("sum", "mean", "amax", "argmax", "var", "softmax", "log_softmax", "cumsum")
    return _along_an_axis(pick, {name: getattr(torch, name) for name in names})


def _top_k(pick):
    best = {f"top {k}": lambda x, dim, k=k: x.topk(min(k, x.shape[dim]), dim).values for k in (1, 5, 50, 1000)}
    return _along_an_axis(pick, best | {"sort": lambda x, dim: x.sort(dim).values})


def _pooling(pick):
    shape, kind = _image(pick, rank := pick((1, 2, 2, 3))), pick(("Max", "Avg"))
    kernel, stride = pick(((2, 2), (3, 2), (3, 1), (5, 1), (13, 1)) if rank < 3 else ((2, 2), (3, 2), (3, 1)))
    name, settings = pick(((kind, (kernel, stride, (kernel - 1) // 2)), (f"Adaptive{kind}", (pick((1, 7)),))))
    make = partial(getattr(nn, f"{name}Pool{rank}d"), *settings)
    return Layer(f"{name}Pool{rank}d{settings}", make, shape, channels_last=pick((True, False)))


def _scatter(pick):
    count, nodes, width = pick((4096, 50_000, 400_000)), pick((64, 2708, 100_000)), pick((1, 16, 64, 256))

    def spread(index, source):
        return index[:, None].expand_as(source)

    functions = {
        "index_add": lambda x, source, index: x.index_add(0, index, source),
        "scatter_reduce max": lambda x, source, index: x.scatter_reduce(0, spread(index, source), source, "amax"),
        "index_select": lambda x, source, index: x[index] + source,
    }
    name = pick(list(functions))
    return Layer(name, functions[name], (nodes, width), (count, width), partial(torch.randint, nodes, (count,)))


def _resizing(pick):
    shape, factor = _image(pick, 2), pick((0.25, 0.5, 1.5, 2, 4))
    mode, antialias = pick((("nearest", None), *((x, y) for x in ("bilinear", "bicubic") for y in (False, factor < 1))))
    if math.prod(shape) * factor**2 > _MOST_ELEMENTS:
        return None
    settings = {"scale_factor": factor, "mode": mode, "antialias": bool(antialias)}
    text = f"{mode} by {factor}{', antialiased' * bool(antialias)}"
    return Layer(text, lambda x: F.interpolate(x, **settings), shape, channels_last=pick((True, False)))


KINDS = {
    "product": _product,
    "convolution": _convolution,
    "attention": _attention,
    "norm": _norm,
    "reduction": _reduction,
    "pooling": _pooling,
    "scatter": _scatter,
    "top-k": _top_k,
    "resizing": _resizing,
}


def draw(seed, number, kinds=()):
    """Its kind, and a layer in half precision that is neither trivial nor huge. Convolutions come up most."""
    kinds = kinds or (*KINDS, "convolution", "convolution")
    kind, pick = kinds[number % len(kinds)], random.Random(f"{seed} {number}").choice
    while True:
        layer = KINDS[kind](pick)
        if (
            layer
            and _FEWEST_ELEMENTS <= max(map(math.prod, layer.shapes)) <= _MOST_ELEMENTS
            and layer.flops <= _MOST_FLOPS
        ):
            break
    torch.manual_seed(number)
    if isinstance(getattr(layer.function, "func", None), type):
        layer.function = layer.function()
    return kind, layer.half().eval().requires_grad_(False)
