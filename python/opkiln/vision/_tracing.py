"""Lets torch.export trace torchvision's detectors as they are.

They branch on how many boxes there are, and loop over boxes and classes in Python. While a module
is traced, those parts give way to these, which compute the same with no branch on the data. Each
has the signature of the function that it replaces.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opkiln._base.rebinding import rebind, replaced, restore
from opkiln._ops import ops
from opkiln._ops.torch_internals import depends_on_data
from opkiln.vision._nms import batched_nms
from opkiln.vision._transformers import fused_deformable_attention

Tensor = torch.Tensor
Detections = dict[str, Tensor]
Size = tuple[int, int]


@contextlib.contextmanager
def traceable_detectors() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(fused_deformable_attention())
        if "torchvision.ops" in sys.modules:
            undo.callback(restore, rebind([batched_nms]))
            for owner, name, function in _replacements():
                undo.enter_context(replaced(owner, name, function))
        yield


def _replacements() -> list[tuple[Any, str, Any]]:
    import torchvision
    from torchvision.models import detection

    return [
        (torchvision.ops.MultiScaleRoIAlign, "forward", _multi_scale_roi_align),
        (torchvision.ops.FrozenBatchNorm2d, "forward", _frozen_batch_norm),
        (torch.nn.functional, "batch_norm", _batch_norm),
        (detection._utils.BoxCoder, "decode", _decode),
        (detection.transform, "paste_masks_in_image", _paste_masks),
        (detection.RetinaNet, "postprocess_detections", _retinanet_detections),
        (detection.ssd.SSD, "postprocess_detections", _ssd_detections),
    ]


def _multi_scale_roi_align(
    self: Any, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[Size]
) -> Tensor:
    features = [level for name, level in x.items() if name in self.featmap_names]
    height = max(shape[0] for shape in image_shapes)
    scales = self.scales or [level.shape[-2] / height for level in features]
    levels = [-round(math.log2(scale)) for scale in scales]
    pad = torch.nn.functional.pad
    rois = torch.cat([pad(part, (1, 0), value=image) for image, part in enumerate(boxes)])
    canonical = self.canonical_scale, self.canonical_level
    return ops.multi_scale_roi_align(
        features, rois, levels, *self.output_size, self.sampling_ratio, *canonical
    )


def _frozen_batch_norm(self: Any, x: Tensor) -> Tensor:
    """As one op, which a delegate folds into the convolution before it."""
    return torch.nn.functional.batch_norm(
        x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
    )


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Without the test for an empty batch, where that is a RoI head's."""
    rest = weight, bias, running_mean, running_var, training, momentum, eps
    if depends_on_data(input.shape[0]):
        return torch.native_batch_norm(input, *rest)[0]
    return torch.batch_norm(input, *rest, False)


def _decode(self: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Tensor:
    decoded: Tensor = self.decode_single(rel_codes.flatten(1), torch.cat(boxes))
    return decoded.unflatten(1, (decoded.shape[1] // 4, 4))


def _paste_masks(masks: Tensor, boxes: Tensor, img_shape: Size, padding: int = 1) -> Tensor:
    return ops._paste_masks(masks, boxes, *img_shape, padding)


def _retinanet_detections(
    self: Any,
    head_outputs: dict[str, list[Tensor]],
    anchors: list[list[Tensor]],
    image_shapes: list[Size],
) -> list[Detections]:
    classes, detections = head_outputs["cls_logits"][0].shape[-1], []
    for image, shape in enumerate(image_shapes):
        found, start = [], 0
        for logits in head_outputs["cls_logits"]:
            column = logits[image].sigmoid().reshape(-1, 1)
            scores, indices = ops._top_scores(column, self.score_thresh, self.topk_candidates)
            found.append((scores, indices + start))
            start += column.shape[0]
        scores, indices = map(torch.cat, zip(*found, strict=True))
        # All of them, but under one count: every op on a sum of counts is slow to export.
        every = ops._nonzero(indices >= 0)
        scores, (rows, labels) = scores[every], _divmod(indices[every], classes)
        codes = torch.cat([level[image] for level in head_outputs["bbox_regression"]])
        decoded = self.box_coder.decode_single(codes[rows], torch.cat(anchors[image])[rows])
        boxes = _clip(decoded, shape)
        detections.append(_survivors(self, boxes, scores, labels))
    return detections


def _ssd_detections(
    self: Any,
    head_outputs: dict[str, Tensor],
    image_anchors: list[Tensor],
    image_shapes: list[Size],
) -> list[Detections]:
    objects = head_outputs["cls_logits"].softmax(-1)[..., 1:]  # Class 0 is the background.
    detections = []
    for image, shape in enumerate(image_shapes):
        codes = head_outputs["bbox_regression"][image]
        boxes = _clip(self.box_coder.decode_single(codes, image_anchors[image]), shape)
        scores, indices = ops._top_scores(objects[image], self.score_thresh, self.topk_candidates)
        rows, labels = _divmod(indices, objects.shape[-1])
        detections.append(_survivors(self, boxes[rows], scores, labels + 1))
    return detections


def _divmod(indices: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    rows = indices.div(divisor, rounding_mode="floor")
    return rows, indices - rows * divisor


def _clip(boxes: Tensor, shape: Sequence[int]) -> Tensor:
    import torchvision

    clipped: Tensor = torchvision.ops.clip_boxes_to_image(boxes, shape)
    return clipped


def _survivors(detector: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
    keep = ops.nms(boxes, scores, detector.nms_thresh, labels)[: detector.detections_per_img]
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}
