"""Phi-3 and Phi-4: joined projections, LongRoPE, and in Phi-4-mini a partial RoPE."""

from typing import Any, ClassVar

from opkiln._checkpoints.formats.gguf_architectures.base import Architecture


class Phi3(Architecture):
    name = "phi3"
    model_types = ("phi3",)
    block_names: ClassVar = Architecture.block_names | {
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }
    # llama.cpp turns the window off.
    ignored_keys = (*Architecture.ignored_keys, "attention.sliding_window")
    bias_switches: ClassVar = {}
    may_rotate_a_part = True

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        name = "original_max_position_embeddings"  # transformers prefers this one to RoPE's own.
        return config | {
            name: config["rope_parameters"].get(name, config["max_position_embeddings"])
        }

    def window(self, context: int) -> dict[str, Any]:
        return {}

    def rope(self, **options: Any) -> dict[str, Any]:
        self.keys.choice("rope.scaling.type", ("none", "longrope"), "none")
        has_factors = "rope_factors_long.weight" in self.tensors
        return super().rope(default_type="longrope" if has_factors else "linear")

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        keys, part = super().keys_for(config), config.rope_parameters["partial_rotary_factor"]
        return keys | {"rope.dimension_count": int(keys["attention.key_length"] * part)}
