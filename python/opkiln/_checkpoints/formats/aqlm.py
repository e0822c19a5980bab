"""AQLM, whose tensors our kernels take as they are."""

import torch

from opkiln._base.checks import FLOATS
from opkiln._checkpoints.contents import Aqlm, Layer, import_each
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.aqlm.layer import check_layer

_CODES = (torch.int8, torch.uint8, torch.int16)


def take_layer(
    shards: Shards, name: str, codebook_shape: tuple[int | None, ...], swapped: bool = False
) -> Aqlm:
    codebooks = shards.take(f"{name}.codebooks", FLOATS, codebook_shape).read()
    scales = shards.take(f"{name}.scales", FLOATS, (None, 1, 1, 1)).read()
    sizes = (None, len(scales)) if swapped else (len(scales), None)
    codes = shards.take(f"{name}.codes", _CODES, (*sizes, len(codebooks))).read()
    layer = Aqlm(codes.transpose(0, 1).contiguous() if swapped else codes, codebooks, scales)
    check_layer(*layer, None)
    return layer


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    bits = settings.choice("nbits_per_codebook", range(1, 17))
    shape = (
        settings.get("num_codebooks", int),
        2**bits,
        settings.get("out_group_size", int, 1),
        settings.get("in_group_size", int),
    )
    names = shards.layers_with(".codes")
    # A model that was saved after it ran on a CPU has the first two axes of all its 8-bit codes
    # swapped. Square codes look the same either way, so the others speak for them.
    swapped = bits == 8 and any(
        shards.tensors[f"{name}.codes"].shape[:1] != scales.shape[:1]
        for name in names
        if (scales := shards.tensors.get(f"{name}.scales")) is not None
    )
    return import_each(shards.path, names, lambda name: take_layer(shards, name, shape, swapped))
