"""Qwen 3.5: Gated DeltaNet in most layers, and gated attention with a partial RoPE in the rest."""

from collections.abc import Callable
from typing import Any

from opkiln._models.families import parts
from opkiln._models.spec import Block, GatedAttention, GatedDelta, NotFusable, Rotation, Spec


def spec_of(model: Any, mlp: Callable[[Any], Any] = parts.mlp) -> Spec:
    """``mlp`` reads a layer's MLP, or the mixture that stands in its place."""
    # Its RoPE has a position for each axis of an image, and in text they are all the same.
    rotation = parts.rotation(model.model.rotary_emb)
    blocks = []
    for layer in parts.layers(model):
        is_linear = hasattr(layer, "linear_attn")
        mixer = _delta(layer.linear_attn) if is_linear else _attention(layer.self_attn, rotation)
        blocks.append(Block(parts.offset_norm(layer.input_layernorm), mixer))
        blocks.append(Block(parts.offset_norm(layer.post_attention_layernorm), mlp(layer.mlp)))
    return parts.spec(model, blocks, parts.offset_norm(model.model.norm))


def _attention(module: Any, rotation: Rotation) -> GatedAttention:
    norms = (parts.offset_norm(module.q_norm), parts.offset_norm(module.k_norm))
    return GatedAttention(**vars(parts.attention(module, rotation, head_norms=norms)))


def _delta(module: Any) -> GatedDelta:
    for activation in (module.activation, module.norm.activation):
        if activation not in ("silu", "swish"):
            raise NotFusable(f"its linear attention's activation is {activation}")
    return GatedDelta(
        qkv=module.in_proj_qkv,
        convolution=parts.convolution(module.conv1d),
        gate=module.in_proj_z,
        beta_and_dt=[module.in_proj_b, module.in_proj_a],
        output=module.out_proj,
        key_heads=module.num_k_heads,
        key_size=module.head_k_dim,
        decay_rates=module.A_log.detach().float().exp(),
        dt_bias=module.dt_bias,
        norm=parts.norm(module.norm),
    )
