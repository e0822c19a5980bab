"""AWQ's gemm layout, as AutoAWQ writes it."""

import torch

from opkiln._base.checks import FLOATS
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats.packing import WORDS, pack_groups, unpack_stream
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.weight import ceil_div

# The nibbles of a word hold outputs 0, 2, 4, 6, 1, 3, 5, 7.
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """``[R, N / 8]`` to ``[N, R]``."""
    nibbles = unpack_stream(words, 4, words.shape[1] * 8).T.unflatten(0, (-1, 8))
    return nibbles[:, _NIBBLE_OF_OUTPUT].flatten(0, 1)


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    # quant_config.json, from before transformers knew of AWQ, has the second names.
    settings.choice("bits" if "bits" in settings else "w_bit", (4,))
    group_size = settings.get("group_size" if "group_size" in settings else "q_group_size", int)
    for key in ("version", "format"):
        settings.choice(key, ("gemm",), "gemm")
    settings.choice("zero_point", (True,), True)
    if settings.get("backend", str, "") == "llm-awq":
        raise settings.error("backend is 'llm-awq', whose layout opkiln can't import")

    def read(name: str) -> Packed:
        words = shards.take(f"{name}.qweight", WORDS, (None, None)).read().view(torch.int32)
        columns, width = words.shape
        size = columns if group_size <= 0 else group_size
        groups = ceil_div(columns, size)
        scales = shards.take(f"{name}.scales", FLOATS, (groups, width * 8)).read().T
        zeros = _unpack(shards.take(f"{name}.qzeros", WORDS, (groups, width)).read())

        def codes_of(rows: slice) -> torch.Tensor:
            return _unpack(words[:, rows.start // 8 : rows.stop // 8])

        return Packed(pack_groups(codes_of, columns, 4, size, scales, zeros))

    return import_each(shards.path, shards.layers_with(".qweight"), read)
