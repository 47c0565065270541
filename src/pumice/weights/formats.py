"""GGUF's block formats as recipes. What their bits mean to a kernel is in `lowering/ops/block_formats.py`.

A model sees a float weight, whose recipe decodes the file's bytes. Where a layer reads whole rows of it, `as_blocks`
finds those bytes again, and they go to the device instead.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from pumice.errors import FileFormatError
from pumice.weights.recipes import Reads, Recipe, Step, join
from pumice.weights.steps import step

ROW_BYTES = 16
"""Rows, and their planes, start where the widest load can."""

_PIECE = 1 << 23  # Bytes are only copied, so far more of them make a call worth its cost.


@dataclass(frozen=True)
class BlockFormat:
    """A block is cut into planes. On the device a row has all its blocks' first planes, then the second, and so on."""

    name: str
    weights: int  # In a block.
    planes: tuple[int, ...]  # Their bytes, in the file's order.

    @property
    def bytes(self) -> int:
        return sum(self.planes)

    @property
    def stored_bytes(self) -> int:
        """Of a block on the device, but for up to 15 bytes after each plane of a row."""
        return self.bytes

    def plane_starts(self, blocks: int) -> list[int]:
        """In a row of so many blocks on the device, and then the row's end."""
        return [*itertools.accumulate((-(-blocks * x // ROW_BYTES) * ROW_BYTES for x in self.planes), initial=0)]


FORMATS = {
    x.name: x
    for x in (
        BlockFormat("Q4_0", 32, (2, 16)),
        BlockFormat("Q4_1", 32, (4, 16)),
        BlockFormat("Q5_0", 32, (2, 4, 16)),
        BlockFormat("Q5_1", 32, (8, 16)),
        BlockFormat("Q8_0", 32, (2, 32)),
        BlockFormat("Q2_K", 256, (80, 4)),
        BlockFormat("Q3_K", 256, (96, 12, 2)),
        BlockFormat("Q4_K", 256, (144,)),
        BlockFormat("Q5_K", 256, (176,)),
        BlockFormat("Q6_K", 256, (208, 2)),
        BlockFormat("IQ4_NL", 32, (2, 16)),
        BlockFormat("IQ4_XS", 256, (8, 128)),
        BlockFormat("MXFP4", 32, (1, 16)),
    )
}


@dataclass(frozen=True)
class Blocks:
    """A matrix as rows of blocks."""

    data: Recipe  # uint8 of [rows, bytes], as in a file.
    format: BlockFormat
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] // self.format.bytes * self.format.weights

    @property
    def words(self) -> Recipe:
        """uint32 of [rows, words], as on the device."""
        return _in_planes(self.data, self.format.name)


def decoded(data: Recipe, name: str, dtype: torch.dtype) -> Recipe:
    """The weights that uint8 of [..., bytes] stand for."""
    if name not in FORMATS:
        raise FileFormatError(f"Pumice does not read blocks of the type {name}. It reads {', '.join(FORMATS)}.")
    *rows, length = data.shape
    if length % FORMATS[name].bytes:
        raise FileFormatError(
            f"A row of {length} bytes is not made of {name} blocks, which have {FORMATS[name].bytes}."
        )
    matrix = _decode(data.reshape((math.prod(rows), length)), name, dtype)
    return matrix.reshape((*rows, matrix.shape[1]))


@step(Reads.ROWS)
def _decode(data: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
    if data.is_meta:
        return data.new_empty((len(data), data.shape[1] // FORMATS[name].bytes * FORMATS[name].weights), dtype=dtype)
    import gguf  # An extra, without which there is no such file to read.

    weights = gguf.dequantize(data.contiguous().numpy(), gguf.GGMLQuantizationType[name])
    return torch.from_numpy(weights).to(dtype)


@step(Reads.ROWS, piece=_PIECE)
def _in_planes(data: torch.Tensor, name: str) -> torch.Tensor:
    kind = FORMATS[name]
    rows, count = len(data), data.shape[1] // kind.bytes
    starts = kind.plane_starts(count)
    if data.is_meta:
        return data.new_empty((rows, starts[-1] // 4), dtype=torch.uint32)
    source = data.contiguous().numpy()
    if len(kind.planes) == 1:
        return torch.from_numpy(source.view(np.uint32))
    blocks, result = source.reshape(rows, count, kind.bytes), np.zeros((rows, starts[-1]), np.uint8)
    for size, end, start in zip(kind.planes, itertools.accumulate(kind.planes), starts, strict=False):
        # As one element, a plane is copied several times faster than byte by byte.
        result[:, start : start + count * size].view(f"V{size}")[:] = blocks[..., end - size : end].view(f"V{size}")[
            ..., 0
        ]
    return torch.from_numpy(result.view(np.uint32))


def as_blocks(matrix: Recipe) -> Blocks | None:
    """If each of its rows is a row of one format, however they were picked, reordered or stacked."""
    found = _undecoded(matrix, 1)
    return found and Blocks(found[0], FORMATS[found[1]], matrix.dtype)


def _undecoded(recipe: Recipe, axis: int) -> tuple[Recipe, str] | None:
    """The same view with bytes in place of the weights along an axis, and their format."""
    if not isinstance(recipe, Step):
        return None
    match recipe.op, recipe.args:
        case _decode.op, (data, name, _) if axis == 1:
            return data, name
        case "aten._to_copy.default", (x,) if x.dtype.is_floating_point:
            return _undecoded(x, axis)
        case "permute", (x, order) if found := _undecoded(x, order[axis]):
            return found[0].permute(order), found[1]
        case "slice", (x, dim, start, stride) if dim != axis and (found := _undecoded(x, axis)):
            return found[0].slice(dim, start, start + recipe.shape[dim] * stride, stride), found[1]
        case "join", (parts, dim) if dim != axis:
            each = [found for x in parts if (found := _undecoded(x, axis))]
            if len(each) == len(parts) and len({name for _, name in each}) == 1:
                return join([data for data, _ in each], dim), each[0][1]
        case "reshape", (x,):
            before, extent, after = recipe.shape[:axis], recipe.shape[axis], recipe.shape[axis + 1 :]
            for dim in range(len(x.shape)):
                same = (x.shape[dim], math.prod(x.shape[dim + 1 :])) == (extent, math.prod(after))
                if same and (found := _undecoded(x, dim)):
                    return found[0].reshape((*before, found[0].shape[dim], *after)), found[1]
    return None
