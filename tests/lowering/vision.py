"""torchvision's operators: its own where it imports, and otherwise the same schemas over plain references."""

import functools
import itertools
import math

import torch

try:
    import torchvision
except (ImportError, RuntimeError):  # The latter, if it was built for another PyTorch.
    torchvision = None

_library = torch.library.Library("torchvision", "FRAGMENT")
_REGIONS = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"


def define(schema, reference, fake):
    name = schema.partition("(")[0]
    if not hasattr(torch.ops.torchvision, name):
        _library.define(schema)
        _library.impl(name, reference, "CPU")
        torch.library.register_fake(f"torchvision::{name}", fake, lib=_library)


def _tents(places, size):
    """For each place, the share of each pixel in a linear interpolation with zeros outside."""
    return (1 - (places[..., None] - torch.arange(size)).abs()).clamp(min=0)


def _by_bins(pool, sensitive, x, rois, scale, height, width, *settings):
    """`pool` takes a bin's planes, and for each axis the box's edges, the bin's number and how many there are."""
    values, numbers = _empty(sensitive, x, rois, scale, height, width)
    channels = torch.arange(x.shape[1], dtype=torch.int32)
    for (n, box), i, j in itertools.product(enumerate(rois), range(height), range(width)):
        own = channels[i * width + j :: height * width] if sensitive else channels
        left, top, right, bottom = box[1:] * scale
        pooled, found = pool(x[int(box[0]), own], [(top, bottom, i, height), (left, right, j, width)], *settings)
        values[n, :, i, j], numbers[n, :, i, j] = pooled, own if sensitive else found
    return values, numbers


def _empty(sensitive, x, rois, _scale, height, width, *_):
    shape = rois.shape[0], x.shape[1] // (height * width) if sensitive else x.shape[1], height, width
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


def _align(planes, axes, ratio, aligned=None):
    shares, counts = [], []
    for (low, high, number, bins), size in zip(axes, planes.shape[1:], strict=True):
        length = ((high - low).clamp(min=1) if aligned is False else high - low) / bins
        counts.append(count := ratio if ratio > 0 else math.ceil(length))
        start = low - (0 if aligned is False else 0.5) + number * length
        places = start + (torch.arange(max(count, 0), dtype=planes.dtype) + 0.5) * length / count
        shares.append(_tents(places[(places >= -1) & (places <= size)].clamp(0, size - 1), size).sum(0))
    return shares[0] @ planes @ shares[1] / (math.prod(counts) if aligned is None else max(math.prod(counts), 1)), 0


def _window(planes, axes, short):
    for (*edges, number, bins), size in zip(axes, planes.shape[1:], strict=True):
        low, high = (math.copysign(math.floor(abs(float(x)) + 0.5), x) for x in edges)
        length = torch.tensor(max(high - low + 1 - short, 1), dtype=planes.dtype) / bins
        ends = math.floor(number * length) + low, math.ceil((number + 1) * length) + low
        yield slice(*(int(min(max(end, 0), size - short)) for end in ends))


def _largest(planes, axes):
    rows, columns = _window(planes, axes, 0)
    places = torch.arange(planes[0].numel()).view_as(planes[0])[rows, columns].flatten()
    if not len(places):
        return 0, -1
    values, found = planes.flatten(1)[:, places].max(1)
    return values, places[found]


def _mean(planes, axes):
    return planes[:, *_window(planes, axes, 1)].mean((1, 2)).nan_to_num(), 0


def _deformed(x, weight, offset, mask, bias, *settings):
    groups, offset_groups, masked = settings[6:]
    (batch, _, *pixels), taps = offset.shape, weight.shape[2:]
    offset = offset.view(batch, offset_groups, *taps, 2, *pixels)
    shares = []
    for axis in range(2):
        stride, padding, dilation = settings[axis:6:2]
        tap, pixel = (torch.meshgrid(*map(torch.arange, sizes), indexing="ij")[axis] for sizes in (taps, pixels))
        usual = tap[..., None, None] * dilation + pixel * stride - padding
        shares.append(_tents(usual + offset[:, :, :, :, axis], x.shape[2 + axis]))
    samples = torch.einsum("ngchw,ngijyxh,ngijyxw->ngcijyx", x.unflatten(1, (offset_groups, -1)), *shares)
    samples = samples * mask.view(batch, offset_groups, 1, *taps, *pixels) if masked else samples
    samples, filters = samples.flatten(1, 2).unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    return torch.einsum("ngcijyx,gocij->ngoyx", samples, filters).flatten(1, 2).contiguous() + bias[:, None, None]


define(
    f"roi_align({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor",
    lambda *arguments: _by_bins(_align, False, *arguments)[0],
    lambda *arguments: _empty(False, *arguments)[0],
)
for _schema, _pool, _sensitive in (
    (f"ps_roi_align({_REGIONS}, int sampling_ratio)", _align, True),
    (f"roi_pool({_REGIONS})", _largest, False),
    (f"ps_roi_pool({_REGIONS})", _mean, True),
):
    define(
        f"{_schema} -> (Tensor, Tensor)",
        functools.partial(_by_bins, _pool, _sensitive),
        functools.partial(_empty, _sensitive),
    )
define(
    "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, "
    "SymInt offset_groups, bool use_mask) -> Tensor",
    _deformed,
    lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
)
operators = torch.ops.torchvision
