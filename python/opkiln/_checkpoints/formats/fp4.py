"""MXFP4 and NVFP4, which several packages store alike: E2M1 codes, under scales of one byte."""

import dataclasses
from collections.abc import Callable

import torch

from opkiln._base import checks
from opkiln._quant.weight import (
    SUPER_GROUP_SIZE,
    PackedWeight,
    ceil_div,
    fits_exactly,
    join_rows,
    pack_weight,
    row_blocks,
    tile_groups,
)

MX_GROUP_SIZE = 32
NV_GROUP_SIZE = 16

# Gives a block of rows: uint8, or wider words, with the first code in the lowest four bits.
Reader = Callable[[slice], torch.Tensor]


def _codes(pairs: torch.Tensor) -> torch.Tensor:
    pairs = pairs.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)


def mx_scales(exponents: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """E8M0 as bfloat16. A group of zeros gets zero: its own is often too small for float16."""
    bits = (exponents.short() << 7).clamp_(min=1 << 6)  # 2^-127 is subnormal.
    is_used = (codes & 7).view(*exponents.shape, MX_GROUP_SIZE).amax(dim=-1) != 0
    return (bits * (is_used | (exponents == 255))).view(torch.bfloat16)


def with_float16_scales(weight: PackedWeight) -> PackedWeight:
    """If that changes no value. The kernels for one token read them where they lie."""
    if weight.scales.dtype != torch.bfloat16 or not fits_exactly(weight.scales, torch.float16):
        return weight
    return dataclasses.replace(weight, scales=weight.scales.half())


def pack_mxfp4(read: Reader, exponents: torch.Tensor) -> PackedWeight:
    """``exponents`` is uint8 ``[N, K / 32]``."""

    def pack(rows: slice) -> PackedWeight:
        codes = _codes(read(rows))
        return pack_weight(codes, mx_scales(exponents[rows], codes), levels="fp4")

    blocks = row_blocks(len(exponents), exponents.shape[1] * MX_GROUP_SIZE)
    return with_float16_scales(join_rows([pack(rows) for rows in blocks]))


def pack_nvfp4(read: Reader, scales: torch.Tensor, factor: torch.Tensor | None) -> PackedWeight:
    """``scales`` is the bytes of E4M3, ``[N, K / 16]``, and ``factor`` multiplies them all."""

    def pack(rows: slice) -> PackedWeight:
        halves = scales[rows].view(torch.float8_e4m3fn).half()
        return pack_weight(_codes(read(rows)), halves, group_size=NV_GROUP_SIZE, levels="fp4")

    rows, columns = len(scales), scales.shape[1] * NV_GROUP_SIZE
    weight = join_rows([pack(block) for block in row_blocks(rows, columns)])
    return weight if factor is None else with_row_factors(weight, factor.reshape(1).expand(rows))


def with_row_factors(weight: PackedWeight, factors: torch.Tensor) -> PackedWeight:
    """NVFP4's global scale. Each row has a copy, so that layers and experts can be joined."""
    if not checks.all_finite(factors):
        raise ValueError("its global scale is NaN or gives infinity")
    spread = factors.float()[:, None, None].expand(
        -1, ceil_div(weight.in_features, SUPER_GROUP_SIZE), 1
    )
    return dataclasses.replace(weight, super_scales=tile_groups(spread))
