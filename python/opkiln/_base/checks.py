"""Argument checks whose errors name the argument."""

import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch

from opkiln._base.limits import ACTIVATIONS as ACTIVATIONS

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
MAX_FEATURES = 2**30


def check_tensor(name: str, value: Any, dtypes: Collection[torch.dtype], rank: int) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.dim() != rank or value.layout != torch.strided:
        raise ValueError(f"{name} must be dense with {rank} dimensions, got {list(value.shape)}")


def check_integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {value}")
    return operator.index(value)


def check_number(name: str, value: Any) -> float:
    """Takes numpy's too."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None


def check_bits(bits: Any) -> int:
    return check_integer("bits", bits, 1, 8)


def check_group_size(group_size: Any, in_features: int = 0) -> int:
    """None, one group for each row, becomes a size that covers the row."""
    if group_size is None:
        return max(-(-in_features // 32), 1) * 32
    size = check_integer("group_size", group_size, 16, MAX_FEATURES)
    if size != 16 and size % 32 != 0:
        raise ValueError(f"group_size must be 16, a multiple of 32 or None, got {group_size}")
    return size


def check_activations(activations: Any) -> None:
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations must be one of {ACTIVATIONS}, got {activations!r}")


def check_device(name: str, value: Any) -> torch.device:
    """Also gives a GPU its index."""
    try:
        return torch.empty(0, device=value).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"{name} {value} is not available: {error}") from None


def all_finite(tensor: torch.Tensor) -> bool:
    # aminmax keeps NaN and, unlike isfinite, makes no tensor of the same size.
    return tensor.numel() == 0 or all(bool(end.isfinite()) for end in tensor.aminmax())
