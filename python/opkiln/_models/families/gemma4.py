"""Gemma 4: an embedding for each layer, shared keys and values, two sizes of head, or experts."""

import dataclasses
from typing import Any

from opkiln._models.families import gemma, parts
from opkiln._models.spec import (
    Attention,
    Block,
    ExpertsBesideMlp,
    LayerGate,
    LayerInputs,
    Norm,
    NotFusable,
    Rotation,
    Router,
    Spec,
)


def spec_of(model: Any) -> Spec:
    body, config = model.model, model.config
    has_inputs = hasattr(body, "embed_tokens_per_layer")
    rotations = {kind: parts.rotation(body.rotary_emb, kind) for kind in set(config.layer_types)}
    writers: dict[str, Attention] = {}  # The latest of each kind of layer.
    blocks: list[Block] = []
    for at, (layer, kind) in enumerate(zip(parts.layers(model), config.layer_types, strict=True)):
        if not layer.self_attn.is_kv_shared_layer:
            attention = writers[kind] = _attention(layer.self_attn, rotations[kind])
        elif kind in writers:
            attention = _sharing(layer.self_attn, writers[kind])
        else:
            raise NotFusable("it takes its keys and values from another model")
        blocks += gemma.layer_blocks(layer, attention, _norm)
        if getattr(layer, "enable_moe_block", False):
            blocks[-1] = Block(None, _with_experts(layer), blocks[-1].post_norm)
        if has_inputs:
            activation = parts.activation(layer.act_fn)
            gate = LayerGate(layer.per_layer_input_gate, layer.per_layer_projection, activation, at)
            blocks.append(Block(None, gate, _norm(layer.post_per_layer_input_norm)))
        blocks[-1] = _with_scaled_sum(blocks[-1], float(layer.layer_scalar))
    spec = gemma.spec(model, blocks, _norm)
    return dataclasses.replace(spec, layer_inputs=_layer_inputs(model) if has_inputs else None)


def _norm(module: Any) -> Norm:
    """Older releases of transformers have another name for its eps."""
    return Norm(module.weight, module.eps) if hasattr(module, "eps") else parts.norm(module)


def _attention(module: Any, rotation: Rotation) -> Attention:
    heads = module.config.num_attention_heads
    return Attention(
        [module.q_proj, module.k_proj, module.v_proj or module.k_proj],
        module.o_proj,
        heads=heads,
        key_heads=heads // module.num_key_value_groups,
        head_size=module.head_dim,
        scale=module.scaling,
        rotation=rotation,
        window=module.sliding_window,
        head_norms=(_norm(module.q_norm), _norm(module.k_norm)),
        norms_values=True,
    )


def _sharing(module: Any, writer: Attention) -> Attention:
    norm = _norm(module.q_norm)
    return dataclasses.replace(
        writer, qkv=[module.q_proj], output=module.o_proj, head_norms=(norm, norm), shares=writer
    )


def _with_experts(layer: Any) -> ExpertsBesideMlp:
    own = layer.router
    weight, top_k = parts.router_weight(own.proj, "its router"), layer.config.top_k_experts
    router = Router(weight, top_k, "softmax_of_chosen", expert_scales=own.per_expert_scale)
    return ExpertsBesideMlp(
        parts.mlp(layer.mlp),
        (_norm(layer.pre_feedforward_layernorm), _norm(layer.post_feedforward_layernorm_1)),
        parts.experts(layer.experts, router),
        (_norm(layer.pre_feedforward_layernorm_2), _norm(layer.post_feedforward_layernorm_2)),
        Norm(own.scale.detach().float() * own.scalar_root_size, own.eps),
    )


def _with_scaled_sum(block: Block, factor: float) -> Block:
    """The gains after the mixer take the factor for its own term."""
    assert block.post_norm is not None
    after = Norm(block.post_norm.weight.detach().float() * factor, block.post_norm.eps)
    return dataclasses.replace(block, post_norm=after, residual_scale=factor)


def _layer_inputs(model: Any) -> LayerInputs:
    """A factor before an RMS norm changes only its eps."""
    body = model.model
    norm, factor = _norm(body.per_layer_projection_norm), body.per_layer_input_scale
    eps = norm.eps / body.per_layer_model_projection_scale**2
    return LayerInputs(
        body.embed_tokens_per_layer,
        gemma.scale_of(body.embed_tokens_per_layer, model) * factor,
        body.per_layer_model_projection,
        Norm(norm.weight.detach().float() * factor, eps),
    )
