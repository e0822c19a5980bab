"""Non-maximum suppression."""

import torch

from opkiln._ops import ops
from opkiln._ops.calls import call

_nms = ops.nms.default
_nms_padded = ops.nms_padded.default


def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """The int64 indices of the boxes that survive, by falling score.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``.
        scores: ``[N]``. NaN is the highest, and of equal scores the lower index wins.
        iou_threshold: a box is dropped if its intersection over union with a kept one exceeds this.
    """
    return call(_nms, boxes, scores, iou_threshold)


def batched_nms(
    boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    """As ``nms``, but a box suppresses only those with the same entry in ``idxs``, ``[N]``."""
    if boxes.dim() != 2 and boxes.numel() == 0:  # Such as torch.tensor([]), as in torchvision.
        return boxes.new_empty(0, dtype=torch.int64)
    return call(_nms, boxes, scores, iou_threshold, idxs)


def nms_padded(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    idxs: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As ``nms``, or ``batched_nms`` with ``idxs``, but it never waits for the GPU.

    Returns ``N`` indices, the survivors' and then -1, and the count of survivors as a tensor.
    Their sizes are fixed, so a CUDA graph can hold the call.
    """
    return call(_nms_padded, boxes, scores, iou_threshold, idxs)
