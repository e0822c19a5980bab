"""Opens a checkpoint or a transformers model for generation."""

import copy
import dataclasses
import functools
import itertools
import warnings
from typing import Any

import torch
from torch import nn

from opkiln._base.files import PathLike
from opkiln._base.towers import in_text_model, say_text_only
from opkiln._checkpoints.loading import build_model, open_to_quantize
from opkiln._checkpoints.origin import source_of
from opkiln._checkpoints.source import open_adapter
from opkiln._checkpoints.text_only import text_adapter
from opkiln._models.build import build_decoder
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
from opkiln._models.towers import text_model_of
from opkiln._quant.adapted import attach_updates, detach_peft_updates
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.calibrate.model import quantize_model
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.layers import QuantizedLinear, WeightStore
from opkiln._quant.rules import Policy, policy_for
from opkiln._text.codec import Codec
from opkiln._text.codecs import codec_of_checkpoint, codec_of_model
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties
from opkiln._text.preview import preview
from opkiln._text.stop_strings import check_stop_strings


def open_checkpoint(
    source: PathLike,
    adapter: PathLike | None,
    device: torch.device,
    context: int | None,
    cache_dtype: torch.dtype,
    scheme: dict[str, Any],
) -> TextModel:
    Policy.of(**scheme)  # A bad one shows before any download.
    if foreseen := preview(source):
        warnings.warn(foreseen, stacklevel=4)
    contents, policy = open_to_quantize(source, scheme, adapter, text_only=True)
    codec = codec_of_checkpoint(contents)
    policy = policy and policy.using(lambda: codec, device)
    dtype = None if device.type == "cuda" else torch.float32
    model, report = build_model(contents, dtype, policy, merges=False)
    settings = contents.generation or contents.config
    opened = _text_model(
        model, str(source), codec, device, context, cache_dtype, str(settings.path)
    )
    if opened.decoder.why_not_fused and not foreseen:
        warnings.warn(opened.decoder.why_not_fused, stacklevel=4)
    sources = [contents.source or contents.path, *(it.folder for it in contents.adapters)]
    return dataclasses.replace(opened, sources=sources, report=report)


def open_transformers_model(
    source: Any,
    tokenizer: Any,
    adapter: PathLike | None,
    device: torch.device,
    context: int | None,
    cache_dtype: torch.dtype,
    scheme: dict[str, Any],
) -> TextModel:
    from opkiln._checkpoints.build import rebuild  # Importing transformers takes seconds.

    codec = codec_of_model(source, tokenizer)
    moves = device != source.device or adapter is not None
    whole, updates = detach_peft_updates(_sharing_weights(source, moves))
    if (model := text_model_of(whole)) is not whole:
        say_text_only(type(whole).__name__)
        updates = in_text_model(updates)
    kinds = QuantizedLinear | QuantizedExpertLinear | AqlmLinear
    layers = [it for it in model.modules() if isinstance(it, kinds)]
    policy = policy_for(scheme, is_quantized=bool(layers))
    policy = policy and policy.using(lambda: codec, device)
    for layer in layers:
        if not isinstance(layer, AqlmLinear):
            layer.activations = scheme.get("activations", layer.activations)
    sources = [origin] if (origin := source_of(source)) else []
    if adapter is None:
        report = None if policy is None else quantize_model(model, policy, may_smooth=not updates)
        attach_updates(model, updates)
    elif hasattr(source, "peft_config"):
        raise ValueError("adapter: this model has one already")
    else:
        stored = open_adapter(adapter)
        report = rebuild(model.cpu(), stored if model is whole else text_adapter(stored), policy)
        sources.append(stored.folder)
    opened = _text_model(
        model, type(source).__name__, codec, device, context, cache_dtype, "generation_config"
    )
    return dataclasses.replace(opened, sources=sources, report=report)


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
    cache_dtype: torch.dtype,
    settings_name: str,
) -> TextModel:
    if device.type == "cuda":
        _narrow_for_cuda(model)
    decoder = build_decoder(model.to(device), context, cache_dtype)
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
    opened = TextModel(name, decoder, codec, stop_tokens, stop_strings, penalties)
    if device.type == "cuda" or decoder.why_not_fused:
        return opened
    for_cuda = functools.partial(_for_cuda, model, decoder.context, cache_dtype)
    return dataclasses.replace(opened, for_cuda=for_cuda)


def _narrow_for_cuda(model: Any) -> Any:
    """The tensor cores take only 16-bit activations."""
    return model.bfloat16() if model.dtype == torch.float32 else model


def _for_cuda(model: Any, context: int, cache_dtype: torch.dtype) -> FusedDecoder:
    spec = spec_of(_narrow_for_cuda(_sharing_weights(model, moves=False)))
    return FusedDecoder(dataclasses.replace(spec, cache_dtype=cache_dtype, target="cuda"), context)
