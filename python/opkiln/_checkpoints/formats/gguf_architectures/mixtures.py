"""Mixtures of experts. The loader joins each layer's gates and ups, as for any checkpoint."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from opkiln._checkpoints.contents import Layer
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture
from opkiln._checkpoints.formats.gguf_architectures.gemma import Gemma4
from opkiln._checkpoints.formats.gguf_architectures.llama import Granite
from opkiln._checkpoints.formats.gguf_architectures.qwen3_5 import Qwen35
from opkiln._checkpoints.formats.gguf_architectures.tensors import Tensor, as_matrix, computed
from opkiln._checkpoints.formats.gguf_file import GgufTensor

_SHARED = "expert_shared_feed_forward_length"


def expert_names(block: str = "mlp", router: str = "gate") -> dict[str, str]:
    parts = ("gate", "up", "gate_up", "down")
    names = {f"ffn_{part}_exps.weight": f"{block}.experts.{part}_proj" for part in parts}
    return names | {"ffn_gate_inp": f"{block}.{router}"}


class Mixture(Architecture):
    block_names: ClassVar = Architecture.block_names | expert_names()
    count_setting: ClassVar[str] = "num_local_experts"  # In transformers' config.
    top_k_setting: ClassVar[str] = "num_experts_per_tok"
    # Its name for the width of an expert, where the file has a key for that.
    width_setting: ClassVar[str | None] = None

    def read_config(self) -> dict[str, Any]:
        self.experts = self.keys.get("expert_count", int)
        if not 0 < (used := self.keys.get("expert_used_count", int)) <= self.experts:
            raise self.keys.error(f"expert_used_count is {used}, of {self.experts} experts")
        own = {self.count_setting: self.experts, self.top_k_setting: used}
        if self.width_setting is not None:
            own[self.width_setting] = self.keys.get("expert_feed_forward_length", int)
        return super().read_config() | own

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        if not name.endswith("_exps.weight"):
            return super().convert(name, tensor)
        if len(tensor.shape) != 3 or tensor.shape[0] != self.experts:
            raise self.keys.error(f"{name} must hold a matrix for each of {self.experts} experts")
        return as_matrix(tensor)

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        own = {"expert_count": getattr(config, cls.count_setting)}
        own["expert_used_count"] = getattr(config, cls.top_k_setting)
        if cls.width_setting is not None:
            own["expert_feed_forward_length"] = getattr(config, cls.width_setting)
        return super().keys_for(config) | own

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        split = {}
        for name, shape in shapes.items():
            if ".experts.gate_up_proj" not in name:
                split[name] = shape
                continue
            half = (shape[0], shape[1] // 2, *shape[2:])
            split |= {name.replace("gate_up", part): half for part in ("gate", "up")}
        return super().shapes_for(split)


class Mixtral(Mixture):
    name = "llama"  # With an expert_count.
    model_types = ("mixtral",)
    bias_switches: ClassVar = {}
    rotates_neighbours = True


class Qwen3Moe(Mixture):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    count_setting = "num_experts"
    width_setting = "moe_intermediate_size"

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"norm_topk_prob": True}


class Qwen35Moe(Mixture, Qwen35):
    name = "qwen35moe"
    model_types = ("qwen3_5_moe_text",)
    converter_joins = False
    count_setting = "num_experts"
    width_setting = "moe_intermediate_size"
    block_names: ClassVar = {
        **Qwen35.block_names,
        **expert_names(),
        **{f"ffn_{it}_shexp": f"mlp.shared_expert.{it}_proj" for it in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }

    def intermediate_size(self) -> int:
        return self.keys.get("feed_forward_length", int, 0)

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        dense = config.pop("intermediate_size")
        return config | {"shared_expert_intermediate_size": self.keys.get(_SHARED, int, dense)}

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        if name.endswith(".ffn_gate_inp_shexp.weight"):
            return computed(tensor, torch.clone, (1, math.prod(tensor.shape)))
        return super().convert(name, tensor)

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        return super().keys_for(config) | {_SHARED: config.shared_expert_intermediate_size}


class GraniteMoe(Mixture, Granite):
    name = "granitemoe"
    model_types = ("granitemoe",)
    block_names: ClassVar = Architecture.block_names | expert_names("block_sparse_moe", "router")


class Gemma4Moe(Mixture, Gemma4):
    count_setting = "num_experts"
    top_k_setting = "top_k_experts"
    width_setting = "moe_intermediate_size"
    block_names: ClassVar = {
        **Gemma4.block_names,
        **{name: own.removeprefix("mlp.") for name, own in expert_names().items()},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{it}": f"post_feedforward_layernorm_{it}" for it in (1, 2)},
    }

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"enable_moe_block": True}

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return super(Mixture, cls).shapes_for(shapes)  # The converter leaves gate and up as one.


class GptOss(Mixture):
    name = "gpt-oss"
    model_types = ("gpt_oss",)
    width_setting = "intermediate_size"
    block_names: ClassVar = {
        **{name: own for name, own in Architecture.block_names.items() if name != "ffn_norm"},
        **expert_names(router="router"),
        **{f"ffn_{it}_exps.bias": f"mlp.experts.{it}_proj_bias" for it in ("gate", "up", "down")},
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    }

    def window(self, context: int) -> dict[str, Any]:
        return {"sliding_window": self.keys.get("attention.sliding_window", int)}

    def rope(self, **options: Any) -> dict[str, Any]:
        return super().rope(heeded=("truncate",))

    def weights(self) -> dict[str, Tensor | Layer]:
        weights: dict[str, Any] = super().weights()
        for name in [name for name in weights if name.endswith(".gate_proj_bias")]:
            gate, up = weights.pop(name), weights.pop(name.replace("gate_", "up_"), None)
            if up is None or up.shape != gate.shape or len(up.shape) != 2:
                raise self.keys.error("ffn_gate_exps.bias and ffn_up_exps.bias must have one shape")
            weights[name.replace("gate_", "gate_up_")] = _interleaved(gate, up)
        return weights

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        return super().keys_for(config) | {"attention.sliding_window": config.sliding_window}

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        turned = {name: (it[0], it[2], it[1]) for name, it in shapes.items() if len(it) == 3}
        return super().shapes_for({**shapes, **turned})


def _interleaved(gate: GgufTensor, up: GgufTensor) -> Tensor:
    ups, shape = computed(up, torch.clone), (gate.shape[0], 2 * gate.shape[1])
    return computed(gate, lambda gates: torch.stack([gates, ups.read()], dim=-1), shape)
