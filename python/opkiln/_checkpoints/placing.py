"""Has transformers build a model around a checkpoint's tensors, without reading any matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from opkiln._checkpoints.config import quiet_transformers
from opkiln._checkpoints.contents import Layer, Packed, Stored
from opkiln._checkpoints.dense import read_as, same_values
from opkiln._checkpoints.placeholders import Placeholders
from opkiln._checkpoints.skeleton import Skeleton
from opkiln._quant.convert import is_matrix_layer
from opkiln._quant.experts import open_experts, parameter_name


def place(
    skeleton: Skeleton, tensors: Mapping[str, Stored], dtype: torch.dtype
) -> tuple[Any, dict[nn.Module, Stored]]:
    """The model, and the stored weight of each layer that still holds a placeholder.

    Its experts are open.
    """
    tensors, untied, sharing = _settle_ties(skeleton, tensors)
    skeleton.check_before_loading(tensors)
    placeholders: Placeholders[str] = Placeholders()
    state = {}
    for key, stored in tensors.items():
        module = skeleton.module_of(key)
        is_matrix = is_matrix_layer(module)
        if isinstance(stored, Layer) or (is_matrix and key.endswith(".weight")):
            shape = skeleton.shape_of(key, stored)
            made = placeholders.make(key, shape, dtype, fill=int(key in untied))
            state[parameter_name(key, module)] = made
            continue
        tensor = read_as(stored, dtype)
        # AutoGPTQ writes a bias of zeros for layers that have none.
        is_stray = is_matrix and skeleton.own_name(key) not in skeleton.tensors
        if not (is_stray and key.endswith(".bias") and not tensor.any()):
            state[key] = tensor
    with quiet_transformers():
        model, found = type(skeleton.model).from_pretrained(
            None,
            config=skeleton.model.config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    skeleton.check_after_loading(found)
    open_experts(model)

    keys = {module: own for module in model.modules() if (own := placeholders.find(module))}
    for key in sorted(placeholders.items() - set(keys.values())):
        # transformers drops what it knows to be unused, but may also have copied a placeholder.
        if isinstance(tensors[key], Layer) or skeleton.own_name(key) in skeleton.tensors:
            cause = f"{key} is no plain layer's weight in {type(model).__name__}"
            raise skeleton.error(key, cause)
    weights = {module: tensors[key] for module, key in keys.items()}
    return model, weights | {model.get_submodule(name): it for name, it in sharing.items()}


def _settle_ties(
    skeleton: Skeleton, tensors: Mapping[str, Stored]
) -> tuple[dict[str, Stored], set[str], dict[str, Packed]]:
    """Drops a tie's second end if it repeats the first.

    Also gives the keys that must stay apart, and the layers whose packed weight was dropped.
    """
    kept, untied, sharing = dict(tensors), set(), {}
    keys = {skeleton.own_name(key): key for key in tensors}
    for target, source in skeleton.model.all_tied_weights_keys.items():
        if target not in keys or source not in keys:
            continue
        first, second = tensors[keys[source]], tensors[keys[target]]
        if not same_values(first, second):
            untied.add(keys[target])
            continue
        del kept[keys[target]]
        if isinstance(first, Packed) and isinstance(second, Packed):
            # They share a store, but not activations.
            sharing[target.removesuffix(".weight")] = second._replace(weight=first.weight)
    return kept, untied, sharing
