"""Non-maximum suppression.

All of the device sorts the boxes by score, and notes in a bit for each pair whether the better would suppress the
other. What is left is sequential, and one workgroup does it: see `suppression.slang`.
"""

from collections.abc import Sequence

import numpy as np

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.handwritten import Code
from pumice.ir.index import Index
from pumice.ir.index_ranges import longest
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import Spec, current, require, scatter, settle
from pumice.lowering.core.extents import measured
from pumice.lowering.core.handwritten import handwritten
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Position, Value, generate
from pumice.lowering.ops.indexing import gathered
from pumice.lowering.ops.sorting import order
from pumice.lowering.ops.views import narrowed
from pumice.plan.dtypes import DType

_BITS = 32
_MOST_THREADS = 512  # Each holds a word for every 32 of them.
_SPARE_BYTES = 256  # Of shared memory, beside the bits of the boxes that are kept.


@lowers("torchvision.nms.default")
def nms(boxes: Value, scores: Value, threshold: Operand) -> Value:
    return batched_nms(boxes, scores, None, threshold)


@lowers("torchvision.batched_nms.default", "pumice.batched_nms.default")
def batched_nms(boxes: Value, scores: Value, groups: Value | None, threshold: Operand) -> Value:
    """The boxes that are kept, from the best score down. Only boxes of one group suppress each other."""
    count = boxes.shape[0]
    if count == 0:
        return generate((0,), DType.I64, lambda _: 0)
    current().keep_fp32 = True
    ranking = order(scores, 0, descending=True)
    ranked = settle(gathered(boxes.widened(), 0, ranking.reshape((count, 1))), pinned=True)
    labels = None if groups is None else settle(gathered(groups, 0, ranking), pinned=True)
    limit = _at_most(threshold, ranked.dtype)

    def rivals(at: Position) -> tuple[Position, Scalar, Scalar]:
        word, box = at

        def add_bit(bit: Index, bits: tuple[Scalar, ...]) -> list[Scalar]:
            other = word * _BITS + bit
            beats = ops.less(other, box) & (_overlap(*([ranked[i, k] for k in range(4)] for i in (other, box))) > limit)
            beats &= ops.TRUE if labels is None else ops.eq(labels[other,], labels[box,])
            return [bits[0] | ops.cast(beats, DType.I32) << bit]

        return at, ops.fold(_BITS, [ops.const(0, DType.I32)], add_bit)[0], ops.less(word * _BITS, box + 1)

    shape = (ceil_div(count, _BITS), count)
    kept, total = _swept(scatter(Spec(shape, DType.I32), shape, rivals), ranking)
    return narrowed(kept, 0, 0, measured(total[0,], count))


def _overlap(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    """Intersection over union, rounded at each step as torchvision's is."""
    width, height = (ops.maximum(ops.minimum(a[k + 2], b[k + 2]) - ops.maximum(a[k], b[k]), 0) for k in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (first + second - width * height)


def _at_most(threshold: Operand, dtype: DType) -> Scalar:
    """On the CPU, torchvision holds a float32 against a float64. It is greater just if it is greater than this."""
    if isinstance(threshold, float) and dtype is DType.F32 and float(nearest := np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(nearest, -np.inf, dtype=np.float32))
    return ops.scalar(threshold, dtype)


def _swept(rivals: Value, ranking: Value) -> list[Value]:
    target, count = current().target, ranking.numel
    threads = min(_MOST_THREADS, target.most_threads, max(longest(count) * 2 - 1, _BITS))
    threads = 1 << threads.bit_length() - 1
    most = threads * min(-(-longest(count) // threads), (target.limits.shared_bytes - _SPARE_BYTES) * 8 // threads)
    require(count, most, f"{current().origin} takes at most {most} boxes on {target.name}")
    header = f'static const int MOST_BOXES = {most};\n#include "suppression.slang"'
    tiles = ceil_div(count, threads)
    return handwritten(
        Code("suppression", "sweep();", header, threads),
        inputs={"rivals": rivals, "ranking": ranking},
        outputs={"kept": Spec((count,), DType.I32), "total": Spec((1,), DType.I32)},
        groups=1,
        rounds=count + tiles * (tiles + 8) // 2 + 1,
    )
