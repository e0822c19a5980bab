"""The levels that a weight is rounded to, in units of its scale: whole numbers, or a table."""

import functools
from typing import Any

import torch

from opkiln._quant.rules import Scheme

_CELLS = 4096


class EvenGrid:
    def __init__(self, bits: int) -> None:
        self._half = 2 ** (bits - 1)

    def round_(self, steps: torch.Tensor) -> torch.Tensor:
        """The nearest levels. It may overwrite ``steps``."""
        return steps.round_().clamp_(-self._half, self._half - 1)

    def codes(self, levels: torch.Tensor) -> torch.Tensor:
        return (levels + self._half).to(torch.uint8)


class TableGrid:
    """Rounds by a lookup in narrow cells, which is much quicker than a search."""

    def __init__(self, table: Any, device: torch.device) -> None:
        ordered, order = torch.tensor(table, dtype=torch.float32, device=device).sort(stable=True)
        self._order, self._boundaries = order.to(torch.uint8), (ordered[:-1] + ordered[1:]) / 2
        self._lowest, highest = min(table), max(table)
        self._cells_per_step = (_CELLS - 1) / (highest - self._lowest)
        centres = torch.linspace(self._lowest, highest, _CELLS, dtype=torch.float32, device=device)
        self._cells = ordered[torch.bucketize(centres, self._boundaries)]

    def round_(self, steps: torch.Tensor) -> torch.Tensor:
        places = steps.sub_(self._lowest).mul_(self._cells_per_step).add_(0.5).nan_to_num_()
        cells = places.clamp_(0, _CELLS - 1).int()
        return self._cells.index_select(0, cells.flatten()).view(cells.shape)

    def codes(self, levels: torch.Tensor) -> torch.Tensor:
        return self._order[torch.bucketize(levels, self._boundaries, out_int32=True)]


Grid = EvenGrid | TableGrid


@functools.lru_cache(maxsize=8)
def grid_of(scheme: Scheme, device: torch.device) -> Grid:
    return EvenGrid(scheme.bits) if scheme.levels is None else TableGrid(scheme.levels, device)


def unit_scales(table: Any, count: int) -> torch.Tensor:
    """Scales to try for a group whose peak is 1, which put it near either end of the table."""
    low, high = min(table), max(table)
    if sorted(table) == sorted(-level for level in table):
        # Both ends are alike. FP4's last gap is so wide that the level before it may serve better.
        return torch.linspace(0.85, 1.55, count) / high
    ends = torch.tensor([low or high, high or low]).repeat(count)[:count]
    return torch.linspace(0.85, 1.2, count) / ends
