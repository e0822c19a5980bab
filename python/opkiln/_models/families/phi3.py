"""Phi-3 and Phi-4: a Mistral whose projections are stored joined."""

from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Attention, Mlp, Rotation, Spec


def spec_of(model: Any) -> Spec:
    return llama.spec_of(model, _attention, _mlp)


def _attention(module: Any, rotation: Rotation) -> Attention:
    return parts.attention(module, rotation, module.config.sliding_window, qkv=[module.qkv_proj])


def _mlp(module: Any) -> Mlp:
    return Mlp([module.gate_up_proj], module.down_proj, parts.activation(module.activation_fn))
