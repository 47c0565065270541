"""What `pumice selftest` runs: a small model for each family of kernels, at sizes that reach its fast paths."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils import _pytree as pytree

import pumice
from pumice.diagnostics.compare import compare, tolerance_for
from pumice.diagnostics.selftest import Outcome
from pumice.diagnostics.subgroups import width_fault
from pumice.vulkan import Device, open_device

_REPLAYS = 3


@dataclass(frozen=True)
class Case:
    """`make` returns a module or a function, and then its inputs."""

    make: Callable[[], tuple[Any, ...]]
    options: Mapping[str, Any] = field(default_factory=dict)
    probe: Callable[[Device], str] | None = None  # Finds a fault in the device itself.


def _special_values(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.isnan(), x.isinf(), x.tanh(), x.sigmoid(), x.relu(), x.round(), x - x, x * 0


def _integers(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return a * 3 + b, a // b, a % b, a.to(torch.uint8) * 7, (a > b) | (b < 0), a.to(torch.int16)


def _look_up(table: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return table[ids], table.index_add(0, ids, table[ids])


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _grouped(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _mlp(*widths: int) -> nn.Module:
    return nn.Sequential(nn.Linear(widths[0], widths[1]), nn.GELU(), nn.Linear(widths[1], widths[2]))


def _convolutions() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 1, 1), nn.Conv2d(64, 48, 1))


_SPECIAL = (torch.nan, torch.inf, -torch.inf, -0.0, 0.5, 1.5, -2.5, 100.0, -100.0)
_TEMPLATES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "matrix product": lambda: (_mlp(256, 384, 128), randn(128, 256)),
    "ragged product": lambda: (torch.bmm, randn(3, 37, 71), randn(3, 71, 45)),
    "deep product": lambda: (nn.Linear(4096, 64), randn(32, 4096)),
    "matrix-vector product": lambda: (_mlp(512, 1024, 96), randn(1, 512)),
    "convolution": lambda: (_convolutions(), randn(1, 3, 40, 40)),
    "depthwise convolution": lambda: (nn.Conv2d(32, 32, 3, padding=1, groups=32), randn(2, 32, 19, 19)),
    "attention": lambda: (_causal, *randn(3, 1, 4, 100, 64)),
    "attention for one token": lambda: (_grouped, randn(1, 6, 1, 64), *randn(2, 1, 2, 300, 64), randn(1, 300) < 1),
}

CASES = {
    "pointwise": Case(lambda: (lambda x, y: (F.gelu(x) * y.T).exp().log1p().sin(), randn(67, 129), randn(129, 67))),
    "NaN and infinity": Case(lambda: (_special_values, torch.tensor(_SPECIAL))),
    "integers": Case(lambda: (_integers, torch.randint(-(2**40), 2**40, (99,)), torch.arange(-98, 100, 2) + 1)),
    "half and bfloat16": Case(lambda: (lambda x: (x.half() * 2, x.bfloat16() + 1), randn(33, 7))),
    "reductions": Case(lambda: (lambda x: (x.sum(0), x.amax(1), x.argmax(1), x.square().mean()), randn(70, 3000))),
    # Whole numbers, which teams as wide as a workgroup sum exactly.
    "subgroup width": Case(
        lambda: (lambda x: (x.sum(1), x.amax(1)), torch.arange(3072.0).view(3, 1024)), probe=width_fault
    ),
    "norm and softmax": Case(lambda: (nn.Sequential(nn.LayerNorm(384), nn.Softmax(-1)), randn(50, 384))),
    "scan and sort": Case(lambda: (lambda x: (x.cumsum(1), *x.sort(1), *x.topk(5)), randn(5, 300))),
    "long sort": Case(lambda: (lambda x: (*x.sort(stable=True),), randn(40, 7000))),
    "gather and scatter": Case(lambda: (_look_up, randn(50, 24), torch.randint(0, 50, (200,)))),
    **{name: Case(make) for name, make in _TEMPLATES.items()},
    **{f"{name}, fp16": Case(make, {"precision": "fp16"}) for name, make in _TEMPLATES.items()},
    **{f"{name}, bf16": Case(_TEMPLATES[name], {"precision": "bf16"}) for name in ("matrix product", "attention")},
    **{
        f"{name}, {bits}": Case(_TEMPLATES[name], {"precision": "fp16", "quantize": bits})
        for name in ("matrix product", "matrix-vector product")
        for bits in ("int8", "int4")
    },
    "long recurrence": Case(lambda: (nn.LSTM(4, 16), randn(3000, 2, 4))),
    "textures": Case(_TEMPLATES["convolution"], {"storage": "texture"}),
}


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


@torch.no_grad()
def run_case(name: str, device: str | None) -> Outcome:
    torch.manual_seed(0)
    case = CASES[name]
    if case.probe and (fault := case.probe(open_device(device))):
        return Outcome(name, fault)
    function, *inputs = case.make()
    model = _Function(function).eval()
    tolerance = tolerance_for(case.options.get("precision", "fp32"), case.options.get("quantize"))
    with pumice.compile(model, tuple(inputs), fallback="error", device=device, **case.options) as program:
        first, *replays = (pytree.tree_leaves(program(*inputs)) for _ in range(_REPLAYS))
        features = tuple(sorted({f.name.lower() for kernel in program.plan.kernels for f in kernel.features}))
    differences = [compare(a, b, tolerance) for a, b in zip(first, pytree.tree_leaves(model(*inputs)), strict=True)]
    faults = [f"result {number} {each.fault}" for number, each in enumerate(differences) if each.fault]
    if not all(a.nan_to_num().equal(b.nan_to_num()) for replay in replays for a, b in zip(first, replay, strict=True)):
        faults.append("replays differ")
    return Outcome(name, "; ".join(faults), max(each.relative for each in differences), features)
