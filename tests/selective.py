"""Models whose sizes depend on data, and torchvision's `nms` over a plain reference where that does not import."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.vision import define


def plain_nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    left = scores.argsort(descending=True, stable=True)
    while len(left):
        best, left = left[0], left[1:]
        kept.append(int(best))
        sides = torch.minimum(boxes[best, 2:], boxes[left, 2:]) - torch.maximum(boxes[best, :2], boxes[left, :2])
        shared = sides.clamp(min=0).prod(1)
        left = left[~((shared / (areas[best] + areas[left] - shared)).double() > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def _kept(boxes, *_):
    """As torchvision's rule does, this takes it to be at least two."""
    with warnings.catch_warnings(action="ignore"):
        return boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64)


define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", plain_nms, _kept)


def nms(boxes, scores, threshold):
    return torch.ops.torchvision.nms(boxes, scores, threshold)


def scattered_boxes(count, side=100):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * 16], 1), torch.rand(count)


class Detector(nn.Module):
    """From an image to its best boxes, with their scores and classes."""

    def __init__(self, classes=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 4 + classes, 3, 2, 1))
        nn.init.constant_(self.layers[0].bias, 0)
        nn.init.constant_(self.layers[2].bias, 0)

    def forward(self, image):
        cells = self.layers(image)[0] * 8
        rows, columns = torch.meshgrid(*map(torch.arange, cells.shape[1:]), indexing="ij")
        centres, cells = torch.stack([columns, rows], -1).flatten(0, 1) * 4.0, cells.flatten(1).t()
        reach = F.softplus(cells[:, :4]) + 4
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        scores, labels = cells[:, 4:].sigmoid().max(1)
        sure = scores > 0.6
        boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
        best = nms(boxes + 1024 * labels[:, None], scores, 0.3)[:20]
        return boxes[best], scores[best], labels[best]


def with_one_loop_each(edges, nodes):
    edges = edges[:, edges[0] != edges[1]]
    return torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 8)

    def forward(self, x, edges):
        source, target = with_one_loop_each(edges, x.shape[0])
        scale = x.new_zeros(x.shape[0]).index_add(0, target, x.new_ones(target.shape[0])).rsqrt()
        x = self.linear(x)
        return torch.zeros_like(x).index_add(0, target, x[source] * (scale[source] * scale[target])[:, None]).relu()


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.attend = nn.Linear(6, 8), nn.Linear(8, 1)

    def forward(self, x, edges):
        source, target = with_one_loop_each(edges, x.shape[0])
        x = self.linear(x).view(-1, 2, 4)
        logits = F.leaky_relu(self.attend(torch.cat([x[source], x[target]], -1))[..., 0], 0.2)
        each, empty = target[:, None].expand_as(logits), x.new_zeros(x.shape[:2])
        weights = (logits - empty.scatter_reduce(0, each, logits, "amax", include_self=False)[target]).exp()
        weights = weights / empty.scatter_add(0, each, weights)[target]
        return torch.zeros_like(x).index_add(0, target, x[source] * weights[..., None]).flatten(1)


def graphs(nodes=9, edges=30):
    """An ordinary one, one with nothing but self loops, and one with none."""
    ends = torch.randint(nodes, (2, edges))
    others = torch.stack([ends[0], (ends[0] + 1) % nodes])
    return [(torch.randn(nodes, 6), x) for x in (ends, ends[:1].repeat(2, 1), others)]


def images(side=32):
    """In the second there is nothing to find."""
    return [(torch.randn(1, 3, side, side) * scale,) for scale in (1, 0, 0.4)]


MODELS = {"detector": (Detector, images), "gcn": (GraphConvolution, graphs), "gat": (GraphAttention, graphs)}
