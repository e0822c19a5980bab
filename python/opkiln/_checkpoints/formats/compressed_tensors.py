"""compressed-tensors' integer and FP4 formats, as llm-compressor writes them."""

import re
from typing import NamedTuple

import torch

from opkiln._base.checks import FLOATS, MAX_FEATURES, check_integer
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats import fp4
from opkiln._checkpoints.formats.packing import (
    WORDS,
    pack_groups,
    sort_by_group,
    stream_words,
    unpack_stream,
    unsigned,
)
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.weight import PackedWeight, ceil_div

_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_INTEGERS = (torch.int32, torch.int64)
# Calibration of activations and of the KV cache. The kernels find each input's scale as they run.
_CALIBRATED = re.compile(r"\.(input|output|[qkv])_(scale|global_scale|zero_point)$")
ACTIVATIONS_REMEDY = (
    "which opkiln can't apply. To run these weights with its own activations instead, pass "
    '--activations int8 or float (activations="int8" in Python)'
)


class _Scheme(NamedTuple):
    targets: list[str]
    bits: int
    strategy: str
    group_size: int
    symmetric: bool
    is_reordered: bool
    activations: str
    is_fp4: bool

    @classmethod
    def of(cls, group: Settings) -> "_Scheme":
        weights = group.section("weights")
        is_fp4 = weights.choice("type", ("int", "float"), "int") == "float"
        if is_fp4:
            weights.choice("num_bits", (4,))
            weights.choice("symmetric", (True,), True)
            strategy = weights.choice("strategy", ("group", "tensor_group"))
            size = weights.choice("group_size", (fp4.NV_GROUP_SIZE, fp4.MX_GROUP_SIZE))
        else:
            strategy = weights.choice("strategy", ("group", "channel", "tensor"))
            size = weights.get("group_size", int) if strategy == "group" else MAX_FEATURES
        if size <= 0:
            raise group.error(f"group_size must be positive, got {size}")
        return cls(
            [str(target) for target in group.get("targets", list)],
            weights.choice("num_bits", range(1, 9)),
            strategy,
            size,
            weights.get("symmetric", bool, True),
            str(weights.raw("actorder")).lower() in ("group", "dynamic", "true"),
            "int8" if "input_activations" in group else "float",
            is_fp4,
        )


def check_activations(shards: Shards, settings: Settings) -> None:
    """Refuses any rounding of activations but the kernels' own: inputs to 8 bits, as they come."""
    remedy = ACTIVATIONS_REMEDY
    if settings.raw("kv_cache_scheme"):
        raise settings.error(f"kv_cache_scheme rounds keys and values, {remedy}")
    for name, group in _groups(settings).items():
        if group.raw("output_activations"):
            raise settings.error(f"{name} has output_activations, {remedy}")
        if "input_activations" not in group:
            continue
        inputs = group.section("input_activations")
        kind, bits = inputs.get("type", str, "int"), inputs.get("num_bits", int, 8)
        if (kind, bits) != ("int", 8):
            raise settings.error(f"{name} rounds its inputs to {kind}{bits}, {remedy}")
        if inputs.raw("dynamic") is not True:
            raise settings.error(f"{name} has static scales for its inputs, {remedy}")
    for name in filter(_CALIBRATED.search, shards.tensors):
        raise CheckpointError(shards.tensors[name].path, f"it holds {name}, {remedy}")


def drop_activation_scales(shards: Shards) -> None:
    shards.tensors = {key: it for key, it in shards.tensors.items() if not _CALIBRATED.search(key)}


def take_global_scale(shards: Shards, key: str) -> torch.Tensor:
    is_scalar = key in shards.tensors and not shards.tensors[key].shape
    return shards.take(key, FLOATS, () if is_scalar else (1,)).read().float()


def _groups(settings: Settings) -> dict[str, Settings]:
    sections = settings.section("config_groups")
    return {name: sections.section(name) for name in sections.values}


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    settings.choice("format", _FORMATS)
    settings.choice("quantization_status", ("compressed", "frozen"), "compressed")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    settings.refuse("transform_config")
    schemes = [_Scheme.of(group) for group in _groups(settings).values() if "weights" in group]
    drop_activation_scales(shards)

    def read(name: str) -> Packed:
        scheme = _scheme_for(name, schemes)
        if scheme.is_fp4:
            return Packed(_take_fp4(shards, name, scheme), scheme.activations)
        bits, is_packed = scheme.bits, f"{name}.weight_packed" in shards.tensors
        if is_packed:
            sizes = shards.take(f"{name}.weight_shape", _INTEGERS, (2,)).read().tolist()
            rows, columns = (check_integer("weight_shape", n, 1, MAX_FEATURES) for n in sizes)
            stored = shards.take(f"{name}.weight_packed", WORDS, (rows, None))
        else:
            stored = shards.take(f"{name}.weight", (torch.int8,), (None, None))
            rows, columns = stored.shape

        def codes_of(block: slice) -> torch.Tensor:
            values = stored.read(block)
            return _unpack(values, bits, columns) if is_packed else unsigned(values, bits, "weight")

        count = ceil_div(columns, scheme.group_size)
        shape = (1,) if scheme.strategy == "tensor" else (rows, count)
        scales = shards.take(f"{name}.weight_scale", FLOATS, shape).read().expand(rows, count)
        zeros: torch.Tensor | int = 2 ** (bits - 1)
        key = f"{name}.weight_zero_point"
        if key in shards.tensors and shards.tensors[key].dtype == torch.int8:
            signed = shards.take(key, (torch.int8,), shape).read()
            zeros = unsigned(signed, bits, "weight_zero_point").expand(rows, count)
        elif not scheme.symmetric:
            zeros = _unpack(shards.take(key, WORDS, (None, count)).read().T, bits, rows).T
        g_idx = None
        if scheme.is_reordered or f"{name}.weight_g_idx" in shards.tensors:
            g_idx = shards.take(f"{name}.weight_g_idx", _INTEGERS, (columns,)).read()
            g_idx = None if (g_idx == -1).all() else g_idx  # The library's mark for none.
        permutation = sort_by_group(g_idx, columns, scheme.group_size)
        weight = pack_groups(
            codes_of, columns, bits, scheme.group_size, scales, zeros, permutation=permutation
        )
        return Packed(weight, scheme.activations)

    names = shards.layers_with(".weight_scale") + shards.layers_with(".weight_packed")
    return import_each(shards.path, list(dict.fromkeys(names)), read)


def _take_fp4(shards: Shards, name: str, scheme: _Scheme) -> PackedWeight:
    pairs = shards.take(f"{name}.weight_packed", (torch.uint8,), (None, None))
    count, rest = divmod(2 * pairs.shape[1], scheme.group_size)
    if rest or f"{name}.weight_g_idx" in shards.tensors:
        raise ValueError(f"its columns must be whole groups of {scheme.group_size}, in order")
    key, shape = f"{name}.weight_scale", (pairs.shape[0], count)
    if scheme.group_size == fp4.MX_GROUP_SIZE:
        return fp4.pack_mxfp4(pairs.read, shards.take(key, (torch.uint8,), shape).read())
    divisor = take_global_scale(shards, f"{name}.weight_global_scale")
    return fp4.pack_nvfp4(pairs.read, shards.take_float8(key, shape).read(), 1 / divisor)


def _scheme_for(name: str, schemes: list[_Scheme]) -> _Scheme:
    """As in the library, a layer's name outranks a pattern, and a pattern outranks its class."""
    kind = "Embedding" if re.search(r"embed(?!_out)|wte", name.rpartition(".")[2]) else "Linear"
    targets = sorted(
        ((target, scheme) for scheme in schemes for target in scheme.targets),
        key=lambda pair: (pair[0] == kind, pair[0].startswith("re:"), pair[0]),
    )
    for target, scheme in targets:
        try:
            if target in (name, kind) or (target.startswith("re:") and re.match(target[3:], name)):
                return scheme
        except re.error as error:
            raise ValueError(f"the config's target {target!r} is no pattern: {error}") from None
    raise ValueError("none of the config's config_groups targets this layer")


def _unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    if words.shape[1] == stream_words(count, bits):
        return unpack_stream(words, bits, count)
    # Before version 0.18, no value crossed from one word into the next.
    per_word = 32 // bits
    if words.shape[1] != ceil_div(count, per_word):
        raise ValueError(
            f"the config's {bits} bits call for {stream_words(count, bits)} words to hold {count} "
            f"values, got {words.shape[1]}"
        )
    fields = unpack_stream(words.reshape(-1, 1), bits, per_word)
    return fields.reshape(len(words), -1)[:, :count]
