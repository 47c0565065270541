import sys
import types

import pytest
import torch
from torch.export import Dim

import pumice
from pumice.frontend.dynamo import backend
from tests.selective import Detector, images, nms, scattered_boxes
from tests.support import as_module, assert_matches, check
from tests.targets import bare

COUNT = Dim("count", min=0, max=1200)


def chain(count):
    """Each box overlaps only the next, so none is decided before all that are better."""
    left = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0])
    return left + torch.tensor([0, 0, 3, 1]), -torch.arange(float(count))


def on_a_grid(count):
    """Scores tie, overlaps are just the threshold, and some boxes are empty or NaN."""
    corners = torch.randint(4, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(6, (count, 2))], 1).float()
    boxes[3, 0], scores = torch.nan, torch.randint(5, (count,)).float()
    return boxes, scores


@pytest.mark.parametrize("targets", [lambda: ["local"], pytest.param(bare, marks=pytest.mark.slow)])
def test_nms(targets):
    calls = [*map(scattered_boxes, (0, 1, 31, 33, 512, 1100)), chain(700), on_a_grid(300)]
    options = {"more_inputs": calls, "dynamic_shapes": ({0: COUNT}, {0: COUNT}), "targets": targets()}
    check(lambda boxes, scores: nms(boxes, scores, 0.3), *scattered_boxes(50), **options)


def batched_nms(boxes, scores, idxs, iou_threshold):
    """As torchvision's, it cannot be traced."""
    members = [torch.where(idxs == group)[0] for group in idxs.unique()]
    kept = torch.cat([idxs[:0], *(x[nms(boxes[x], scores[x], iou_threshold)] for x in members)])
    return kept[scores[kept].argsort(descending=True)]


def test_batched_nms_of_the_boxes_above_a_threshold(monkeypatch):
    if "torchvision.ops.boxes" not in sys.modules:
        monkeypatch.setitem(sys.modules, "torchvision.ops.boxes", types.SimpleNamespace(batched_nms=batched_nms))
    function = sys.modules["torchvision.ops.boxes"].batched_nms
    code = function.__code__

    def model(boxes, scores, labels):
        return function(boxes[sure := scores > 0.3], scores[sure], labels[sure], 0.2)

    boxes, scores = scattered_boxes(200, side=30)
    labels = torch.randint(3, (200,))
    program = check(
        model, boxes, scores, labels, more_inputs=[(boxes, scores / 4, labels), (boxes, scores + 1, labels)]
    )
    assert program.report().segments == 1 and function.__code__ is code


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_all_the_anchors_of_a_detector(dtype):
    def model(boxes, scores):
        return nms(boxes[sure := scores > 0.25], scores[sure], 0.45)

    boxes, scores = (x.to(dtype) for x in scattered_boxes(8400, side=300))
    program = check(model, boxes, scores, more_inputs=[(boxes, scores * 0.26), (boxes, scores + 1)])
    assert program.report().segments == 1


@pytest.mark.slow
def test_few_of_very_many_anchors():
    def model(boxes, scores):
        return nms(boxes[sure := scores > 0.999], scores[sure], 0.2)

    boxes, scores = scattered_boxes(300_000)
    program = check(model, boxes, scores, more_inputs=[(boxes, scores * 0)])
    with pytest.raises(pumice.InputError, match="boxes|too large"):
        program(boxes, scores + 1)
    assert_matches(program(boxes, scores), model(boxes, scores))


@pytest.mark.slow
def test_a_detector_through_torch_compile():
    model = Detector().eval()
    compiled = torch.compile(model, backend=backend, fullgraph=True, options={"fallback": "error"})
    with torch.no_grad():
        for call in images():
            assert_matches(compiled(*call), model(*call))


@pytest.mark.slow
def test_a_program_that_was_exported_for_two_boxes_or_more():
    def model(boxes, scores):
        return boxes[nms(boxes[scores > 0.5], scores[scores > 0.5], 0.5)[:4]]

    boxes, scores = scattered_boxes(8)
    program = pumice.compile(torch.export.export(as_module(model), (boxes, scores)), fallback="error")
    for given in (scores, scores * 0, scores.eq(scores.max()).float()):
        assert_matches(program(boxes, given), model(boxes, given))
