"""torchvision's detectors, as they are, from a .pte."""

import collections

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn, retinanet, ssdlite
from torchvision.ops import MultiScaleRoIAlign

import opkiln
from support import Calls, needs_executorch, operators_in, runner_outputs

ops = torch.ops.opkiln
CHANNELS, CLASSES = 8, 4
SIZES = {"min_size": 48, "max_size": 64, "image_mean": [0] * 3, "image_std": [1] * 3}


class Pyramid(nn.Module):
    """Two levels. With no biases, a darker picture gives lower scores."""

    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.fine = nn.Conv2d(3, CHANNELS, 8, 8, bias=False)
        self.norm = torchvision.ops.FrozenBatchNorm2d(CHANNELS)
        self.norm.running_var.uniform_(0.01, 0.02)
        self.coarse = nn.Conv2d(CHANNELS, CHANNELS, 2, 2, bias=False)

    def forward(self, x):
        fine = self.norm(self.fine(x))
        return collections.OrderedDict({"0": fine, "1": self.coarse(fine)})


def anchors():
    return anchor_utils.AnchorGenerator(((12,), (28,)), ((0.5, 1.0),) * 2)


def with_scores(layer, gain, bias):
    nn.init.normal_(layer.weight, std=gain)
    nn.init.constant_(layer.bias, bias)


def two_stage():
    def pool(size):
        return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=24)

    model = detection.MaskRCNN(
        Pyramid(),
        rpn_anchor_generator=anchors(),
        rpn_score_thresh=0.51,
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pool(2),
        box_head=faster_rcnn.TwoMLPHead(4 * CHANNELS, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, CLASSES),
        box_score_thresh=0.4,
        box_detections_per_img=8,
        mask_roi_pool=pool(3),
        mask_head=mask_rcnn.MaskRCNNHeads(CHANNELS, [CHANNELS], 1, nn.BatchNorm2d),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(CHANNELS, CHANNELS, CLASSES),
        **SIZES,
    )
    with_scores(model.rpn.head.cls_logits, 2, 0)
    with_scores(model.roi_heads.box_predictor.cls_score, 1, 0)
    return model


def retina():
    head = retinanet.RetinaNetHead(CHANNELS, 2, CLASSES)
    for part in head.children():
        part.conv = nn.Identity()
    with_scores(head.classification_head.cls_logits, 0.05, -3)
    limits = {"score_thresh": 0.2, "topk_candidates": 12, "detections_per_img": 15}
    return detection.RetinaNet(
        Pyramid(), CLASSES, anchor_generator=anchors(), head=head, **limits, **SIZES
    )


def ssd_lite():
    priors = anchor_utils.DefaultBoxGenerator([[2], [2]])
    head = ssdlite.SSDLiteHead([CHANNELS] * 2, [4, 4], CLASSES, nn.BatchNorm2d)
    for level in head.classification_head.module_list:
        with_scores(level[1], 3, 0)
    limits = {"score_thresh": 0.5, "topk_candidates": 6, "detections_per_img": 12}
    colours = SIZES["image_mean"], SIZES["image_std"]
    return detection.ssd.SSD(Pyramid(), priors, (48, 48), CLASSES, *colours, head=head, **limits)


@needs_executorch
@pytest.mark.parametrize("build", [two_stage, retina, ssd_lite])
@torch.no_grad()
def test_a_detector_gives_eagers_results_on_other_pictures(build, tmp_path):
    model, path = build().eval(), tmp_path / "detector.pte"
    opkiln.export(model, ([torch.rand(3, 40, 50)],), path)
    assert not operators_in(path) & {"opkiln::roi_align", "aten::addmm", "aten::convolution"}
    program, counts = opkiln.load_program(path), []
    for brightness in (1, 0, 0.15, 0.3, 0.5, 2):
        picture = torch.rand(3, 40, 50) * brightness
        expected = list(model([picture])[0].values())
        counts.append(len(expected[0]))
        assert_close(program(picture), expected, rtol=1e-4, atol=1e-4)
        if len(counts) <= 2:
            found = runner_outputs(path, [picture], count=len(expected))
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert counts[1] == 0
    assert len(set(counts)) > 2, counts


@needs_executorch
def test_a_threshold_then_nms_then_the_best_few(tmp_path):
    def tail(boxes, scores):
        good = scores > 0.5
        boxes, scores = boxes[good], scores[good]
        keep = torchvision.ops.nms(boxes, scores, 0.5)[:2]
        return boxes[keep], scores[keep] * 2

    boxes = torch.tensor([[0.0, 0, 4, 4]]) + torch.tensor([[0], [5], [10], [0.5]])
    scores = torch.tensor([0.9, 0.8, 0.7, 0.6])
    opkiln.export(Calls(tail), (boxes, scores), tmp_path / "tail.pte")
    program = opkiln.load_program(tmp_path / "tail.pte")
    for scaled in (scores, scores * 0.6, scores * 0.1, scores.flip(0)):
        assert_close(program(boxes, scaled), tail(boxes, scaled))


def test_the_count_after_many_counts_has_a_bound():
    def levels(boxes, scores):
        rows = torch.cat([ops._nonzero(scores > level) for level in range(6)])
        return ops.nms(boxes[rows], scores[rows], 0.5)

    program = torch.export.export(Calls(levels), (torch.ones(3, 4), torch.ones(3)))
    assert max(it.upper for it in program.range_constraints.values()) == 18


def random_boxes(count, side):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) ** 2 * side], 1).clamp(max=side)


@pytest.mark.parametrize("levels", [[2], [2, 3, 4, 5], [2, 4]])
def test_multi_scale_roi_align_is_torchvisions(levels, device):
    features = {str(it): torch.randn(2, 20, 512 >> it, 480 >> it) for it in levels}
    boxes = [
        random_boxes(60, 480),
        torch.tensor([[0.0, 0, 112, 112], [5, 5, 5, 5], [0, 0, 480, 480]]),
    ]
    rois = torch.cat([nn.functional.pad(it, (1, 0), value=i) for i, it in enumerate(boxes)])
    expected = MultiScaleRoIAlign(list(features), (3, 2), 2)(features, boxes, [(512, 480)] * 2)
    pyramid = [it.to(device) for it in features.values()]
    actual = ops.multi_scale_roi_align(pyramid, rois.to(device), levels, 3, 2, 2)
    assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_pasted_masks_are_torchvisions():
    masks, boxes = torch.rand(40, 1, 7, 7), random_boxes(40, 30)
    expected = detection.roi_heads.paste_masks_in_image(masks, boxes, (30, 33))
    assert_close(ops._paste_masks(masks, boxes, 30, 33, 1), expected)
    boxes[:3] = torch.tensor([torch.nan, torch.inf, 99])[:, None]
    assert not ops._paste_masks(masks, boxes, 30, 33, 1)[:3].any()


@pytest.mark.parametrize("k", [0, 1, 7, 200])
def test_top_scores_are_a_stable_sorts_first(k):
    scores = torch.randint(9, (100, 3)) / 8
    scores[5] = torch.nan
    order = scores.nan_to_num(0).argsort(dim=0, descending=True, stable=True)[:k]
    indices = (order * 3 + torch.arange(3)).T.flatten()
    indices = indices[scores.flatten()[indices] > 0.5]
    assert_close(ops._top_scores(scores, 0.5, k), (scores.flatten()[indices], indices))
