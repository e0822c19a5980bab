"""Llama, and the architectures that differ from it by a few keys."""

from typing import Any, ClassVar

from opkiln._checkpoints.formats.gguf_architectures.base import ATTENTION, MLP, Architecture


class Llama(Architecture):
    name = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "ministral")
    bias_switches: ClassVar = {"attention_bias": ATTENTION, "mlp_bias": MLP}
    rotates_neighbours = True


class Qwen2(Architecture):
    name = "qwen2"
    model_types = ("qwen2",)
    bias_switches: ClassVar = {}

    def layers_with_bias(self) -> tuple[str, ...]:
        return ATTENTION[:3]


class Qwen3(Architecture):
    name = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)


class SmolLM3(Llama):
    name = "smollm3"
    model_types = ("smollm3",)

    def read_config(self) -> dict[str, Any]:
        usual = [(layer + 1) % 4 != 0 for layer in range(self.depth)]
        key = "attention.rope_pattern"
        if key in self.keys and self.keys.each(key, bool, self.depth) != usual:
            raise self.keys.error(f"{key} differs from llama.cpp's, which skips every fourth layer")
        return super().read_config() | {"no_rope_layers": list(map(int, usual))}


class Granite(Llama):
    name = "granite"
    model_types = ("granite",)
    # Granite 4's converter writes these even for a model with no such layer.
    ignored_keys = (*Llama.ignored_keys, "ssm.", "expert_shared_feed_forward_length")
    _FACTORS: ClassVar = {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier",
        "logit_scale": "logits_scaling",
    }

    def read_config(self) -> dict[str, Any]:
        self.keys.choice("rope.scaling.finetuned", (True,), True)  # Its switch for RoPE.
        usual = {"attention.scale": max(self.head_size, 1) ** -0.5}
        return super().read_config() | {
            own: self.keys.get(key, float, 0.0) or usual.get(key, 1.0)
            for key, own in self._FACTORS.items()
        }

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        factors = {key: float(getattr(config, own)) for key, own in cls._FACTORS.items()}
        return super().keys_for(config) | factors


class Mistral3(Architecture):
    """Ministral 3, and Mistral Small 3, whose queries are not scaled by their position."""

    name = "mistral3"
    model_types = ("ministral3",)
    bias_switches: ClassVar = {}
    rotates_neighbours = True

    def rope(self, **options: Any) -> dict[str, Any]:
        original = self.keys.get("rope.scaling.original_context_length", int, 0)
        return {
            "llama_4_scaling_beta": self.keys.get("attention.temperature_scale", float, 0.0),
            "original_max_position_embeddings": original or self.keys.get("context_length", int),
        } | super().rope(heeded=("beta_fast", "beta_slow", "log_multiplier"))
