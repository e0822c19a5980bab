"""Llama 2 and 3, and SmolLM2."""

from collections.abc import Callable
from typing import Any

from opkiln._models.families import parts
from opkiln._models.spec import Attention, Block, Experts, Mlp, Rotation, Spec


def spec_of(
    model: Any,
    attention: Callable[[Any, Rotation], Attention] = parts.attention,
    mlp: Callable[[Any], Mlp | Experts] = parts.mlp,
    mlp_name: str = "mlp",
) -> Spec:
    """A family that differs only in its attention or MLP passes its own reader of that."""
    rotation = parts.rotation(model.model.rotary_emb)
    blocks = []
    for layer in parts.layers(model):
        blocks.append(
            Block(parts.norm(layer.input_layernorm), attention(layer.self_attn, rotation))
        )
        own = mlp(getattr(layer, mlp_name))
        blocks.append(Block(parts.norm(layer.post_attention_layernorm), own))
    return parts.spec(model, blocks, parts.norm(model.model.norm))
