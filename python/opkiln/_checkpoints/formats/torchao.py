"""torchao's intx weights, as transformers saves them in safetensors."""

import json

import torch

from opkiln._base.checks import FLOATS, MAX_FEATURES, check_integer
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats.packing import pack_groups, unsigned
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards

_WIDTHS = {f"int{bits}": bits for bits in range(1, 9)}


def _description(shards: Shards, name: str) -> Settings:
    """torchao keeps a tensor's class and attributes in the safetensors header."""
    described = json.loads(shards.metadata.get(f"{name}.weight", "null"))
    if not isinstance(described, dict):
        raise ValueError("the header lacks torchao's description of this weight")
    if (kind := described.get("_type")) != "IntxUnpackedToInt8Tensor":
        raise CheckpointError(
            shards.path,
            f"{name}.weight is torchao's {kind}, and opkiln imports only IntxUnpackedToInt8Tensor",
        )
    return Settings(described, shards.path).section("_data")


def read_layers(shards: Shards, _settings: Settings) -> dict[str, Layer]:
    def read(name: str) -> Packed:
        described = _description(shards, name)
        bits = _WIDTHS[described.section("target_dtype").choice("_data", _WIDTHS)]
        block = described.get("block_size", list)
        if len(block) != 2 or block[0] != 1:
            raise ValueError(f"block_size must be [1, group size], got {block}")
        group_size = check_integer("block_size", block[1], 1, MAX_FEATURES)
        scales = shards.take(f"{name}._weight_scale", FLOATS, (None, None)).read()
        columns = scales.shape[1] * group_size
        values = shards.take(f"{name}._weight_qdata", (torch.int8,), (len(scales), columns))
        signed = shards.take(f"{name}._weight_zero_point", (torch.int8, *FLOATS), scales.shape)
        zeros: torch.Tensor | int = 2 ** (bits - 1)
        offsets = None
        if signed.dtype == torch.int8:
            zeros = unsigned(signed.read(), bits, "zero_point")
        else:
            offsets = -signed.read().float() * scales.float()

        def codes_of(rows: slice) -> torch.Tensor:
            return unsigned(values.read(rows), bits, "qdata")

        weight = pack_groups(codes_of, columns, bits, group_size, scales, zeros, offsets)
        if "activation_quantization" not in described:
            return Packed(weight)
        return Packed(weight, "int8_per_token")

    marked = (name.partition("._weight_") for name in shards.tensors)
    names = list(dict.fromkeys(layer for layer, mark, _ in marked if mark))
    return import_each(shards.path, names, read)
