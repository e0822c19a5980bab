"""Qwen 2, Qwen 3 and Ministral: a Llama with a window for each layer. Qwen 3 norms each head."""

from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Attention, Rotation, Spec


def spec_of(model: Any) -> Spec:
    return llama.spec_of(model, attention)


def attention(module: Any, rotation: Rotation) -> Attention:
    has_norms = hasattr(module, "q_norm")
    norms = (parts.norm(module.q_norm), parts.norm(module.k_norm)) if has_norms else None
    return parts.attention(module, rotation, module.sliding_window, norms)
