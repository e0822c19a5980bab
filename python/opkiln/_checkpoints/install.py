"""Puts stored layers into a transformers model. Every way of loading ends here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._checkpoints.contents import Aqlm, Dense, Layer
from opkiln._checkpoints.settings import CheckpointError
from opkiln._quant.activation import ScaledActivation
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.convert import convert_layer, matrix_shape, obstacle_to
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.layers import WeightStore
from opkiln._quant.weight import PackedWeight


def install_layers(
    model: Any, layers: Mapping[str, Layer], path: Path, is_empty: bool = False
) -> None:
    """Makes each named layer a quantized one. Those with the same packed weight are tied.

    With ``is_empty`` they get meta tensors, for transformers to fill.
    """
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    stores: dict[PackedWeight, WeightStore] = {}
    for name, layer in layers.items():
        module = modules.get(name)
        has_no_form = isinstance(layer, Aqlm) and isinstance(module, nn.Embedding | ExpertLinear)
        if module is None or obstacle_to(module) is not None or has_no_form:
            cause = f"{name} is quantized, but is no layer of {type(model).__name__} that can be"
            raise CheckpointError(path, cause)
        if (shape := matrix_shape(module)) != layer.shape:
            cause = f"{name} has shape {list(layer.shape)}, but config.json calls for {list(shape)}"
            raise CheckpointError(path, cause)
        if isinstance(layer, Aqlm):
            tensors: Any = [tensor.to("meta") if is_empty else tensor for tensor in layer]
            model.set_submodule(name, AqlmLinear(*tensors, module.bias).eval())  # type: ignore[call-arg]
            continue
        wanted = (getattr(module, "count", None), shape[1])
        if layer.permutations is not None and layer.permutations.shape != wanted:
            raise CheckpointError(path, f"{name}.permutations must have a row for each expert")
        if layer.weight not in stores:
            stores[layer.weight] = WeightStore(
                layer.weight.to("meta") if is_empty else layer.weight
            )
        convert_layer(module, stores[layer.weight], layer.activations)
        if layer.permutations is not None:
            module.permutations = layer.permutations.to(module.packed.codes.device)


def is_activation_scales(key: str, module: nn.Module | None) -> bool:
    """Whether this tensor of ``module`` is what AWQ divides an activation's output by."""
    is_bare = module is not None and not module._parameters and not module._modules
    return is_bare and key.endswith(".scales")


def install_activation_scales(model: Any, key: str, stored: Dense, dtype: torch.dtype) -> None:
    name, scales = key.removesuffix(".scales"), stored.read().to(dtype)
    neighbours = model.get_submodule(name.rpartition(".")[0]).children()
    widths = [(layer.in_features,) for layer in neighbours if isinstance(layer, nn.Linear)]
    if stored.shape not in widths or not checks.all_finite(1 / scales):
        cause = f"{key} must hold a number other than zero for each input of the next layer"
        raise CheckpointError(stored.path, cause)
    model.set_submodule(name, ScaledActivation(model.get_submodule(name), scales).eval())
