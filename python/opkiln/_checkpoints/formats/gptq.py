"""GPTQ, as AutoGPTQ and GPTQModel write it."""

import torch

from opkiln._base.checks import FLOATS
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats.packing import (
    WORDS,
    pack_groups,
    sort_by_group,
    stream_words,
    unpack_stream,
)
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.weight import ceil_div

_WIDTHS = (2, 3, 4, 8)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    is_v1 = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    settings.choice("pack_dtype", ("int32",), "int32")
    settings.refuse("is_marlin_format", "rotation", "adapter")
    schemes = _schemes(settings)
    by_gptqmodel = "gptqmodel" in str(settings.section("meta").raw("quantizer")).lower()

    def read(name: str) -> Packed:
        scales = shards.take(f"{name}.scales", FLOATS, (None, None)).read().T
        rows, groups = scales.shape
        words = shards.take(f"{name}.qweight", WORDS, (None, rows)).read()
        g_idx = None
        if f"{name}.g_idx" in shards.tensors or settings.get("desc_act", bool, False):
            g_idx = shards.take(f"{name}.g_idx", (torch.int32, torch.int64), (None,)).read()
        bits, group_size, columns = _fit(schemes, len(words), groups, g_idx, settings)
        stored = shards.take(f"{name}.qzeros", WORDS, (groups, stream_words(rows, bits))).read()
        if is_v1:
            zeros = _v1_zeros(stored.view(torch.int32), bits, rows, by_gptqmodel)
        else:
            zeros = unpack_stream(stored, bits, rows)
        if settings.get("sym", bool, False):
            _check_label(name, zeros, bits, is_v1, settings)
        weight = pack_groups(
            lambda block: unpack_stream(words.view(torch.int32)[:, block].T, bits, columns),
            columns,
            bits,
            group_size,
            scales,
            zeros.T,
            permutation=sort_by_group(g_idx, columns, group_size),
        )
        return Packed(weight)

    return import_each(shards.path, shards.layers_with(".qweight"), read)


def _schemes(settings: Settings) -> list[tuple[int, int]]:
    """Each pair of bits and group size that the config uses, the default first."""
    bits, group_size = settings.choice("bits", _WIDTHS), settings.get("group_size", int, -1)
    dynamic = settings.section("dynamic")
    overrides = [dynamic.section(pattern) for pattern in dynamic.values]
    return [
        (each.choice("bits", _WIDTHS, bits), each.get("group_size", int, group_size))
        for each in (settings, *overrides)
    ]


def _fit(
    schemes: list[tuple[int, int]],
    words: int,
    groups: int,
    g_idx: torch.Tensor | None,
    settings: Settings,
) -> tuple[int, int, int]:
    """A layer's shapes tell which scheme is its own, so the config's patterns need not be run."""
    for bits, group_size in schemes:
        columns = words * 32 // bits if g_idx is None else len(g_idx)
        size = columns if group_size <= 0 else group_size
        if words == stream_words(columns, bits) and groups == ceil_div(columns, size):
            return bits, size, columns
    raise ValueError(
        f"the shapes of qweight, scales and g_idx contradict the bits and group_size "
        f"of {settings.path.name}, {', '.join(map(str, schemes))}"
    )


def _v1_zeros(words: torch.Tensor, bits: int, count: int, by_gptqmodel: bool) -> torch.Tensor:
    """Version 1 stores each zero point less one, and its writers differ on a zero point of 0."""
    fields = unpack_stream(words, bits, count)
    if bits in _ONE_IN_EACH_FIELD:
        # GPTQModel subtracts from the whole word, so a 0 borrows from the next field. AutoGPTQ
        # fills the rest of the word with ones, so anything else there rules it out.
        full = unpack_stream(words, bits, words.shape[1] * 32 // bits) == 2**bits - 1
        full = full.unflatten(1, (-1, 32 // bits))
        if by_gptqmodel or (full[..., :-1] & ~full[..., 1:]).any():
            return unpack_stream(words + _ONE_IN_EACH_FIELD[bits], bits, count)
    return (fields + 1) & (2**bits - 1)


def _check_label(
    name: str, zeros: torch.Tensor, bits: int, is_v1: bool, settings: Settings
) -> None:
    """Reading one version as the other would shift every weight by a whole step."""
    if (zeros == 2 ** (bits - 1) + (1 if is_v1 else -1)).all():
        said, real = ("gptq", "gptq_v2") if is_v1 else ("gptq_v2", "gptq")
        raise settings.error(
            f"it describes symmetric {said}, but the zero points in {name}.qzeros are those of "
            f"{real}; if the file is mislabelled, set checkpoint_format to {real}"
        )
