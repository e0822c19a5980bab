"""Gemma 2 and 3: norms on both sides of each block, windows, and a scaled embedding."""

import dataclasses
from collections.abc import Callable
from typing import Any

from opkiln._models.families import parts
from opkiln._models.spec import Attention, Block, Norm, NotFusable, Spec


def gemma2_spec_of(model: Any) -> Spec:
    rotation, blocks = parts.rotation(model.model.rotary_emb), []
    for layer in parts.layers(model):
        own = layer.self_attn
        attention = parts.attention(own, rotation, own.sliding_window)
        attention = dataclasses.replace(attention, soft_cap=own.attn_logit_softcapping)
        blocks += layer_blocks(layer, attention, parts.offset_norm)
    return spec(model, blocks, parts.offset_norm)


def gemma3_spec_of(model: Any) -> Spec:
    """It norms each head, and has a RoPE for each kind of layer."""
    config, blocks = model.config, []
    if config.attn_logit_softcapping is not None:
        raise NotFusable("its config has attn_logit_softcapping, which no Gemma 3 has")
    rotations = {it: parts.rotation(model.model.rotary_emb, it) for it in set(config.layer_types)}
    for layer, kind in zip(parts.layers(model), config.layer_types, strict=True):
        own = layer.self_attn
        head_norms = (parts.offset_norm(own.q_norm), parts.offset_norm(own.k_norm))
        attention = parts.attention(own, rotations[kind], own.sliding_window, head_norms)
        blocks += layer_blocks(layer, attention, parts.offset_norm)
    return spec(model, blocks, parts.offset_norm)


def layer_blocks(layer: Any, attention: Attention, norm: Callable[[Any], Norm]) -> list[Block]:
    before, after = layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm
    return [
        Block(norm(layer.input_layernorm), attention, norm(layer.post_attention_layernorm)),
        Block(norm(before), parts.mlp(layer.mlp), norm(after)),
    ]


def spec(model: Any, blocks: list[Block], norm: Callable[[Any], Norm]) -> Spec:
    scale = scale_of(model.model.embed_tokens, model)
    plain = parts.spec(model, blocks, norm(model.model.norm), scale)
    return dataclasses.replace(plain, logit_cap=model.config.final_logit_softcapping)


def scale_of(embedding: Any, model: Any) -> float:
    """transformers rounds it to the model's dtype."""
    if not hasattr(embedding, "embed_scale"):
        raise NotFusable(f"its embedding is a {type(embedding).__name__}")
    return float(embedding.embed_scale.to(model.dtype))
