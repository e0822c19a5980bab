"""LFM2: a layer with no key heads is a short convolution."""

from collections.abc import Mapping
from typing import Any, ClassVar

from opkiln._checkpoints.contents import Layer
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture
from opkiln._checkpoints.formats.gguf_architectures.tensors import Tensor, computed
from opkiln._checkpoints.formats.gguf_file import GgufTensor

_KEY_HEADS = "attention.head_count_kv"
_TAPS = ".shortconv.conv.weight"


class Lfm2(Architecture):
    name = "lfm2"
    model_types: ClassVar[tuple[str, ...]] = ("lfm2",)
    names: ClassVar = {
        "token_embd": "model.embed_tokens",
        "token_embd_norm": "model.embedding_norm",  # It is the last norm, whatever its name.
        "output": "lm_head",
    }
    block_names: ClassVar = Architecture.block_names | {
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    }
    bias_switches: ClassVar = {}

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        config["norm_eps"] = config.pop("rms_norm_eps")
        counts = self.keys.each(_KEY_HEADS, int, self.depth)
        return config | {
            "layer_types": ["full_attention" if count else "conv" for count in counts],
            "conv_L_cache": self.keys.get("shortconv.l_cache", int),
            "block_auto_adjust_ff_dim": False,
        }

    def key_heads(self) -> int:
        return max(self.keys.each(_KEY_HEADS, int, self.depth))

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        if name.endswith(_TAPS):
            return computed(tensor, lambda it: it, (tensor.shape[0], 1, *tensor.shape[1:]))
        return tensor

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        return super().keys_for(config) | {
            _KEY_HEADS: [config.num_key_value_heads * (it != "conv") for it in config.layer_types],
            "feed_forward_length": _mlp_width(config),
            "shortconv.l_cache": config.conv_L_cache,
        }

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        own = super().shapes_for(shapes)
        return {name: it[::2] if name.endswith(_TAPS) else it for name, it in own.items()}


def _mlp_width(config: Any) -> int:
    if not getattr(config, "block_auto_adjust_ff_dim", False):
        return int(config.intermediate_size)
    width = int(config.block_ffn_dim_multiplier * int(2 * config.intermediate_size / 3))
    return int(width + -width % config.block_multiple_of)
