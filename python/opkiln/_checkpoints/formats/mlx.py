"""MLX's affine, MXFP4 and NVFP4 modes, as mlx-lm writes them."""

import torch

from opkiln._base.checks import FLOATS, MAX_FEATURES, check_integer
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats import fp4
from opkiln._checkpoints.formats.packing import WORDS, pack_groups, stream_words, unpack_stream
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards

_WIDTHS = (2, 3, 4, 5, 6, 8)


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    def read(name: str) -> Packed:
        has_own = isinstance(settings.raw(name), dict)
        scheme = settings.section(name) if has_own else settings
        if (mode := scheme.choice("mode", ("affine", "mxfp4", "nvfp4"), "affine")) != "affine":
            return _take_fp4(shards, name, mode == "mxfp4")
        bits = scheme.choice("bits", _WIDTHS)
        group_size = check_integer("group_size", scheme.get("group_size", int), 1, MAX_FEATURES)
        scales = shards.take(f"{name}.scales", FLOATS, (None, None)).read()
        offsets = shards.take(f"{name}.biases", FLOATS, scales.shape).read()
        columns = scales.shape[1] * group_size
        words = shards.take(f"{name}.weight", WORDS, (len(scales), stream_words(columns, bits)))
        weight = pack_groups(
            lambda rows: unpack_stream(words.read(rows), bits, columns),
            columns,
            bits,
            group_size,
            scales,
            zeros=0,
            offsets=offsets,
        )
        return Packed(weight)

    names = shards.layers_with(".weight")
    packed = [name for name in names if shards.tensors[f"{name}.weight"].dtype in WORDS]
    return import_each(shards.path, packed, read)


def _take_fp4(shards: Shards, name: str, is_mx: bool) -> Packed:
    scales = shards.take(f"{name}.scales", (torch.uint8,), (None, None)).read()
    columns = scales.shape[1] * (fp4.MX_GROUP_SIZE if is_mx else fp4.NV_GROUP_SIZE)
    read = shards.take(f"{name}.weight", WORDS, (len(scales), stream_words(columns, 4))).read
    return Packed(fp4.pack_mxfp4(read, scales) if is_mx else fp4.pack_nvfp4(read, scales, None))
