"""Quantizes a weight again after it has changed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from opkiln._base import checks
from opkiln._quant.weight import (
    TILE_COLUMNS,
    TILE_ROWS,
    PackedWeight,
    join_rows,
    pack_weight,
    quantize_weight,
    row_blocks,
)


def quantize_merged(read: Callable[[slice], torch.Tensor], shape: Sequence[int]) -> PackedWeight:
    """Quantizes a dequantized weight plus an adapter's update, to 8 bits.

    The update is smaller than a step of the old grid, so rounding to the nearest value would erase
    it. Stochastic rounding keeps it on average, however small it is.
    """
    random = torch.Generator().manual_seed(0)

    def pack(rows: slice) -> PackedWeight:
        w = read(rows).to("cpu", torch.float32)
        if not checks.all_finite(w):
            raise ValueError("the merged weight holds NaN or infinity")
        groups = F.pad(w, (0, -shape[1] % TILE_COLUMNS)).unflatten(1, (-1, TILE_COLUMNS))
        # bfloat16 has float32's range. The divisor leaves room for its rounding.
        scales = (groups.abs().amax(2) / 126).bfloat16()
        steps = (groups / scales.float().unsqueeze(2)).nan_to_num()
        codes = (steps + torch.rand(steps.shape, generator=random)).floor().clamp(-128, 127) + 128
        return pack_weight(codes.byte().flatten(1)[:, : shape[1]], scales, None, 8, TILE_COLUMNS)

    return join_rows([pack(rows) for rows in row_blocks(*shape)])


def quantize_resized(old: PackedWeight, values: torch.Tensor) -> PackedWeight:
    """Quantizes ``values``, which is ``old`` with rows added or cut, in the scheme of ``old``.

    The rows of both keep their codes, unless ``old`` has a form that only an import makes.
    """
    scheme: Any = (old.bits, old.group_size, old.offsets is None and old.zeros is None)
    if old.levels is not None:
        scheme = (old.bits, old.group_size, True, old.levels)
    if any(it is not None for it in (old.zeros, old.super_scales, old.permutation, old.zero_point)):
        return quantize_weight(values, *scheme)
    kept = min(old.out_features, len(values))
    tiles, lanes = divmod(kept, TILE_ROWS)
    rest = quantize_weight(values[tiles * TILE_ROWS :], *scheme)
    if rest._tiled().keys() != old._tiled().keys():
        return quantize_weight(values, *scheme)
    fields: dict[str, Any] = {}
    for name, tensor in old._tiled().items():
        fields[name] = torch.cat([tensor[:tiles], getattr(rest, name)])
        if lanes:  # The last dimension counts the rows of a tile.
            fields[name][tiles, ..., :lanes] = tensor[tiles, ..., :lanes]
    return dataclasses.replace(old, out_features=len(values), **fields)
