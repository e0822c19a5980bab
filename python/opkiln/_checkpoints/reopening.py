"""Checks, before a save, that the model's config builds the layers that it has."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opkiln._checkpoints.config import make_empty_model, quiet_transformers
from opkiln._checkpoints.names import CONFIG
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._quant.activation import ScaledActivation
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.convert import is_conv1d
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear


def _float_shapes(model: nn.Module) -> dict[str, list[int]]:
    """The shapes in the state dict that the model had before it was quantized."""
    shapes = {key: list(getattr(it, "shape", ())) for key, it in model.state_dict().items()}
    for name, module in model.named_modules(remove_duplicate=False):
        own: Iterable[str] = ()
        if isinstance(module, QuantizedLinear | QuantizedEmbedding):
            own = module.packed.state_dict(prefix="packed.")
        elif isinstance(module, QuantizedExpertLinear):
            own = module.state_dict()
            sizes = [module.out_features, module.in_features]
            shapes[name] = [module.count, *(sizes[::-1] if module.is_transposed else sizes)]
        elif isinstance(module, AqlmLinear | ScaledActivation):
            own = ("codes", "codebooks", "scales")
        for key in own:
            shapes.pop(f"{name}.{key}", None)
        if isinstance(module, QuantizedLinear | QuantizedEmbedding | AqlmLinear):
            shapes[f"{name}.weight"] = list(module.weight.shape)
    return shapes


def check_opens(model: Any) -> None:
    """Refuses to save a model that :func:`load_model` would not open."""
    values = model.config.to_dict() | {"architectures": [type(model).__name__]}
    try:
        empty = make_empty_model(Settings.parse(json.dumps(values).encode(), Path(CONFIG)))
    except CheckpointError as error:
        raise ValueError(f"the saved model would not open: {error}") from None
    if type(model).forward is not type(empty).forward:
        raise ValueError(
            f"the saved model would open as transformers' {type(empty).__name__}, not as your "
            f"{type(model).__name__}; use its save_pretrained() and from_pretrained()"
        )
    _check_same_layers(model, empty)


def check_opens_as_own_class(model: Any) -> None:
    """The same for the ``from_pretrained`` of the model's class, which may be a user's."""
    try:
        with quiet_transformers(), torch.device("meta"):
            empty = type(model)(copy.deepcopy(model.config))
    except TypeError:  # It needs more arguments, which only its user knows.
        return
    _check_same_layers(model, empty)


def _check_same_layers(model: nn.Module, empty: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "_holds_one_shard", False):
            raise ValueError(
                f"{name} holds one process's shard; save the model before tensor_parallel_"
            )
    found, expected = _float_shapes(model), _float_shapes(empty)
    for name, module in empty.named_modules(remove_duplicate=False):
        if is_conv1d(module) and not is_conv1d(_submodule(model, name)):
            expected[f"{name}.weight"].reverse()
    for key in (*found, *expected):
        if found.get(key) != expected.get(key):
            raise ValueError(
                f"the saved model would not open: its {key} is {found.get(key, 'absent')}, but "
                f"its config calls for {expected.get(key, 'none')}"
                + (
                    ". Save the adapter with save_pretrained()"
                    if hasattr(model, "peft_config")
                    else ""
                )
            )


def _submodule(model: nn.Module, name: str) -> nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None
