"""Takes other formats' bit fields apart, and puts their codes and scales in our layout."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

from opkiln._base import checks
from opkiln._quant.weight import (
    PackedWeight,
    ceil_div,
    join_rows,
    pack_weight,
    row_blocks,
    tile_groups,
)

WORDS = (torch.int32, torch.uint32)


def stream_words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def unpack_stream(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """uint8 ``[R, count]`` from rows of words in which value ``i`` starts at bit ``i * bits``."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    # Any `bits` bytes hold eight values.
    data = F.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    values = data.new_empty(*data.shape[:2], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        value = data[..., byte] >> shift
        if shift + bits > 8:
            value |= data[..., byte + 1] << (8 - shift)
        values[..., index] = value & (2**bits - 1)
    return values.flatten(1)[:, :count]


def sort_by_group(
    groups: torch.Tensor | None, columns: int, group_size: int
) -> torch.Tensor | None:
    """The permutation that makes each group's columns adjacent, if they are not already."""
    if groups is None:
        return None
    ordered, permutation = groups.long().sort(stable=True)
    if not torch.equal(ordered, torch.arange(columns) // group_size):
        raise ValueError(f"g_idx must put {group_size} columns in each group, as the config says")
    return None if torch.equal(ordered, groups.long()) else permutation


def pack_groups(
    codes_of: Callable[[slice], torch.Tensor],
    columns: int,
    bits: int,
    group_size: int,
    scales: torch.Tensor,
    zeros: torch.Tensor | int,
    offsets: torch.Tensor | None = None,
    permutation: torch.Tensor | None = None,
) -> PackedWeight:
    """``w = scale * (code - zero) + offset``. ``codes_of`` unpacks a block of rows."""
    repeats = 1
    if group_size >= columns:
        group_size = checks.check_group_size(None, columns)
    elif group_size % 16 != 0:
        raise ValueError(f"groups must be a multiple of 16 columns, got {group_size}")
    elif group_size % 32 != 0:
        repeats, group_size = group_size // 16, 16

    def regroup(values: torch.Tensor) -> torch.Tensor:
        return values.repeat_interleave(repeats, dim=1)[:, : ceil_div(columns, group_size)]

    def pack(rows: slice) -> PackedWeight:
        codes = codes_of(rows) if permutation is None else codes_of(rows)[:, permutation]
        shifts = None if offsets is None else regroup(offsets[rows])
        return pack_weight(codes, regroup(scales[rows]), shifts, bits, group_size)

    weight = join_rows([pack(rows) for rows in row_blocks(len(scales), columns)])
    if permutation is not None:
        weight = dataclasses.replace(weight, permutation=permutation.int())
    # Symmetric checkpoints repeat one zero point, which then needs no memory.
    if isinstance(zeros, torch.Tensor):
        if zeros.min() != zeros.max():
            return dataclasses.replace(weight, zeros=tile_groups(regroup(zeros)))
        zeros = int(zeros.max())
    return dataclasses.replace(weight, zero_point=None if zeros == 2 ** (bits - 1) else zeros)


def unsigned(values: torch.Tensor, bits: int, name: str) -> torch.Tensor:
    """Signed values of ``bits`` bits as codes."""
    half = 2 ** (bits - 1)
    if int(values.min()) < -half or int(values.max()) >= half:
        raise ValueError(f"{name} must be from {-half} to {half - 1} at {bits} bits")
    return values.view(torch.uint8) + half
