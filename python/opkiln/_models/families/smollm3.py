"""SmolLM3: a Llama in which some layers have no RoPE, and some may have a window."""

from typing import Any

import torch

from opkiln._models.families import llama, parts
from opkiln._models.spec import Attention, Rotation, Spec


def spec_of(model: Any) -> Spec:
    config = model.config
    none = Rotation(torch.zeros_like(parts.rotation(model.model.rotary_emb).frequencies))

    def attention(module: Any, rotation: Rotation) -> Attention:
        has_window = config.layer_types[module.layer_idx] == "sliding_attention"
        window = config.sliding_window if has_window else None
        return parts.attention(module, rotation if module.use_rope else none, window)

    return llama.spec_of(model, attention)
