"""Replaces torchvision's functions with opkiln's."""

import contextlib
from typing import Any

from opkiln._base.rebinding import Binding, rebind, restore
from opkiln.vision._nms import batched_nms, nms
from opkiln.vision._roi import ps_roi_align, ps_roi_pool, roi_align, roi_pool

_patched: list[Binding] = []


def patch() -> contextlib.AbstractContextManager[Any]:
    """Makes ``torchvision.ops`` and torchvision's models, built or not, use opkiln's ops.

    It lasts until ``unpatch()``, or to the end of the block in ``with patch():``. Patching again
    does nothing, and neither does leaving that second block.
    """
    undo = contextlib.ExitStack()
    if not _patched:
        functions = (nms, batched_nms, roi_align, roi_pool, ps_roi_align, ps_roi_pool)
        _patched.extend(rebind(functions, "torchvision."))
        undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Gives torchvision its own ops back. Without a patch it does nothing."""
    restore(_patched)
