"""Gemma 3: norms on both sides of each block, a RoPE for each kind of layer, a scaled embedding."""

from typing import Any

from opkiln._models.families import parts
from opkiln._models.spec import Block, Norm, NotFusable, Spec


def spec_of(model: Any) -> Spec:
    body, config = model.model, model.config
    if config.final_logit_softcapping is not None or config.attn_logit_softcapping is not None:
        raise NotFusable("it has a soft cap")
    if not hasattr(body.embed_tokens, "embed_scale"):
        raise NotFusable(f"its embedding is a {type(body.embed_tokens).__name__}")
    rotations = {kind: parts.rotation(body.rotary_emb, kind) for kind in set(config.layer_types)}
    blocks = []
    for layer, kind in zip(parts.layers(model), config.layer_types, strict=True):
        own = layer.self_attn
        head_norms = (_norm(own.q_norm), _norm(own.k_norm))
        attention = parts.attention(own, rotations[kind], own.sliding_window, head_norms)
        after = _norm(layer.post_attention_layernorm)
        blocks.append(Block(_norm(layer.input_layernorm), attention, after))
        after = _norm(layer.post_feedforward_layernorm)
        blocks.append(Block(_norm(layer.pre_feedforward_layernorm), parts.mlp(layer.mlp), after))
    # transformers rounds the scale to the model's dtype.
    scale = float(body.embed_tokens.embed_scale.to(model.dtype))
    return parts.spec(model, blocks, _norm(body.norm), scale)


def _norm(module: Any) -> Norm:
    """Gemma stores each gain less one."""
    return Norm(1 + module.weight.detach().float(), module.eps)
