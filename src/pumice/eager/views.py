"""Views and indexing. PyTorch works out the strides, and one program gathers by any of them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pumice.eager.programs import judged, outline, resident, run, zeros
from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.runtime import DeviceTensor
from pumice.runtime.tensors import PositionError

_WORDS = {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}  # Elements are moved as integers, bit for bit.
_AXES = 4  # A program takes a multiple of this many.


def viewed(x: DeviceTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    """What a method of PyTorch's that only changes strides gives."""
    with judged():
        found = getattr(outline(x), name)
        views = found(*args, **kwargs) if callable(found) else found
    return tuple(_copied(x, view) for view in views) if isinstance(views, tuple) else _copied(x, views)


def _copied(x: DeviceTensor, view: torch.Tensor) -> DeviceTensor:
    if view.is_contiguous() and not (view.storage_offset() and view.numel()):
        return DeviceTensor(x.lease, tuple(view.shape), x.dtype)
    return _gathered(x, [(*axis, 0) for axis in zip(view.shape, view.stride(), strict=True)], view.storage_offset())


def _gathered(x: DeviceTensor, axes: Sequence[tuple[int, int, int]], start: Any, *table: DeviceTensor) -> DeviceTensor:
    """Each axis has a size, a stride in `x`, and a stride in a table of further offsets."""
    shape, size = tuple(axis[0] for axis in axes), min(x.dtype.itemsize, 8)
    words = x.dtype.itemsize // size
    kept = [(n, stride * words, step) for n, stride, step in axes if n != 1] + [(words, 1, 0)] * (words > 1)
    kept += [(1, 0, 0)] * (-len(kept) % _AXES if kept else _AXES)
    layout = torch.tensor([*kept, (words, start * words, 0)], dtype=torch.int32)
    source = DeviceTensor(x.lease, (x.numel() * words,), _WORDS[size])
    return DeviceTensor(run(_gather, source, layout, int(np.prod(shape)) * words, *table).lease, shape, x.dtype)


def _gather(source: torch.Tensor, layout: torch.Tensor, count: int, *table: torch.Tensor) -> torch.Tensor:
    rest, (*axes, (words, offset, entry)) = torch.arange(count, dtype=torch.int32), layout
    for size, stride, step in reversed(axes):
        above = rest.div(size.clamp(min=1), rounding_mode="trunc")
        position, rest = rest - above * size, above
        offset, entry = offset + position * stride, entry + position * step
    return source[offset + words * table[0][entry] if table else offset]


def indexed(x: DeviceTensor, key: Any) -> DeviceTensor:
    with judged():
        items = list(map(_plain, key if isinstance(key, tuple) else (key,)))
        basic, indices = _taken_apart(items, x.ndim)
        view = outline(x)[basic]
        lookups = dict(_lookups(indices, view))
    if not lookups:
        return _copied(x, view)
    try:
        spread = np.broadcast_shapes(*(tuple(index.shape) for index in lookups.values()))
    except ValueError:
        shapes = ", ".join(str(list(index.shape)) for index in lookups.values())
        raise PositionError(f"Indices of the shapes {shapes} cannot be broadcast together.") from None
    # As in PyTorch: the indices' own axes take their place if they are neighbours, and otherwise come first.
    place = min(lookups) if max(lookups) - min(lookups) < len(lookups) else 0
    axes = [(view.shape[axis], view.stride(axis), 0) for axis in range(view.dim()) if axis not in lookups]
    axes[place:place] = [(n, 0, int(np.prod(spread[i + 1 :]))) for i, n in enumerate(spread)]
    if 0 in spread:
        return zeros([axis[0] for axis in axes], view.dtype, x.device)
    first, *others = (_offsets(resident(i, x.device), view.shape[d], view.stride(d)) for d, i in lookups.items())
    if not view.numel():
        return zeros([axis[0] for axis in axes], view.dtype, x.device)
    return _gathered(x, axes, view.storage_offset(), sum(others, first).reshape(-1))


def _plain(item: Any) -> Any:
    """An index as an integer, a slice, None, an ellipsis, a Boolean, or a tensor with dimensions."""
    if isinstance(item, list | tuple | range | np.ndarray):
        item = torch.as_tensor(np.array(item, None if np.size(item) else np.int64))
    if isinstance(item, DeviceTensor | torch.Tensor | np.generic):
        kind = str(item.dtype).removeprefix("torch.")
        if not kind.startswith(("int", "uint8", "bool")):
            raise IndexError(f"Indices must be integers or Booleans, not {kind}.")
        if kind in ("bool", "uint8") and not isinstance(item, np.generic):
            # How many it picks decides the result's shape, so the host must see a mask.
            item = item.cpu().bool()
        item = item if item.ndim else item.item()
    if isinstance(item, slice):
        item = slice(*(x if x is None else operator.index(x) for x in (item.start, item.stop, item.step)))
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype is torch.bool


def _taken_apart(items: Sequence[Any], rank: int) -> tuple[tuple[Any, ...], dict[int, Any]]:
    """The key with whole slices in place of its tensors, and those tensors by their first axis in that view."""
    taken = sum(x.dim() if _is_mask(x) else not (x is None or x is ... or isinstance(x, bool)) for x in items)
    if sum(x is ... for x in items) > 1:
        raise IndexError("An index can have only one ellipsis.")
    basic: list[Any] = []
    indices: dict[int, Any] = {}
    for item in items:
        axis = sum(not isinstance(x, int) for x in basic)
        if isinstance(item, bool):
            basic.append(None)
            indices[axis] = torch.tensor([item])
        elif isinstance(item, DeviceTensor | torch.Tensor):
            basic += [slice(None)] * (item.ndim if _is_mask(item) else 1)
            indices[axis] = item
        else:
            basic += [slice(None)] * (rank - taken) if item is ... else [item]
    return tuple(basic), indices


def _lookups(indices: dict[int, Any], view: torch.Tensor) -> Iterator[tuple[int, Any]]:
    for axis, index in indices.items():
        if not _is_mask(index):
            yield axis, index
        elif index.shape == (own := view.shape[axis : axis + index.dim()]):
            yield from enumerate(index.nonzero().unbind(1), axis)
        else:
            raise IndexError(f"A mask of shape {list(index.shape)} does not fit dimensions of {list(own)}.")


def _offsets(index: DeviceTensor, size: int, stride: int) -> DeviceTensor:
    try:
        if size:
            found: DeviceTensor = run(_offset, index.reshape(-1), size, torch.tensor(stride, dtype=torch.int32))
            return found.reshape(index.shape)
    except InputError as error:
        if "out of range" not in str(error):
            raise
        raise PositionError(str(error).partition(", in ")[0].partition(". It comes")[0] + ".") from None
    raise PositionError("A dimension of size 0 cannot be indexed.")


def _offset(index: torch.Tensor, size: int, stride: torch.Tensor) -> torch.Tensor:
    """Looking a position up checks it, and counts a negative one from the end."""
    return torch.arange(size, dtype=torch.int32)[index.long()] * stride
