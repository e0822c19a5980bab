"""gpt-oss's MXFP4 experts, as OpenAI published them and as transformers writes them."""

import torch

from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats import fp4
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards


def read_layers(shards: Shards, _settings: Settings) -> dict[str, Layer]:
    def read(name: str) -> Packed:
        exponents = shards.take(f"{name}_scales", (torch.uint8,), (None, None, None)).read()
        shape = (*exponents.shape, fp4.MX_GROUP_SIZE // 2)
        blocks = shards.take(f"{name}_blocks", (torch.uint8,), shape)
        tall = blocks._replace(shape=(shape[0] * shape[1], shape[2] * shape[3]))
        return Packed(fp4.pack_mxfp4(tall.read, exponents.flatten(0, 1)))

    return import_each(shards.path, shards.layers_with("_blocks"), read)
