"""The steps that programs are made of. Each writes Python for a value `x`, and may ask the draft for more.

They are the shapes that passes look for, and their near misses. A step that does not suit its operand raises when it
is tried, and is dropped. Values are small whole numbers, so every order of summation gives exactly one answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

WIDTHS = (8, 16, 16, 32, 32, 48, 64, 5, 24)


@dataclass(frozen=True)
class Step:
    write: Callable
    kind: str
    exact: bool = True  # Gives whole numbers, if it is given them.
    tolerant: bool = True  # May be given rounded numbers, since it does not magnify their error.


STEPS: list[Step] = []


def steps(kind, *writers, **traits):
    STEPS.extend(Step(write, kind, **traits) for write in writers)


def _linear(d, x, width=None):
    width = width or d.choice(WIDTHS)
    return f"F.linear({x}, {d.weight(width, x.shape[-1])}, {d.choice([None, d.weight(width)])})"


def _convolution(d, x):
    rank, channels, width = x.rank - 2, x.shape[1], d.choice(WIDTHS)
    size, stride, padding = d.choice([1, 2, 3, 3]), d.choice([1, 1, 2]), d.choice([0, 1])
    if d.chance(0.2):
        return f"F.conv_transpose{rank}d({x}, {d.weight(channels, width, *[size] * rank)}, None, {stride})"
    groups = d.choice([1, 1, 1, 2, channels])
    weight = d.weight(width := channels if groups == channels else width, channels // groups, *[size] * rank)
    return f"F.conv{rank}d({x}, {weight}, {d.choice([None, d.weight(width)])}, {stride}, {padding}, 1, {groups})"


def _siblings(d, x):
    width = d.choice(WIDTHS)
    return ", ".join(_linear(d, x, d.choice([width, width, None])) for _ in range(d.choice([2, 3])))


def _require_quiet(d, x):
    """A gate's rounding is multiplied by the value it gates. If that is loud, PyTorch's halves fail too."""
    if not x.exact and d.program.loudest > 32:
        raise ValueError("too loud")


def _halves_gated(d, x):
    _require_quiet(d, x)
    return f"{x}.chunk(2, {(dim := d.choice([-1, 1]))})[0].clamp(0, 2) * {x}.chunk(2, {dim})[1]"


def _gated(d, x):
    _require_quiet(d, x)
    width = d.choice(WIDTHS)
    return f"{_linear(d, x, width)}.clamp(0, 2) * {_linear(d, x, width)}"


steps(
    "product",
    _linear,
    _linear,
    _convolution,
    _convolution,
    _siblings,
    _gated,
    lambda d, x: f"{x} @ {d.weight(x.shape[-1], d.choice(WIDTHS))}",
    lambda d, x: f"{d.weight(d.choice(WIDTHS), x.shape[-2])} @ {x}",
    lambda d, x: f"{x} @ {d.other()}.mT",
    lambda d, x: f"{x}.mT @ {d.like(x)}",
)


def _swapped(d, x):
    dim = d.choice([-1, -1, 1, d.dim(x)])
    return f"torch.cat(({d.choice(['', '-'])}{x}.chunk(2, {dim})[1], {x}.chunk(2, {dim})[0]), {dim})"


def _rotated(d, x):
    head = d.choice([8, 16, x.shape[-1]])
    heads, cos, sin = f"{x}.unflatten(-1, (-1, {head}))" if head < x.shape[-1] else x, d.weight(head), d.weight(head)
    halves = f"torch.cat((-{heads}[..., {head // 2}:], {heads}[..., :{head // 2}]), -1)"
    pairs = f"torch.stack((-{heads}[..., 1::2], {heads}[..., ::2]), -1).flatten(-2)"
    return f"{heads} * {cos} + {d.choice([halves, halves, pairs])} * {sin}"


steps(
    "pairing",
    _swapped,
    _swapped,
    _rotated,
    _rotated,
    _halves_gated,
    lambda d, x: f"{x}[..., ::2] - {x}[..., 1::2]",
    lambda d, x: f"{x}.roll({d.choice([1, 4, 8])}, {d.dim(x)}) + {x}",
)

steps(
    "view",
    lambda d, x: f"{x}.mT",
    lambda d, x: f"{x}.transpose({d.dim(x)}, {d.dim(x)})",
    lambda d, x: f"{x}.movedim(1, -1)",
    lambda d, x: f"{x}.movedim(-1, 1).contiguous()",
    lambda d, x: f"{x}.flatten({d.dim(x)})",
    lambda d, x: f"{x}.flatten(0, 1)",
    lambda d, x: f"{x}.unflatten(-1, ({d.choice([2, 3, 4])}, -1)).transpose(-2, -3)",
    lambda d, x: f"{x}.unsqueeze({d.dim(x)})",
    lambda d, x: f"{x}.unsqueeze(-2).expand(*{x}.shape[:-1], {d.choice([2, 3])}, -1)",
    lambda d, x: f"{x}[..., {d.choice([0, 1, 4])}::{d.choice([1, 2])}]",
    lambda d, x: f"{x}.chunk(2, {d.dim(x)})[0], {x}.chunk(2, -1)[1]",
    lambda d, x: f"{x}.flip({d.dim(x)})",
    lambda d, x: f"F.pad({x}, ({d.choice([0, 1, 4])}, {d.choice([0, 3, 4])}), value=1)",
    lambda d, x: f"torch.cat(({x}, {d.like(x)}), {d.dim(x)})",
    lambda d, x: f"F.pixel_shuffle({x}, 2)",
)

# What means something else at a size of 0 or 1.
steps(
    "size",
    lambda d, x: f"{x}[{d.choice([':2', '-2:', '1:', ':-1', '::2', ':1', '-1:', '0', '-1'])}]",
    lambda d, x: f"{x}.squeeze({d.choice(['', '0'])})",
    lambda d, x: f"{x} + {x}[:1]",
    lambda d, x: f"{x} + x0.shape[0] % 3",
    lambda d, x: f"{x} + 1 if x0.shape[0] {d.choice(['== 1', '> 1', '== 0', '% 2', '< 9'])} else {x} - 1",
    lambda d, x: f"{x} + torch.arange({x}.shape[0]).view(-1, *[1] * ({x}.dim() - 1)) % 3",
)

steps(
    "pointwise",
    lambda d, x: f"{x} + {d.like(x)}",
    lambda d, x: f"{x} * 2 - {d.like(x)}.flip(-1)",
    lambda d, x: f"{x}.clamp(-3, 3) * {d.weight(x.shape[-1])}",
    lambda d, x: f"{x}.relu(), -{x}",
)

steps(
    "pointwise",
    lambda d, x: f"{x} % 5 - 2",
    lambda d, x: f"torch.where({d.like(x)} > 0, {x}, -{x})",
    lambda d, x: f"({x} % 4).to(torch.{d.choice(['int32', 'int64', 'half', 'int8', 'uint8', 'bool'])})",
    lambda d, x: f"{x}.float()",
    tolerant=False,
)

steps(
    "reduction",
    lambda d, x: f"{x}.sum({d.dim(x)}, keepdim={d.chance(0.5)}) % 7",
    lambda d, x: f"({x} * {d.other()}.sum(-1)).sum(-1) % 5",
    lambda d, x: f"{x}.argmax({d.dim(x)}, keepdim=True) % 9",
    lambda d, x: f"F.max_pool2d({x}, 2)",
    lambda d, x: f"{x}.cumsum({d.dim(x)}) % 5",
    lambda d, x: f"{x}.argsort(stable=True) % 7",
    tolerant=False,
)


def _attention(d, x):
    query, key, value = x, d.like(x), d.like(x)
    if d.chance(0.5):
        return f"F.scaled_dot_product_attention({query}, {key}, {value}, is_causal={d.chance(0.5)}, scale=1 / 64)"
    return f"({query} @ {key}.mT / 64).softmax(-1) @ {value}"


steps("reduction", _attention, exact=False, tolerant=False)

steps(
    "norm",
    lambda d, x: f"{x} - {x}.amax({d.choice([-1, d.dim(x)])}, keepdim=True)",
    lambda d, x: f"{x} + {x}.sum(-1, keepdim=True) % 3",
    tolerant=False,
)

steps(
    "norm",
    lambda d, x: f"F.layer_norm({x}, ({x.shape[-1]},))",
    lambda d, x: f"F.rms_norm({x}, ({x.shape[-1]},), {d.weight(x.shape[-1])}, 1e-3)",
    lambda d, x: f"({x} / 8).softmax({d.dim(x)})",
    exact=False,
    tolerant=False,
)

steps(
    "lookup",
    lambda d, x: f"{x}.index_select(-1, {d.other()}.flatten()[:7].long() % {x}.shape[-1])",
    lambda d, x: f"{x}.gather(-1, {d.like(x)}.long() % {x}.shape[-1])",
    lambda d, x: f"F.embedding({x}[..., 0].long() % 11, {d.weight(11, d.choice(WIDTHS))})",
    lambda d, x: f"{x}.scatter_add(-1, {d.like(x)}.long() % {x}.shape[-1], {d.like(x)}) % 6",
    lambda d, x: f"{x}.slice_scatter({x}[..., :1] + 1, -1, 0, 1)",
    tolerant=False,
)


def _cache(d, x):
    cache = d.state(d.capacity + 2, *x.shape[1:])
    rows = d.choice([f"torch.arange({x}.shape[0]) + 1", f"torch.arange({x}.shape[0]).flip(0)"])
    return f"{cache} * 1, {cache}.index_copy_(0, {rows}, {x}) * 1"


steps(
    "state",
    _cache,
    lambda d, x: f"{d.state(*x.shape)}.add_({x} % 3) * 1",
    lambda d, x: f"{(s := d.state(*x.shape))} + {x}, {s}.copy_({x}) * 1",
    lambda d, x: f"{(s := d.state(*x.shape))} * 1, {s}.copy_(({s}.flip(-1) + {x}) % 5) * 1",
    lambda d, x: f"{(s := d.state(*x.shape[1:]))} + {x}, {s}.copy_({x}.sum(0) % 5) * 1",
    lambda d, x: f"{x} @ {(s := d.state(x.shape[-1], x.shape[-1]))}, {s}.copy_(({s} @ {s}.T) % 3 - 1)[0] * 1",
    lambda d, x: f"{(s := d.state(*x.shape))}[..., ::2].copy_({x}[..., ::2]) * 1, {s} * 1",
    lambda d, x: f"{x} * 1, x0.copy_({d.choice(['x0.flip(-1)', '1 - x0', 'x1'])}) * 1",
    lambda d, x: f"(t := {x}.clone())[..., :{d.choice([1, 4])}].neg_() * 1, t",
    tolerant=False,
)
