"""Elementwise ops."""

import torch

from opkiln._ops import ops
from opkiln._ops.calls import call

_erfinv = ops.erfinv.default


def erfinv(x: torch.Tensor) -> torch.Tensor:
    """The inverse error function of each element: infinite at -1 and 1, and NaN beyond.

    In float32 it is within 3 units in the last place, with the same bits on the CPU and CUDA.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    return call(_erfinv, x)
