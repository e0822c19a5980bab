"""The four RoI ops. They compute in float32 or better, so autocast leaves their inputs alone."""

from collections.abc import Sequence
from typing import Any

import torch

from opkiln._ops import ops
from opkiln._ops.calls import call

Boxes = torch.Tensor | Sequence[torch.Tensor]
OutputSize = int | Sequence[int]

_roi_align = ops.roi_align.default
_roi_pool = ops.roi_pool.default
_ps_roi_align = ops.ps_roi_align.default
_ps_roi_pool = ops.ps_roi_pool.default


def _as_rois(boxes: Boxes) -> torch.Tensor:
    if isinstance(boxes, torch.Tensor):
        return boxes
    if not isinstance(boxes, list | tuple):
        raise TypeError(f"boxes must be a tensor or a list of them, got {type(boxes).__name__}")
    if not boxes:
        raise ValueError("boxes must hold a tensor for each image, got an empty list")
    for image, part in enumerate(boxes):
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"boxes[{image}] must be a tensor, got {type(part).__name__}")
        if part.dim() != 2 or part.shape[1] != 4:
            raise ValueError(f"boxes[{image}] must have shape [L, 4], got {list(part.shape)}")
    # Never the boxes' own 16 bits, in which image 257 would become 256.
    dtype = torch.float64 if any(part.dtype == torch.float64 for part in boxes) else torch.float32
    pad = torch.nn.functional.pad
    return torch.cat([pad(part.to(dtype), (1, 0), value=image) for image, part in enumerate(boxes)])


def _as_pair(output_size: Any) -> Sequence[int]:
    pair = tuple(output_size) if hasattr(output_size, "__iter__") else (output_size, output_size)
    if len(pair) != 2 or not all(hasattr(side, "__index__") for side in pair):
        raise TypeError(f"output_size must be an integer or two, got {output_size!r}")
    return pair


@torch.fx.wrap
def roi_align(
    input: torch.Tensor,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> torch.Tensor:
    """Cuts each box into bins and averages bilinear samples in each: ``[K, C, *output_size]``.

    Args:
        input: ``[N, C, H, W]``, with any strides.
        boxes: ``[K, 5]`` as ``(image, x1, y1, x2, y2)``, or a list with an ``[L, 4]`` for each
            image. A box with a coordinate that is not finite gives zeros. An image out of range
            is an error on the CPU, and gives zeros on a GPU.
        output_size: the bins along each side, or ``(height, width)``.
        spatial_scale: turns the boxes' coordinates into pixels of ``input``.
        sampling_ratio: samples along each side of a bin. Zero or less takes about one a pixel.
        aligned: whether a pixel's centre is at 0.5 rather than 0.
    """
    rois, size = _as_rois(boxes), _as_pair(output_size)
    return call(_roi_align, input, rois, spatial_scale, *size, sampling_ratio, aligned)


@torch.fx.wrap
def roi_pool(
    input: torch.Tensor, boxes: Boxes, output_size: OutputSize, spatial_scale: float = 1.0
) -> torch.Tensor:
    """The maximum of each bin's pixels: ``[K, C, *output_size]``. Arguments as for roi_align."""
    return call(_roi_pool, input, _as_rois(boxes), spatial_scale, *_as_pair(output_size))[0]


@torch.fx.wrap
def ps_roi_align(
    input: torch.Tensor,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> torch.Tensor:
    """An aligned roi_align whose bins each read their own channels: ``[K, C / bins, *size]``."""
    rois, size = _as_rois(boxes), _as_pair(output_size)
    return call(_ps_roi_align, input, rois, spatial_scale, *size, sampling_ratio)


@torch.fx.wrap
def ps_roi_pool(
    input: torch.Tensor, boxes: Boxes, output_size: OutputSize, spatial_scale: float = 1.0
) -> torch.Tensor:
    """The mean of each bin's pixels in its own channels: ``[K, C / bins, *output_size]``."""
    return call(_ps_roi_pool, input, _as_rois(boxes), spatial_scale, *_as_pair(output_size))
