"""Chooses the generator for each kind of node."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pumice.ir.chained import ChainedProduct
from pumice.ir.graph import Attention, Loops, MatMul, Node
from pumice.ir.handwritten import Handwritten
from pumice.ir.recurrence import Recurrence, Workgroup
from pumice.kernels.attention import kernel as attention
from pumice.kernels.attention.tiling import Tiling as AttentionTiling
from pumice.kernels.chained import kernel as chained
from pumice.kernels.convolution import kernel as convolution
from pumice.kernels.convolution.tiling import Patches
from pumice.kernels.handwritten.kernel import AsWritten, generate_handwritten
from pumice.kernels.launch import Launch
from pumice.kernels.loops import kernel as loops
from pumice.kernels.loops import schedules
from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.tiling import Tiling
from pumice.kernels.recurrence import kernel as recurrence
from pumice.kernels.recurrence import wide
from pumice.plan.target import Target


def candidates(node: Node, target: Target) -> Iterator[Hashable]:
    """The ways to run a node, each a frozen dataclass. The first is the default; the rest are for tuning."""
    if isinstance(node, MatMul):
        return convolution.candidates(node, target)
    if isinstance(node, Attention):
        return attention.tilings(node, target)
    if isinstance(node, ChainedProduct):
        return chained.tilings(node, target)
    if isinstance(node, Recurrence):
        return wide.tiles(node, target) if node.wide else recurrence.workgroups(node, target)
    if isinstance(node, Handwritten):
        return iter([AsWritten()])
    assert isinstance(node, Loops)
    return schedules.schedules(node, target)


def slowness(node: Node, target: Target, choices: Sequence[Any]) -> list[float]:
    """Numbers in proportion to the time that each of some candidates would take at the typical sizes."""
    if isinstance(node, MatMul):
        return convolution.slowness(node, target, choices)
    if isinstance(node, Attention):
        return attention.slowness(node, target, choices)
    assert isinstance(node, Loops)
    return schedules.slowness(node, target, choices)


def generate(node: Node, target: Target, choice: Hashable) -> Launch:
    if isinstance(node, MatMul) and isinstance(choice, Tiling):
        return matmul.generate_matmul(node, target, choice)
    if isinstance(node, MatMul) and isinstance(choice, Patches):
        return convolution.generate_convolution(node, target, choice)
    if isinstance(node, Attention) and isinstance(choice, AttentionTiling):
        return attention.generate_attention(node, target, choice)
    if isinstance(node, ChainedProduct) and isinstance(choice, chained.ChainedTiling):
        return chained.generate_chained(node, target, choice)
    if isinstance(node, Recurrence) and isinstance(choice, Workgroup):
        return recurrence.generate_recurrence(node, target, choice)
    if isinstance(node, Recurrence) and isinstance(choice, wide.Tile):
        return wide.generate_step(node, target, choice)
    if isinstance(node, Handwritten):
        return generate_handwritten(node, target)
    assert isinstance(node, Loops) and isinstance(choice, schedules.Schedule)
    return loops.generate_loops(node, target, choice)


def has_template(node: Node, target: Target) -> bool:
    """Whether a template can run this product or attention. If not, it is composed from simpler nodes."""
    return attention.supports(node, target) if isinstance(node, Attention) else isinstance(node, MatMul)
