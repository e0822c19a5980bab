"""Ops along a dimension whose size depends on the data, as it does after nms or a mask.

ExecuTorch's own need to know ahead how that size compares with their bounds, or fail when it is 0.
Indexing does neither, so these index.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._ops.torch_internals import depends_on_data

Tensor = torch.Tensor


def has_them(x: Tensor, dim: int = 0, *_others: Any) -> bool:
    return x.dim() > 0 and depends_on_data(x.shape[dim])


def are_split(_x: Tensor, sizes: Sequence[Any], _dim: int = 0) -> bool:
    return any(map(depends_on_data, sizes))


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """As ``index_select``."""
    return torch.ops.aten.index.Tensor(x, [None] * (dim % x.dim()) + [index.flatten()])


def cut(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """As ``x[start:end:step]`` along ``dim``."""
    size = x.shape[dim]

    def clamped(bound: Any) -> Any:
        if isinstance(bound, int) and bound in (0, sys.maxsize):
            return size if bound else 0
        return torch.sym_max(size + bound, 0) if bound < 0 else torch.sym_min(size, bound)

    first = 0 if start is None else clamped(start)
    last = size if end is None else clamped(end)
    count = (torch.sym_max(last - first, 0) + step - 1) // step
    return take(x, dim, torch.arange(count) * step + first)


def split(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    if len(sizes) == 1:
        return [x.clone()]
    starts = itertools.accumulate(sizes, initial=0)
    return [take(x, dim, torch.arange(size) + at) for size, at in zip(sizes, starts, strict=False)]
