"""opkiln's own format: a model's state dict, and the few facts that tensors can't hold."""

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.formats import aqlm
from opkiln._checkpoints.settings import Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.convert import PackedLayer
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.functional import linear
from opkiln._quant.layers import QuantizedLinear
from opkiln._quant.weight import FORMAT_FIELDS, LAYOUT_VERSION, TENSOR_FIELDS, PackedWeight

METHOD = "opkiln"
FORMAT_VERSION = 2
_VERSION_WITHOUT_LEVELS = 1  # An opkiln that knows no levels still opens such a model.


def describe(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    """The tensors to save, each once, and the ``quantization_config`` unless all are float."""
    owners: dict[nn.Module, str] = {}
    tied, modes = {}, {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear | QuantizedExpertLinear):
            modes[name] = module.activations
        is_packed = isinstance(module, PackedLayer)
        if is_packed and (owner := owners.setdefault(module.packed, name)) != name:
            tied[name] = owner
    if not owners and not any(isinstance(module, AqlmLinear) for module in model.modules()):
        return {}, None
    if getattr(model, "dtype", torch.float32) not in checks.FLOATS:
        raise ValueError(f"the saved model would not open: the kernels don't take {model.dtype}")
    usual = max(Counter(modes.values()).items(), key=lambda pair: pair[1], default=("int8", 0))[0]

    state = model.state_dict(keep_vars=True)
    repeats = {
        target
        for target, source in getattr(model, "all_tied_weights_keys", {}).items()
        if state.get(target) is state.get(source)
    }
    tensors = {}
    storages = set()
    for name, tensor in state.items():
        if name in repeats or name.rpartition(".packed.")[0] in tied:
            continue
        if tensor.is_meta:
            raise ValueError(f"{name} holds no data: it is on the meta device")
        # safetensors refuses tensors that share memory.
        storage = tensor.untyped_storage().data_ptr()
        tensor = tensor.detach().contiguous()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    has_levels = any(name.rpartition(".")[2] == "levels" and "packed." in name for name in tensors)
    return tensors, {
        "quant_method": METHOD,
        "format_version": FORMAT_VERSION if has_levels else _VERSION_WITHOUT_LEVELS,
        "activations": usual,
        "layer_activations": {name: mode for name, mode in modes.items() if mode != usual},
        "tied_layers": tied,
    }


def check_version(settings: Settings) -> None:
    version = settings.get("format_version", int)
    if not 1 <= version <= FORMAT_VERSION:
        raise settings.error(
            f"format_version is {version}, but this opkiln reads 1 to {FORMAT_VERSION}"
            + ("; upgrade opkiln" if version > FORMAT_VERSION else "")
        )


def read_layers(shards: Shards, settings: Settings) -> dict[str, Layer]:
    check_version(settings)
    usual = settings.choice("activations", checks.ACTIVATIONS)
    exceptions = settings.section("layer_activations")

    def with_mode(name: str, weight: PackedWeight) -> Packed:
        return Packed(weight, exceptions.choice(name, checks.ACTIVATIONS, usual))

    def read(name: str) -> Layer:
        if f"{name}.codebooks" in shards.tensors:
            return aqlm.take_layer(shards, name, (None,) * 4)
        layer = with_mode(name, take_weight(shards, f"{name}.packed."))
        if (key := f"{name}.permutations") not in shards.tensors:
            return layer
        orders = shards.take(key, (torch.int32,), (None, layer.shape[1])).read()
        if not orders.sort().values.eq(torch.arange(layer.shape[1])).all():
            raise ValueError("each row of permutations must hold each input once")
        return layer._replace(permutations=orders)

    marks = (".packed.format", ".packed.codes", ".codebooks")
    names = dict.fromkeys(name for mark in marks for name in shards.layers_with(mark))
    layers = import_each(shards.path, list(names), read)
    for name, owner in settings.get("tied_layers", dict, {}).items():
        shared = layers.get(str(owner))
        if not isinstance(shared, Packed):
            raise settings.error(f"{name} is tied to {owner}, which {shards.path.name} lacks")
        layers[name] = with_mode(name, shared.weight)
    return layers


def take_weight(shards: Shards, prefix: str) -> PackedWeight:
    stored = shards.take(f"{prefix}format", (torch.int64,), (len(FORMAT_FIELDS) + 1,)).read()
    *values, present = stored.tolist()
    numbers = dict(zip(FORMAT_FIELDS, values, strict=True))
    if numbers["layout"] != LAYOUT_VERSION:
        raise ValueError(
            f"its layout is version {numbers['layout']}, but this opkiln reads {LAYOUT_VERSION}"
        )
    if present >> len(TENSOR_FIELDS):
        raise ValueError("it has tensors that this opkiln doesn't know; upgrade opkiln")
    tensors: dict[str, Any] = {}
    for bit, field in enumerate(TENSOR_FIELDS):
        if present >> bit & 1:
            if prefix + field not in shards.tensors:
                raise ValueError(f"{prefix}{field} is missing")
            tensors[field] = shards.tensors.pop(prefix + field).read()
    weight = PackedWeight(**tensors, **numbers)
    if 1 <= weight.bits <= 8 and weight.zero_point == 2 ** (weight.bits - 1):
        weight = dataclasses.replace(weight, zero_point=None)
    try:
        # The op checks every shape, dtype and range, so a fault shows now rather than mid-answer.
        linear(torch.empty(0, max(weight.in_features, 0)), weight)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return weight
