"""Reads the modules that most of transformers' decoders name alike."""

from typing import Any, Literal

import torch
from torch import nn

from opkiln._models.spec import (
    Attention,
    Block,
    Convolution,
    Experts,
    Mlp,
    Norm,
    NotFusable,
    Rotation,
    Router,
    Spec,
)
from opkiln._quant.layers import QuantizedEmbedding

# Those whose frequencies don't depend on the length of the text.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def layers(model: Any) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


def norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def offset_norm(module: Any) -> Norm:
    """That of a module like ``Gemma3RMSNorm``, which stores each gain less one."""
    return Norm(1 + module.weight.detach().float(), module.eps)


def convolution(module: Any) -> Convolution:
    """That of a depthwise ``nn.Conv1d``."""
    return Convolution(module.weight[:, 0], module.bias)


def rotation(rotary: Any, layer_type: str | None = None) -> Rotation:
    prefix = f"{layer_type}_" if layer_type else ""
    kind = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
    own = rotary.config.rope_parameters[layer_type] if layer_type else rotary.config.rope_parameters
    # A GGUF's factors for each frequency become a LongRoPE that never switches.
    is_fixed = kind == "longrope" and own["short_factor"] == own["long_factor"]
    if kind not in _ROPE_TYPES and not is_fixed:
        raise NotFusable(f"its RoPE is of the type {kind!r}")
    frequencies = held = getattr(rotary, f"{prefix}inv_freq")
    if held.dtype != torch.float32:  # Casting a model rounds them too.
        frequencies = getattr(type(rotary)(rotary.config), f"{prefix}inv_freq").to(held.device)
    return Rotation(frequencies, float(getattr(rotary, f"{prefix}attention_scaling")))


def attention(
    module: Any,
    rotation: Rotation,
    window: int | None = None,
    head_norms: tuple[Norm, Norm] | None = None,
    qkv: list[nn.Module] | None = None,
    output: nn.Module | None = None,
) -> Attention:
    return Attention(
        qkv or [module.q_proj, module.k_proj, module.v_proj],
        module.o_proj if output is None else output,
        heads=module.config.num_attention_heads,
        key_heads=module.config.num_key_value_heads,
        head_size=module.head_dim,
        scale=module.scaling,
        rotation=rotation,
        window=window,
        head_norms=head_norms,
    )


def activation(module: Any) -> Literal["silu", "gelu_tanh"]:
    if (name := type(module).__name__) not in _ACTIVATIONS:
        raise NotFusable(f"its activation is {name}")
    return _ACTIVATIONS[name]


def mlp(module: Any) -> Mlp:
    return Mlp([module.gate_proj, module.up_proj], module.down_proj, activation(module.act_fn))


def router(module: Any, normalizes: bool = True) -> Router:
    """If it ``normalizes``, a token's shares add up to one."""
    scoring: Any = "softmax_of_chosen" if normalizes else "softmax"
    return Router(module.weight, module.top_k, scoring, getattr(module, "bias", None))


def experts(module: Any, router: Router) -> Experts:
    return Experts(router, module.gate_up_proj, module.down_proj, activation(module.act_fn))


def spec(model: Any, blocks: list[Block], norm: Norm, embedding_scale: float | None = None) -> Spec:
    """Without ``embedding_scale``, the embedding must be a plain table."""
    embedding = model.model.embed_tokens
    is_plain = type(embedding).forward in (nn.Embedding.forward, QuantizedEmbedding.forward)
    if (embedding_scale is None and not is_plain) or getattr(embedding, "max_norm", None):
        raise NotFusable("its embedding is more than a table")
    size = getattr(model.lm_head, "out_features", model.config.vocab_size)
    return Spec(
        embedding,
        blocks,
        norm,
        model.lm_head,
        size,
        model.dtype,
        model.device,
        embedding_scale or 1.0,
    )
