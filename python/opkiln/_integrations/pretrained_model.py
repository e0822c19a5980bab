"""Additions to transformers' ``PreTrainedModel``, for models that hold quantized layers.

They are on the class because a layer doesn't know its model: it may have been quantized as part
of a submodule, by torchao or by hand. A model with no such layer behaves as before.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import PreTrainedModel

from opkiln._integrations import for_transformers
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear, WeightStore
from opkiln._quant.resize import resizing


class _QuantizerAttribute:
    """``model.hf_quantizer``. Without it, ``save_pretrained`` writes what nothing opens."""

    def __get__(self, model: Any, _kind: Any = None) -> Any:
        kinds = set() if model is None else set(map(type, model.modules()))
        given = model is not None and "hf_quantizer" in vars(model)
        if WeightStore in kinds or (AqlmLinear in kinds and not given):
            return for_transformers.make_quantizer()
        if not given:
            raise AttributeError("hf_quantizer")
        return vars(model)["hf_quantizer"]

    def __set__(self, model: Any, quantizer: Any) -> None:
        vars(model)["hf_quantizer"] = quantizer

    def __delete__(self, model: Any) -> None:
        vars(model).pop("hf_quantizer", None)


_resize = PreTrainedModel.resize_token_embeddings


@functools.wraps(_resize)
def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    with resizing(model, [model.get_input_embeddings(), model.get_output_embeddings()]):
        return _resize(model, *args, **kwargs)


def _packed_layers(model: Any) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        name: it for name, it in modules if isinstance(it, QuantizedLinear | QuantizedEmbedding)
    }


_find_ties = PreTrainedModel.get_expanded_tied_weights_keys


@functools.wraps(_find_ties)
def _get_expanded_tied_weights_keys(model: Any, all_submodels: bool = False) -> Any:
    """transformers matches its patterns against the names of parameters and buffers."""
    if not all_submodels and (layers := _packed_layers(model)):
        held = [it for it in model.named_buffers(remove_duplicate=False) if ".packed." not in it[0]]
        held += [(f"{name}.weight", layer.weight) for name, layer in layers.items()]
        model = copy.copy(model)
        model.named_buffers = lambda *_args, **_options: iter(held)
    return _find_ties(model, all_submodels)


@functools.wraps(nn.Module.parameters)
def _parameters(model: Any, recurse: bool = True) -> Iterator[nn.Parameter]:
    """The first parameter stands for a model's dtype and device, and OLMo is left with none."""
    if recurse and next(nn.Module.parameters(model), None) is None:
        for layer in _packed_layers(model).values():
            empty = torch.empty(0, dtype=layer.dtype, device=layer.weight.device)
            return iter([nn.Parameter(empty, requires_grad=False)])
    return nn.Module.parameters(model, recurse)


PreTrainedModel.get_expanded_tied_weights_keys = _get_expanded_tied_weights_keys
PreTrainedModel.parameters = _parameters
PreTrainedModel.hf_quantizer = _QuantizerAttribute()
PreTrainedModel.resize_token_embeddings = _resize_token_embeddings
