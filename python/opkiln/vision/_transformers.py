"""Puts ms_deform_attn into transformers' detectors, each of which has its own copy of it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln._base.rebinding import replaced
from opkiln._ops import registry
from opkiln.vision._deform import ms_deform_attn

# The parameters whose meaning is known here. A function with any other is left alone.
_NEEDED = ("value", "value_spatial_shapes", "sampling_locations", "attention_weights")
_OTHERS = ("self", "value_spatial_shapes_list", "level_start_index", "im2col_step")
_KNOWN = {*_NEEDED, *_OTHERS, "num_points_list", "method"}


@contextlib.contextmanager
def fused_deformable_attention() -> Iterator[None]:
    """In each model whose module has been imported."""
    with contextlib.ExitStack() as undo:
        for owner, name in _attentions():
            original = getattr(owner, name)
            if set(_NEEDED) <= inspect.signature(original).parameters.keys() <= _KNOWN:
                undo.enter_context(replaced(owner, name, _fused(original)))
        yield


def _attentions() -> Iterator[tuple[Any, str]]:
    for path, module in list(sys.modules.items()):
        if not (path.startswith("transformers.models.") and ".modeling_" in path):
            continue
        if "MultiScaleDeformableAttention" in vars(module):
            yield module.MultiScaleDeformableAttention, "forward"
        for name in ("multi_scale_deformable_attention", "multi_scale_deformable_attention_v2"):
            if name in vars(module):
                yield module, name


def _fused(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    names = list(inspect.signature(original).parameters)
    devices = registry.find("opkiln::ms_deform_attn").devices

    @functools.wraps(original)
    def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = dict(zip(names, args, strict=False)) | kwargs
        value, shapes, locations, weights = (given[name] for name in _NEEDED)
        if value.device.type not in devices or given.get("method", "default") != "default":
            return original(*args, **kwargs)
        if counts := given.get("num_points_list"):
            locations, weights = _by_level(locations, counts), _by_level(weights, counts)
        return ms_deform_attn(value, shapes, locations, weights)

    return attention


def _by_level(points: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """From all levels' points in dimension 3. A level with fewer gets more, of zero weight."""
    most = max(counts)
    if min(counts) == most:
        return points.unflatten(3, (len(counts), most))
    later = (0, 0) * (points.dim() - 4)
    pad = torch.nn.functional.pad
    return torch.stack(
        [pad(it, (*later, 0, most - it.shape[3])) for it in points.split(counts, 3)], 3
    )
