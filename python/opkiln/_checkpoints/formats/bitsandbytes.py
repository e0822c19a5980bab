"""bitsandbytes' NF4 and FP4, with or without double quantization, as transformers saves them."""

import math

import torch

from opkiln._base.checks import FLOATS, MAX_FEATURES, check_integer, check_number
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.weight import PackedWeight, ceil_div, join_rows, pack_weight, row_blocks

_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_FLOAT32 = (torch.float32,)


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    settings.refuse("load_in_8bit", "_load_in_8bit")
    states = {name: name + suffix for suffix in _STATES for name in shards.layers_with(suffix)}
    states |= {
        name: name + _STATES[0]  # So that the error says what is missing.
        for name in shards.layers_with(".weight.absmax")
        if name not in states
    }

    def read(name: str) -> Packed:
        text = shards.take(states[name], (torch.uint8,), (None,))
        state = Settings.parse(text.read().numpy().tobytes(), text.path)
        return Packed(_take_weight(shards, f"{name}.weight", state))

    return import_each(shards.path, list(states), read)


def _take_weight(shards: Shards, key: str, state: Settings) -> PackedWeight:
    shape = state.get("shape", list)
    if len(shape) != 2:
        raise ValueError(f"only matrices can be quantized, got shape {shape!r:.80}")
    rows, columns = (check_integer("shape", size, 1, MAX_FEATURES) for size in shape)
    block = state.choice("blocksize", [2**power for power in range(5, 13)])
    # Blocks run on from one row into the next, so a group is what divides both.
    if (size := math.gcd(block, columns)) < 16:
        raise ValueError(f"its {columns} columns must be a multiple of 16")
    levels = shards.take(f"{key}.quant_map", _FLOAT32, (16,)).read()
    scales = _take_scales(shards, key, state, ceil_div(rows * columns, block))
    scales = scales.repeat_interleave(block // size)[: rows * columns // size].view(rows, -1)

    # The bytes are one long column, which may be stored as floats.
    width = shards.tensors[key].dtype.itemsize if key in shards.tensors else 1
    per_row = columns // 2 // width
    stored = shards.take(key, (torch.uint8, torch.int8, *FLOATS), (rows * per_row, 1))

    def pack(part: slice) -> PackedWeight:
        pairs = stored.read(slice(part.start * per_row, part.stop * per_row)).view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(-1, columns)
        return pack_weight(codes, scales[part], group_size=size, levels=levels)

    return join_rows([pack(part) for part in row_blocks(rows, columns)])


def _take_scales(shards: Shards, key: str, state: Settings, count: int) -> torch.Tensor:
    if "nested_blocksize" not in state:
        return shards.take(f"{key}.absmax", FLOATS, (count,)).read().float()
    block = check_integer("nested_blocksize", state.raw("nested_blocksize"), 1, MAX_FEATURES)
    codes = shards.take(f"{key}.absmax", (torch.uint8,), (count,)).read()
    levels = shards.take(f"{key}.nested_quant_map", _FLOAT32, (256,)).read()
    factors = shards.take(f"{key}.nested_absmax", _FLOAT32, (ceil_div(count, block),)).read()
    offset = check_number("nested_offset", state.raw("nested_offset"))
    return levels[codes.int()] * factors[torch.arange(count, device="cpu") // block] + offset
