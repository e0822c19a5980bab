"""Replaces torchvision's and transformers' functions with opkiln's."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from opkiln._base.rebinding import Binding, rebind, restore
from opkiln._ops import registry
from opkiln.vision._deform import deform_conv2d
from opkiln.vision._nms import batched_nms, nms
from opkiln.vision._roi import ps_roi_align, ps_roi_pool, roi_align, roi_pool
from opkiln.vision._transformers import fused_deformable_attention

_patched: list[Binding] = []
_in_transformers = contextlib.ExitStack()


def patch() -> contextlib.AbstractContextManager[Any]:
    """Makes ``torchvision.ops`` and torchvision's models, built or not, use opkiln's ops.

    transformers' detectors that have been imported or built use ``ms_deform_attn``. On a device for
    which opkiln has no deformable op, the original runs.

    It lasts until ``unpatch()``, or to the end of the block in ``with patch():``. Patching again
    does nothing, and neither does leaving that second block.
    """
    undo = contextlib.ExitStack()
    if not _patched:
        functions = (nms, batched_nms, roi_align, roi_pool, ps_roi_align, ps_roi_pool)
        _patched.extend(rebind([*functions, _deform_conv2d_or_original()], "torchvision."))
        _in_transformers.enter_context(fused_deformable_attention())
        undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Gives torchvision and transformers their own ops back. Without a patch it does nothing."""
    restore(_patched)
    _in_transformers.close()


def _deform_conv2d_or_original() -> Callable[..., torch.Tensor]:
    original = importlib.import_module("torchvision.ops").deform_conv2d
    devices = registry.find("opkiln::deform_conv2d").devices

    @functools.wraps(deform_conv2d)
    def either(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return (deform_conv2d if input.device.type in devices else original)(input, *args, **kwargs)

    return either
