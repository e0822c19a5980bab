"""NVFP4, as NVIDIA's Model Optimizer exports it."""

import torch

from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats import fp4
from opkiln._checkpoints.formats.compressed_tensors import (
    ACTIVATIONS_REMEDY,
    drop_activation_scales,
    take_global_scale,
)
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4")


def _scheme(settings: Settings) -> Settings:
    """hf_quant_config.json keeps it in a section, and config.json doesn't."""
    return settings.overlaid_on(settings.section("quantization"))


def check_activations(_shards: Shards, settings: Settings) -> None:
    scheme = _scheme(settings)
    if scheme.choice("quant_algo", _ALGORITHMS) == "nvfp4":
        raise settings.error(f"it rounds its inputs to float4, {ACTIVATIONS_REMEDY}")
    if scheme.raw("kv_cache_quant_algo") or scheme.raw("kv_cache_scheme"):
        raise settings.error(f"it rounds keys and values, {ACTIVATIONS_REMEDY}")


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    _scheme(settings).choice("quant_algo", _ALGORITHMS)
    drop_activation_scales(shards)

    def read(name: str) -> Packed:
        scales = shards.take_float8(f"{name}.weight_scale", (None, None)).read()
        shape = (len(scales), scales.shape[1] * fp4.NV_GROUP_SIZE // 2)
        pairs = shards.take(f"{name}.weight", (torch.uint8,), shape)
        factor = take_global_scale(shards, f"{name}.weight_scale_2")
        return Packed(fp4.pack_nvfp4(pairs.read, scales, factor))

    names = shards.layers_with(".weight_scale") + shards.layers_with(".weight_scale_2")
    return import_each(shards.path, list(dict.fromkeys(names)), read)
