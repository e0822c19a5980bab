"""Makes a decoder of a transformers model: a fused one if its family allows."""

import dataclasses
from typing import Any

import torch

from opkiln._base.checks import check_integer
from opkiln._base.limits import MAX_CONTEXT
from opkiln._models.decoder import Decoder
from opkiln._models.families import spec_of
from opkiln._models.families.unmodified import drops_values
from opkiln._models.fused import FusedDecoder
from opkiln._models.spec import NotFusable


def context_limit(model: Any) -> int:
    """The most positions that the model was made for."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or 0
    return limit if 0 < limit < MAX_CONTEXT else MAX_CONTEXT


def why_not_causal(model: Any) -> str | None:
    """A decoder takes a text in pieces, which is right only if no token sees a later one."""
    if model.config.is_encoder_decoder or not model.can_generate():
        return "it is no causal language model"
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if not getattr(config, "is_causal", True):
            return "its config has is_causal: false, so its tokens see later ones"
        if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
            return "its config has use_bidirectional_attention, so its tokens see later ones"
    return None


def check_causal(model: Any) -> None:
    if reason := why_not_causal(model):
        raise ValueError(f"can't generate with {type(model).__name__}: {reason}")


def not_fused_sentence(model: Any, reason: NotFusable) -> str:
    return f"{type(model).__name__} is not fused: {reason}."


def build_decoder(
    model: Any, context: int | None = None, cache_dtype: torch.dtype = torch.float16
) -> Decoder:
    """A decoder that shares the model's weights. It may change the model's other parts."""
    check_causal(model)
    limit = context_limit(model)
    context = limit if context is None else check_integer("context", context, 2, limit)
    for module in filter(drops_values, model.modules()):
        module.training = False
    try:
        return FusedDecoder(dataclasses.replace(spec_of(model), cache_dtype=cache_dtype), context)
    except NotFusable as reason:
        sentence = not_fused_sentence(model, reason)
    if cache_dtype != torch.float16:
        raise ValueError(f"cache_dtype: an int8 cache needs the fused path, but {sentence}")
    from opkiln._models import generic, stateful  # Importing transformers takes seconds.

    kind = generic.GenericDecoder if generic.has_plain_cache(model) else stateful.StatefulDecoder
    return kind(model, context, sentence)
