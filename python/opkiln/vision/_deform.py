"""The deformable ops, which sample their input bilinearly at learned places."""

from collections.abc import Sequence
from typing import Any

import torch

from opkiln._ops import ops
from opkiln._ops.calls import call

Pair = int | Sequence[int]

_deform_conv2d = ops.deform_conv2d.default
_ms_deform_attn = ops.ms_deform_attn.default
_level_shapes = ops._level_shapes.default
_MOST_LEVELS = 16  # Whose sides fit in an op's list of integers.


def _as_pair(value: Any) -> list[int]:
    return list(value) if hasattr(value, "__iter__") else [value, value]


@torch.fx.wrap
def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """A convolution whose samples each move by an offset: ``[N, O, OH, OW]``.

    Args:
        input: ``[N, C, H, W]``.
        offset: ``[N, offset_groups * KH * KW * 2, OH, OW]``, as ``(y, x)`` in pixels.
        weight: ``[O, C / groups, KH, KW]``.
        bias: ``[O]``.
        stride: as for ``conv2d``, as are ``padding`` and ``dilation``.
        mask: a factor for each sample, ``[N, offset_groups * KH * KW, OH, OW]``.
    """
    if bias is not None:
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [{weight.shape[0]}], got {list(bias.shape)}")
        bias = bias[:, None, None]
    geometry = map(_as_pair, (stride, padding, dilation))
    # Autocast may widen the input to the weight's dtype.
    return call(_deform_conv2d, input, offset, weight, *geometry, mask, bias).to(input.dtype)


@torch.fx.wrap
def ms_deform_attn(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor | Sequence[Sequence[int]],
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    """Deformable DETR's multi-scale attention: ``[B, Q, heads * D]``.

    Args:
        value: ``[B, S, heads, D]``, the pixels of one level after another, row by row.
        spatial_shapes: ``[L, 2]``, each level's height and width. Their products add up to ``S``.
        sampling_locations: ``[B, Q, heads, L, P, 2]``, as ``(x, y)``. A level is from 0 to 1, and
            has zeros around it.
        attention_weights: ``[B, Q, heads, L, P]``.
    """
    shapes = _beside(value, spatial_shapes)
    return call(_ms_deform_attn, value, shapes, sampling_locations, attention_weights)


def _beside(value: torch.Tensor, shapes: torch.Tensor | Sequence[Sequence[int]]) -> torch.Tensor:
    """As int64 on ``value``'s device. A copy to a GPU would wait for it, and break a CUDA graph."""
    if isinstance(shapes, torch.Tensor):
        if shapes.device == value.device or not shapes.is_cpu:
            return shapes.long() if shapes.dtype == torch.int32 else shapes
        shapes = shapes.tolist()
    if value.is_cuda and len(shapes) <= _MOST_LEVELS and not torch.compiler.is_compiling():
        return call(_level_shapes, value, [side for it in shapes for side in it], len(shapes))
    return torch.tensor(shapes, device=value.device)
