"""Reads the modules that most of transformers' decoders name alike."""

from typing import Any, Literal

import torch
from torch import nn

from opkiln._models.spec import (
    Attention,
    Block,
    Convolution,
    Experts,
    LongRope,
    Mlp,
    Norm,
    NotFusable,
    Rotation,
    Router,
    Spec,
)
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear

# Those whose frequencies don't depend on the length of the text.
_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def layers(model: Any) -> list[Any]:
    """The decoder's layers, in order."""
    return list(model.model.layers)[: model.config.num_hidden_layers]


def norm(module: Any) -> Norm:
    """That of a module like ``LlamaRMSNorm``."""
    return Norm(module.weight, module.variance_epsilon)


def offset_norm(module: Any) -> Norm:
    """That of a module like ``Gemma3RMSNorm``, which stores each gain less one."""
    return Norm(1 + module.weight.detach().float(), module.eps)


def convolution(module: Any) -> Convolution:
    """That of a depthwise ``nn.Conv1d``."""
    return Convolution(module.weight[:, 0], module.bias)


def rotation(rotary: Any, layer_type: str | None = None) -> Rotation:
    """That of a module like ``LlamaRotaryEmbedding``, for all its layers or for one type."""
    prefix = f"{layer_type}_" if layer_type else ""
    kind = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
    if kind not in (*_ROPE_TYPES, "longrope"):
        raise NotFusable(f"its RoPE is of the type {kind!r}")
    frequencies = held = getattr(rotary, f"{prefix}inv_freq")
    gain = float(getattr(rotary, f"{prefix}attention_scaling"))
    if kind == "longrope":
        own = _long_rope(rotary.config, layer_type, held.device)
        # A GGUF's factors for each frequency become a LongRoPE that never switches.
        with torch.inference_mode(False):  # A decoder writes to it, in any mode.
            return Rotation(own.short.clone(), gain, None if own.short.equal(own.long) else own)
    if held.dtype != torch.float32:  # Casting a model rounds them too.
        frequencies = getattr(type(rotary)(rotary.config), f"{prefix}inv_freq").to(held.device)
    return Rotation(frequencies, gain)


def _long_rope(config: Any, layer_type: str | None, device: torch.device) -> LongRope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    length = own["original_max_position_embeddings"]
    short, long = (
        ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=it, layer_type=layer_type)[0].to(device)
        for it in (length, length + 1)
    )
    return LongRope(length, short, long)


def attention(
    module: Any,
    rotation: Rotation,
    window: int | None = None,
    head_norms: tuple[Norm, Norm] | None = None,
    qkv: list[nn.Module] | None = None,
    output: nn.Module | None = None,
) -> Attention:
    """That of a module like ``LlamaAttention``. ``qkv`` replaces its three projections."""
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
    """That of a module like ``LlamaMLP``."""
    return Mlp([module.gate_proj, module.up_proj], module.down_proj, activation(module.act_fn))


def router(module: Any, normalizes: bool = True) -> Router:
    """If it ``normalizes``, a token's shares add up to one."""
    scoring: Any = "softmax_of_chosen" if normalizes else "softmax"
    return Router(module.weight, module.top_k, scoring, getattr(module, "bias", None))


def router_weight(layer: Any, name: str) -> torch.Tensor:
    """That of a linear layer, which some checkpoints quantize, however few its rows."""
    if type(layer) not in (nn.Linear, QuantizedLinear):
        raise NotFusable(f"{name} is a {type(layer).__name__}")
    return layer.weight if type(layer) is nn.Linear else layer.weight.dequantize()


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
