"""Applies a LoRA adapter to weights that are yet to be read."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._checkpoints.contents import Adapter, Aqlm, Packed, Stored
from opkiln._checkpoints.dense import Computed, same_values
from opkiln._checkpoints.formats import native
from opkiln._checkpoints.formats.peft_lora import Change, take_change
from opkiln._checkpoints.names import CONFIG
from opkiln._checkpoints.origin import local_copy_of, source_of
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.adapted import Update
from opkiln._quant.calibrate.settings import SMOOTHED_SETTING
from opkiln._quant.convert import is_conv1d, is_matrix_layer, matrix_shape
from opkiln._quant.functional import embedding
from opkiln._quant.model import Reader
from opkiln._quant.requantize import quantize_merged


def apply_adapter(
    adapter: Adapter, model: Any, weights: dict[nn.Module, Stored], merges: bool
) -> dict[str, Update]:
    """Changes ``weights``, which the layers' placeholders stand for, and the other tensors.

    Unless it ``merges``, it returns the updates that can stay apart from their layers.
    """
    shards = copy.copy(adapter.shards)
    shards.tensors = {
        key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for key, tensor in shards.tensors.items()
    }
    if not shards.tensors:
        raise CheckpointError(shards.path, "the adapter holds no tensors")
    _check_fits_smoothing(adapter.settings, model)
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))

    def layer(name: str) -> Any:
        if not is_matrix_layer(module := modules.get(name)):
            cause = f"the adapter changes {name}, which is no Linear or Embedding of the model"
            raise CheckpointError(shards.path, cause)
        if module not in weights:
            weights[modules[name]] = Computed.of(modules[name].weight, shards.path)
        return module

    _replace_tensors(adapter.settings, shards, model, weights, layer)
    apart = {}
    for name in [*shards.layers_with(".lora_A.weight"), *shards.layers_with(".lora_embedding_A")]:
        module = layer(name)
        is_table = isinstance(module, nn.Embedding)
        change = take_change(
            Adapter(adapter.settings, shards), name, matrix_shape(module), is_table
        )
        if change.bias is not None:
            if module.bias is None:
                raise CheckpointError(shards.path, f"{name} has no bias to add lora_B.bias to")
            module.bias.data = (module.bias.data + change.bias).to(module.bias)
        if not merges and not is_table and change.norms is None:
            apart[name] = change.update
            continue
        if isinstance(base := weights[module], Aqlm):
            raise CheckpointError(shards.path, f"an adapter can't be merged into AQLM's {name}")
        weights[module] = _merged(base, module, change, shards)
        _untie(model, name)
    for key in shards.tensors:
        raise CheckpointError(shards.path, f"the adapter's {key} has no place in the model")
    return apart


def _check_fits_smoothing(settings: Settings, model: Any) -> None:
    """Smoothing rescales layers' inputs, so only an adapter trained on the result fits it."""
    if not getattr(model.config, SMOOTHED_SETTING, False):
        return
    base = local_copy_of(settings.get("base_model_name_or_path", str, None) or "")
    source = source_of(model)
    is_own = base is not None and source is not None and base.samefile(source)
    # A model that was calibrated in memory still names its float source.
    config = base / CONFIG if base is not None and is_own else None
    if (
        config is None
        or not config.is_file()
        or SMOOTHED_SETTING.encode() not in config.read_bytes()
    ):
        raise settings.error(
            "calibration rescaled this model's layers, so the adapter fits only if it was trained "
            "on them. If it was, set base_model_name_or_path to the saved calibrated model; if "
            "not, give the adapter to the command that calibrates the float model"
        )


def _replace_tensors(
    settings: Settings,
    shards: Shards,
    model: Any,
    weights: dict[nn.Module, Stored],
    layer: Callable[[str], Any],
) -> None:
    """Applies what the adapter holds whole: biases, embeddings and its ``modules_to_save``."""
    own = model.state_dict(keep_vars=True)
    whole: dict[str, Stored] = {}
    for key in [key for key in shards.tensors if key in own]:
        name, _, kind = key.rpartition(".")
        stored: Any = shards.take(key, (*checks.FLOATS, own[key].dtype), own[key].shape)
        if kind == "weight" and model.get_submodule(name) in weights:
            whole[name] = stored
        else:
            own[key].data = stored.read().to(own[key].dtype)
    for name in shards.layers_with(".packed.format"):
        old = weights[layer(name)]
        activations = old.activations if isinstance(old, Packed) else "int8"
        whole[name] = Packed(native.take_weight(shards, f"{name}.packed."), activations)
        if (shape := whole[name].shape) != (expected := matrix_shape(layer(name))):
            cause = (
                f"the adapter's {name} has shape {list(shape)}, but the model's {list(expected)}"
            )
            raise CheckpointError(shards.path, cause)

    copied = tuple(map(str, settings.get("modules_to_save", list, [])))
    for name, stored in whole.items():
        module = layer(name)
        if same_values(old := weights[module], stored):
            continue
        if any(part in name for part in copied):  # PEFT trains a copy, which ends a tie.
            weights[module] = stored
            _untie(model, name)
        else:
            weights.update({other: stored for other, it in weights.items() if it is old})


def _untie(model: Any, name: str) -> None:
    module, key, ties = model.get_submodule(name), f"{name}.weight", model.all_tied_weights_keys
    module.weight = nn.Parameter(module.weight.detach())
    for target in [target for target, source in ties.items() if key in (target, source)]:
        del ties[target]
        if not ties:
            model.config.tie_word_embeddings = False


def _merged(base: Stored, module: Any, change: Change, shards: Shards) -> Stored:
    def read(block: slice) -> torch.Tensor:
        up, down = change.update
        merged = torch.addmm(_rows_of(base, module, block), up[block], down)
        if change.norms is None:
            return merged
        return merged * (change.norms[block] / merged.norm(dim=1)).unsqueeze(1)

    if isinstance(base, Packed):
        return base._replace(weight=quantize_merged(read, base.shape))
    turned = functools.partial(_columns_of, read)
    return Computed(shards.path, base.shape, turned if is_conv1d(module) else read)


def _columns_of(read: Reader, block: slice) -> torch.Tensor:
    return read(slice(None)).T[block]


def _rows_of(stored: Any, module: nn.Module, block: slice) -> torch.Tensor:
    """Rows of the layer's ``[outputs, inputs]`` matrix, in float32."""
    if isinstance(stored, Packed):
        return embedding(torch.arange(stored.shape[0])[block], stored.weight)
    return (_columns_of(stored.read, block) if is_conv1d(module) else stored.read(block)).float()
