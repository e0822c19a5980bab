"""LFM2: a gated short convolution in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any

from opkiln._models.families import parts
from opkiln._models.spec import Attention, Block, Mlp, Rotation, ShortConv, Spec


def mlp(module: Any) -> Mlp:
    return Mlp([module.w1, module.w3], module.w2, "silu")


def spec_of(model: Any, feed_forward: Callable[[Any], Any] = mlp) -> Spec:
    """``feed_forward`` reads a layer's MLP, or the mixture that stands in its place."""
    rotation = parts.rotation(model.model.rotary_emb)
    blocks = []
    for layer in parts.layers(model):
        attends = layer.is_attention_layer
        mixer = _attention(layer.self_attn, rotation) if attends else _short_conv(layer.conv)
        blocks.append(Block(parts.norm(layer.operator_norm), mixer))
        blocks.append(Block(parts.norm(layer.ffn_norm), feed_forward(layer.feed_forward)))
    return parts.spec(model, blocks, parts.norm(model.model.embedding_norm))


def _attention(module: Any, rotation: Rotation) -> Attention:
    norms = (parts.norm(module.q_layernorm), parts.norm(module.k_layernorm))
    return parts.attention(module, rotation, head_norms=norms, output=module.out_proj)


def _short_conv(module: Any) -> ShortConv:
    return ShortConv(module.in_proj, parts.convolution(module.conv), module.out_proj)
