"""The text model inside a transformers model that also has a vision or audio tower."""

import copy
from typing import Any

import torch

from opkiln._base.towers import MODEL_TYPES


def text_model_of(model: Any) -> Any:
    """A causal language model around the same modules, or else ``model`` itself."""
    is_plain = type(model).__module__.startswith("transformers.") and hasattr(model, "lm_head")
    if not is_plain or model.config.model_type not in MODEL_TYPES:
        return model
    # A hook or a patch on these would be lost.
    for it in (model, model.model):
        if "forward" in vars(it) or it._forward_hooks or it._forward_pre_hooks:
            return model
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(model.config.text_config)
    config.tie_word_embeddings = bool(model.all_tied_weights_keys)
    config.eos_token_id = getattr(model.config, "eos_token_id", None) or config.eos_token_id
    with torch.device("meta"):
        text = AutoModelForCausalLM.from_config(config)
    text.model, text.lm_head = model.model.language_model, model.lm_head
    text.generation_config, text.name_or_path = model.generation_config, model.name_or_path
    text.training = model.training
    return text
