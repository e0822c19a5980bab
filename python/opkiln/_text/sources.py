"""Opens a checkpoint or a transformers model for generation."""

import copy
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opkiln._base.files import PathLike
from opkiln._checkpoints.loading import build_model, open_contents
from opkiln._models.build import build_decoder
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.layers import QuantizedLinear, WeightStore
from opkiln._quant.model import quantize_layers
from opkiln._quant.rules import Policy
from opkiln._text.codec import Codec
from opkiln._text.codecs import codec_of_checkpoint, codec_of_model
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties
from opkiln._text.stop_strings import check_stop_strings


def open_checkpoint(
    source: PathLike, device: torch.device, context: int | None, scheme: dict[str, Any]
) -> TextModel:
    policy = Policy.of(**scheme)
    contents = open_contents(source, scheme.get("activations"))
    codec = codec_of_checkpoint(contents)
    dtype = None if device.type == "cuda" else torch.float32
    quantizes = _quantizes(bool(contents.layers), scheme)
    model, report = build_model(contents, dtype, policy if quantizes else None)
    settings = contents.generation or contents.config
    opened = _text_model(model, str(source), codec, device, context, str(settings.path))
    return dataclasses.replace(opened, source=contents.source, report=report)


def open_transformers_model(
    source: Any, tokenizer: Any, device: torch.device, context: int | None, scheme: dict[str, Any]
) -> TextModel:
    policy = Policy.of(**scheme)
    codec = codec_of_model(source, tokenizer)
    model = _sharing_weights(source, moves=device != source.device)
    layers = [it for it in model.modules() if isinstance(it, QuantizedLinear | AqlmLinear)]
    for layer in layers:
        if isinstance(layer, QuantizedLinear):
            layer.activations = scheme.get("activations", layer.activations)
    report = quantize_layers(model, policy) if _quantizes(bool(layers), scheme) else None
    name = type(source).__name__
    opened = _text_model(model, name, codec, device, context, "generation_config")
    origin = Path(source.name_or_path) if source.name_or_path else None
    return dataclasses.replace(opened, source=origin, report=report)


def _quantizes(is_quantized: bool, scheme: dict[str, Any]) -> bool:
    """A quantized model stays as it is, unless the scheme asks for more of its float layers."""
    return not is_quantized or not scheme.keys() <= {"activations"}


def _sharing_weights(model: nn.Module, moves: bool) -> Any:
    """A copy that can be quantized, cast and moved, and that takes no memory until then."""
    shared: dict[int, Any] = {id(it): it for it in model.buffers()}
    for parameter in model.parameters():
        shared[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    # Then joining two layers' weights leaves one copy for both models.
    stores = () if moves else (it for it in model.modules() if isinstance(it, WeightStore))
    return copy.deepcopy(model, shared | {id(store): store for store in stores})


def _text_model(
    model: Any,
    name: str,
    codec: Codec | None,
    device: torch.device,
    context: int | None,
    settings_name: str,
) -> TextModel:
    if device.type == "cuda" and model.dtype == torch.float32:
        model.bfloat16()  # The tensor cores take only 16-bit activations.
    decoder = build_decoder(model.to(device), context)
    settings = model.generation_config
    # The places that name stop tokens often disagree.
    named = (getattr(it, "eos_token_id", None) for it in (settings, model.config))
    own = itertools.chain(*([ids] if isinstance(ids, int) else ids or [] for ids in named))
    found = {*own, *(codec.stop_tokens if codec else ())}
    stop_tokens = sorted(token for token in found if 0 <= token < decoder.vocabulary_size)
    try:
        penalties = Penalties.of_config(settings, decoder.vocabulary_size, stop_tokens)
        stop_strings = check_stop_strings("stop_strings", settings.stop_strings or ())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{settings_name}: {error}") from None
    return TextModel(name, decoder, codec, stop_tokens, stop_strings, penalties)
