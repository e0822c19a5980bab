"""Detection ops, with the signatures of ``torchvision.ops``."""

from opkiln.vision._deform import deform_conv2d, ms_deform_attn
from opkiln.vision._modules import PSRoIAlign, PSRoIPool, RoIAlign, RoIPool
from opkiln.vision._nms import batched_nms, nms, nms_padded
from opkiln.vision._patch import patch, unpatch
from opkiln.vision._roi import ps_roi_align, ps_roi_pool, roi_align, roi_pool

__all__ = [
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "deform_conv2d",
    "ms_deform_attn",
    "nms",
    "nms_padded",
    "patch",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
    "unpatch",
]
