"""The Llama family on fused ops: eight calls for each layer."""

from typing import Any

import torch
from torch import nn

from opkiln._models.decoder import Decoder
from opkiln._models.float_layers import alone, embedding_and_head
from opkiln._models.fusion import side_by_side
from opkiln._ops import ops
from opkiln._ops.calls import call

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Those whose frequencies don't depend on the length of the text.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_KEY_BLOCK = 16
_MAX_HEAD_SIZE = 256
# More would take memory for activations and gain no speed. A GPU needs many to hide launches.
_MAX_TOKENS = {"cpu": 256, "cuda": 2048}

_rms_norm = ops._rms_norm.default
_swiglu = ops._swiglu.default
_attention = ops._attention.default
_rotary_angles = ops._rotary_angles.default


class _Norm(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.weight = source.weight
        self.eps = source.variance_epsilon

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None) -> Any:
        return call(_rms_norm, x, residual, self.weight, self.eps)


class _Attention(nn.Module):
    def __init__(self, source: Any, config: Any, context: int, device: torch.device) -> None:
        super().__init__()
        self.qkv = side_by_side(source.q_proj, source.k_proj, source.v_proj)
        # Qwen sets a window for each layer, Mistral one for the model, and Llama never has one.
        everywhere = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(source, "sliding_window", everywhere)
        self.settings = (config.num_attention_heads, source.scaling, window)
        self.norms = nn.ParameterList(
            getattr(source, name).weight for name in ("q_norm", "k_norm") if hasattr(source, name)
        )
        self.eps = config.rms_norm_eps

        heads, size, blocks = config.num_key_value_heads, source.head_dim, -(-context // _KEY_BLOCK)
        for name, shape in [
            ("key_cache", (heads, blocks, size, _KEY_BLOCK)),
            ("value_cache", (heads, blocks * _KEY_BLOCK, size)),
        ]:
            cache = torch.empty(shape, dtype=torch.float16, device=device)
            self.register_buffer(name, cache, persistent=False)

    def forward(self, x: torch.Tensor, angles: torch.Tensor, position: torch.Tensor) -> Any:
        caches = (self.key_cache, self.value_cache)
        norms = (*self.norms, self.eps) if self.norms else ()
        return call(_attention, self.qkv(x), angles, position, *caches, *self.settings, *norms)


class _Layer(nn.Module):
    def __init__(self, source: Any, config: Any, context: int, device: torch.device) -> None:
        super().__init__()
        self.attention_norm = _Norm(source.input_layernorm)
        self.attention = _Attention(source.self_attn, config, context, device)
        self.output = alone(source.self_attn.o_proj)
        self.mlp_norm = _Norm(source.post_attention_layernorm)
        self.gate_and_up = side_by_side(source.mlp.gate_proj, source.mlp.up_proj)
        self.down = alone(source.mlp.down_proj)
        self.is_last = source.self_attn.layer_idx == config.num_hidden_layers - 1

    def forward(
        self,
        x: torch.Tensor,
        stream: torch.Tensor | None,
        angles: torch.Tensor,
        position: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The next norm adds the first result to the second, the residual stream."""
        x, residual = self.attention_norm(x, stream)
        x = self.attention(x, angles, position)
        if self.is_last:
            # Once the cache is written, only the last token has any bearing on the logits.
            x, residual = x[-1], residual[-1]
        x, residual = self.mlp_norm(self.output(x), residual)
        return self.down(call(_swiglu, self.gate_and_up(x))), residual


class _FusedDecoder(Decoder):
    is_fused = True

    def __init__(self, model: Any, context: int) -> None:
        super().__init__(context, _MAX_TOKENS[model.device.type], model.device)
        body = model.model
        self.embedding, self.head = embedding_and_head(body.embed_tokens, model.lm_head)
        self.register_buffer("frequencies", _frequencies(body.rotary_emb).to(self.device))
        self.gain = float(body.rotary_emb.attention_scaling)
        self.layers = nn.ModuleList(
            _Layer(layer, model.config, context, self.device) for layer in body.layers
        )
        self.norm = _Norm(body.norm)
        if self.device.type == "cpu":
            self._record()

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        angles = call(_rotary_angles, tokens, position, self.frequencies, self.gain)
        x, stream = self.embedding(tokens), None
        for layer in self.layers:
            x, stream = layer(x, stream, angles, position)
        logits = self.head(self.norm(x, stream)[0])
        return logits if logits.dtype == torch.float32 else logits.float()


def _frequencies(rotary: Any) -> torch.Tensor:
    """Casting a model rounds this buffer too, and then they are better made afresh."""
    exact = rotary.inv_freq.dtype == torch.float32
    return (rotary if exact else type(rotary)(rotary.config)).inv_freq.detach()


def _is_supported(model: Any) -> bool:
    config = model.config
    if config.model_type not in _MODEL_TYPES or config.hidden_act != "silu":
        return False
    body = model.model
    if not body.layers or model.device.type not in ("cpu", "cuda"):
        return False
    size = body.layers[0].self_attn.head_dim
    return (
        type(model).__module__.startswith("transformers.models.")
        and body.rotary_emb.rope_type in _ROPE_TYPES
        and 2 * len(body.rotary_emb.inv_freq) == size
        and size % 16 == 0
        and size <= _MAX_HEAD_SIZE
        and any(type(module).__module__.startswith("opkiln") for module in model.modules())
    )


def fuse(model: Any, context: int) -> Decoder | None:
    """A decoder that shares the weights of a quantized Llama-family model, or None for another."""
    return _FusedDecoder(model, context).eval() if _is_supported(model) else None
