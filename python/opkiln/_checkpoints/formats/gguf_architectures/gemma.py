"""Gemma 2, 3 and 4."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from opkiln._checkpoints.contents import Layer
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture
from opkiln._checkpoints.formats.gguf_architectures.rope import take_factors
from opkiln._checkpoints.formats.gguf_architectures.tensors import Tensor, computed
from opkiln._checkpoints.formats.gguf_file import GgufTensor

_PATTERN = "attention.sliding_window_pattern"
_KINDS = ("full_attention", "sliding_attention")
_NO_ROTATION = 1e30  # As a frequency's divisor.


class _Gemma(Architecture):
    block_names: ClassVar = Architecture.block_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    bias_switches: ClassVar = {}
    period: ClassVar[int] = 6  # Of the layers with no window, unless the file gives another.

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        theta = self.keys.get("rope.freq_base_swa", float, 10000.0)
        local = {"rope_type": "default", "rope_theta": theta}
        return config | {
            "rope_parameters": dict(zip(_KINDS, (config["rope_parameters"], local), strict=True)),
            "final_logit_softcapping": self.keys.get("final_logit_softcapping", float, 0.0) or None,
        }

    def window(self, context: int) -> dict[str, Any]:
        window = self.keys.get("attention.sliding_window", int, 0) or context
        return {"sliding_window": window, "layer_types": [_KINDS[it] for it in self.has_window()]}

    def has_window(self) -> list[bool]:
        """For each layer. The file gives a list, or the period of the layers that have none."""
        period = self.keys.raw(_PATTERN, self.period)
        if not self.keys.get("attention.sliding_window", int, 0):
            return [False] * self.depth
        if type(period) is not int:
            return self.keys.each(_PATTERN, bool, self.depth)
        return [period == 0 or (layer + 1) % period != 0 for layer in range(self.depth)]

    @classmethod
    def _window_keys(cls, config: Any) -> dict[str, Any]:
        return {
            "attention.sliding_window": config.sliding_window,
            _PATTERN: [kind == "sliding_attention" for kind in config.layer_types],
            "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        }


class Gemma3(_Gemma):
    name = "gemma3"
    model_types = ("gemma3_text",)
    depth_of_27b = 62

    def read_config(self) -> dict[str, Any]:
        # No key holds it, so llama.cpp tells the one model that differs by its depth.
        divisor = (
            self.width // max(self.heads, 1) if self.depth == self.depth_of_27b else self.head_size
        )
        return super().read_config() | {"query_pre_attn_scalar": divisor}

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        """transformers stores each gain less one."""
        return computed(tensor, lambda it: it - 1) if name.endswith("norm.weight") else tensor

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        return super().keys_for(config) | cls._window_keys(config)


class Gemma2(Gemma3):
    name = "gemma2"
    model_types = ("gemma2",)
    period = 2
    depth_of_27b = 46

    def read_config(self) -> dict[str, Any]:
        for key in ("attention.sliding_window", "final_logit_softcapping"):  # The oldest lack them.
            if key not in self.keys:
                raise self.keys.error(f"{key} is missing; convert the model again")
        config = super().read_config()
        rope = config["rope_parameters"]["full_attention"]  # It has one for all layers.
        self.keys.choice("rope.freq_base_swa", (rope["rope_theta"],), rope["rope_theta"])
        return config | {
            "rope_parameters": rope,
            "attn_logit_softcapping": self.keys.get("attn_logit_softcapping", float),
        }

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        cap = float(config.attn_logit_softcapping or 50)  # llama.cpp always has one.
        return super().keys_for(config) | {"attn_logit_softcapping": cap}


class Gemma4(_Gemma):
    """Its plain keys describe the layers with no window, and transformers' the others."""

    name = "gemma4"
    model_types = ("gemma4_text",)
    names: ClassVar = _Gemma.names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    block_names: ClassVar = _Gemma.block_names | {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    }

    def read_config(self) -> dict[str, Any]:
        keys, has_window = self.keys, self.has_window()
        shared = keys.get("attention.shared_kv_layers", int, 0)
        self.first_shared = first = self.depth - shared
        # llama.cpp shares the last two layers' caches; transformers, the last of each kind.
        if has_window[-1] or (shared and (first < 2 or has_window[first - 2 : first] != [1, 0])):
            raise keys.error(f"{_PATTERN} must end on a full layer, also before the shared ones")
        size = keys.get("attention.key_length_swa", int)
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            keys.choice(key, (size,), size)
        for name in list(self.tensors):  # Files hold these, though nothing reads them.
            match = re.match(r"blk\.(\d+)\.attn_[kv]", name)
            if match and int(match[1]) >= first:
                del self.tensors[name]
        config = super().read_config()
        widths = keys.each("feed_forward_length", int, self.depth)
        return config | {
            "head_dim": size,
            "global_head_dim": self.head_size,
            "num_global_key_value_heads": self._key_heads_of(has_window=False),
            "attention_k_eq_v": f"blk.{first - 1}.attn_v.weight" not in self.tensors,
            "num_kv_shared_layers": shared,
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
            "vocab_size_per_layer_input": config["vocab_size"],
        }

    def intermediate_size(self) -> int:
        return self.keys.each("feed_forward_length", int, self.depth)[0]

    def key_heads(self) -> int:
        return self._key_heads_of(has_window=True)

    def _key_heads_of(self, has_window: bool) -> int:
        counts = self.keys.each("attention.head_count_kv", int, self.depth, self.heads)
        return dict(zip(self.has_window(), counts, strict=True)).get(has_window, counts[0])

    def rope(self, **options: Any) -> dict[str, Any]:
        """The file stills the slow pairs with huge divisors."""
        factors = take_factors(self.keys, self.tensors, "rope_freqs.weight", self.head_size // 2)
        turning = int((factors == 1).sum())
        rope = super().rope()
        if rope["rope_type"] != "default" or (factors[turning:] < _NO_ROTATION / 2).any():
            raise self.keys.error("its RoPE is scaled otherwise than Gemma 4's")
        return rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)}

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        layers = [config.per_layer_config[at] for at in range(config.num_hidden_layers)]
        local, full = config.per_layer_config["sliding_attention"], layers[-1]
        wide = [config.use_double_wide_mlp and it == "reuse" for it in config.kv_sharing_modes]
        return {
            **super().keys_for(full),
            **cls._window_keys(config),
            "feed_forward_length": [config.intermediate_size * (1 + it) for it in wide],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length_swa": local.head_dim,
            "attention.value_length_swa": local.head_dim,
            "rope.dimension_count": full.head_dim,
            "rope.dimension_count_swa": local.head_dim,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        }

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        head_size = max(it[0] for name, it in shapes.items() if name.endswith("q_norm.weight"))
        return super().shapes_for(shapes) | {"rope_freqs.weight": (head_size // 2,)}
