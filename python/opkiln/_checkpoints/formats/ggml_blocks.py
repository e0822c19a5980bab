"""ggml's block types. Each decoder takes uint8 ``[rows, blocks, bytes]``."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from opkiln._base import checks
from opkiln._checkpoints.formats.fp4 import mx_scales
from opkiln._ops import ops
from opkiln._quant.levels import as_tensor, check_levels
from opkiln._quant.weight import PackedWeight, tile_groups

Tensor = torch.Tensor


class _Decoded(NamedTuple):
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    super_scales: Tensor | None = None


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """ggml's usual order: each ``run`` bytes give their lowest field, then their next."""
    runs = data.unflatten(-1, (-1, run))
    parts = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(parts, dim=-2).flatten(-3)


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _scale_and_minimum(data: Tensor) -> Tensor:
    """The K types subtract their minimum where we add an offset."""
    return _halves(data) * torch.tensor([1, -1], dtype=torch.float16)


def _q4_0(blocks: Tensor) -> _Decoded:
    scale, codes = blocks.split([2, 16], dim=-1)
    return _Decoded(_fields(codes, 4, 16), _halves(scale))


def _q4_1(blocks: Tensor) -> _Decoded:
    scale, offset, codes = blocks.split([2, 2, 16], dim=-1)
    return _Decoded(_fields(codes, 4, 16), _halves(scale), _halves(offset))


def _q5_0(blocks: Tensor) -> _Decoded:
    scale, high, low = blocks.split([2, 4, 16], dim=-1)
    return _Decoded(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _halves(scale))


def _q5_1(blocks: Tensor) -> _Decoded:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], dim=-1)
    codes = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return _Decoded(codes, _halves(scale), _halves(offset))


def _q8_0(blocks: Tensor) -> _Decoded:
    scale, signed = blocks.split([2, 32], dim=-1)
    return _Decoded(signed ^ 0x80, _halves(scale))


def _q2_k(blocks: Tensor) -> _Decoded:
    steps, codes, factors = blocks.split([16, 64, 4], dim=-1)
    return _Decoded(_fields(codes, 2, 32), steps & 15, steps >> 4, _scale_and_minimum(factors))


def _q3_k(blocks: Tensor) -> _Decoded:
    high, low, steps_low, steps_high, factor = blocks.split([32, 64, 8, 4, 2], dim=-1)
    steps = (_fields(steps_low, 4, 8) | _fields(steps_high, 2, 4) << 4) - 32
    return _Decoded(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, steps, None, _halves(factor))


def _six_bit_steps(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums. The last four of each keep two bits atop the first four."""
    scales, minimums, rest = data.split(4, dim=-1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=-1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], dim=-1),
    )


def _q4_k(blocks: Tensor) -> _Decoded:
    factors, steps, codes = blocks.split([4, 12, 128], dim=-1)
    return _Decoded(_fields(codes, 4, 32), *_six_bit_steps(steps), _scale_and_minimum(factors))


def _q5_k(blocks: Tensor) -> _Decoded:
    factors, steps, high, low = blocks.split([4, 12, 32, 128], dim=-1)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _Decoded(codes, *_six_bit_steps(steps), _scale_and_minimum(factors))


def _q6_k(blocks: Tensor) -> _Decoded:
    low, high, steps, factor = blocks.split([128, 64, 16, 2], dim=-1)
    return _Decoded(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, steps, None, _halves(factor))


def _iq4_xs(blocks: Tensor) -> _Decoded:
    factor, steps_high, steps_low, codes = blocks.split([2, 2, 4, 128], dim=-1)
    steps = (_fields(steps_low, 4, 1) | _fields(steps_high, 2, 1) << 4) - 32
    return _Decoded(_fields(codes, 4, 16), steps, None, _halves(factor))


def _mxfp4(blocks: Tensor) -> _Decoded:
    exponent, pairs = blocks.split([1, 16], dim=-1)
    codes = _fields(pairs, 4, 16)
    return _Decoded(codes, mx_scales(exponent, codes))


def _nvfp4(blocks: Tensor) -> _Decoded:
    scales, codes = blocks.split([4, 32], dim=-1)
    # ggml drops the sign, and reads NaN as zero.
    halves = (scales & 0x7F).view(torch.float8_e4m3fn).half().nan_to_num(0)
    return _Decoded(_fields(codes, 4, 8), halves)


class BlockType(NamedTuple):
    decode: Callable[[Tensor], _Decoded]
    bits: int
    group_size: int = 32
    levels: str | None = None

    def pack(self, blocks: Tensor) -> PackedWeight:
        codes, scales, offsets, super_scales = self.decode(blocks)
        floats = (scales, offsets) if super_scales is None else (super_scales,)
        if not all(checks.all_finite(values) for values in floats if values is not None):
            raise ValueError("its scales hold NaN or infinity")

        def tiled(steps: Tensor) -> Tensor:
            return tile_groups(
                (steps if super_scales is None else steps.view(torch.int8)).flatten(1)
            )

        weight = PackedWeight(
            codes=ops._pack_codes(codes.flatten(1), self.bits),
            scales=tiled(scales),
            super_scales=None if super_scales is None else tile_groups(super_scales),
            out_features=len(codes),
            in_features=codes[0].numel(),
            bits=self.bits,
            group_size=self.group_size,
            levels=as_tensor(check_levels(self.levels)),
        )
        if offsets is None:
            return weight
        return dataclasses.replace(weight, offsets=tiled(offsets), zero_point=0)


BLOCK_TYPES = {
    "Q4_0": BlockType(_q4_0, 4),
    "Q4_1": BlockType(_q4_1, 4),
    "Q5_0": BlockType(_q5_0, 5),
    "Q5_1": BlockType(_q5_1, 5),
    "Q8_0": BlockType(_q8_0, 8),
    "Q2_K": BlockType(_q2_k, 2, 16),
    "Q3_K": BlockType(_q3_k, 3, 16),
    "Q4_K": BlockType(_q4_k, 4),
    "Q5_K": BlockType(_q5_k, 5),
    "Q6_K": BlockType(_q6_k, 6, 16),
    "IQ4_NL": BlockType(_q4_0, 4, levels="iq4"),
    "IQ4_XS": BlockType(_iq4_xs, 4, levels="iq4"),
    "MXFP4": BlockType(_mxfp4, 4, levels="fp4"),
    "NVFP4": BlockType(_nvfp4, 4, 16, "fp4"),
}
