"""Qwen 3.5: Gated DeltaNet layers, whose value heads llama.cpp keeps in another order."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from opkiln._checkpoints.contents import Layer, Packed, import_each
from opkiln._checkpoints.dense import Computed
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture
from opkiln._checkpoints.formats.gguf_architectures.tensors import Tensor, computed, with_rows
from opkiln._checkpoints.formats.gguf_file import FLOAT_TYPES, GgufTensor

_RECURRENT = "attention.recurrent_layers"
_KINDS = ("full_attention", "linear_attention")
_SIZES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Newer files hold each of these pairs as one tensor.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class Qwen35(Architecture):
    name = "qwen35"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    block_names: ClassVar = {
        **{name: own for name, own in Architecture.block_names.items() if name != "ffn_norm"},
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.A_log",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    # The sections are for the rows and columns of an image. In text, all have one position.
    ignored_keys = (*Architecture.ignored_keys, "rope.dimension_sections")
    may_rotate_a_part = True
    converter_joins: ClassVar[bool] = True

    def read_config(self) -> dict[str, Any]:
        keys = self.keys
        is_recurrent = self._recurrent_layers()
        self._drop_prediction_layers()
        sizes = {own: keys.get(key, int) for key, own in _SIZES.items()}
        _, size, key_heads, heads = sizes.values()
        if min(sizes.values()) < 1 or heads % key_heads != 0:
            raise keys.error(f"{', '.join(_SIZES)} can't be {list(sizes.values())}")
        keys.choice("ssm.inner_size", (heads * size,))
        return super().read_config() | {
            **sizes,
            "linear_value_head_dim": size,
            "layer_types": [_KINDS[it] for it in is_recurrent[: self.depth]],
        }

    def _recurrent_layers(self) -> list[bool]:
        if (period := self.keys.get("full_attention_interval", int, 4)) < 1:
            raise self.keys.error(f"full_attention_interval must be positive, got {period}")
        if _RECURRENT in self.keys:
            return self.keys.each(_RECURRENT, bool, self.depth)
        return [(layer + 1) % period != 0 for layer in range(self.depth)]

    def _drop_prediction_layers(self) -> None:
        """The last blocks may draft tokens for speculative decoding, and make no logit."""
        count = self.keys.choice("nextn_predict_layers", range(self.depth), 0)
        self.depth -= count
        blocks = tuple(f"blk.{self.depth + at}." for at in range(count))
        self.tensors = {k: it for k, it in self.tensors.items() if not k.startswith(blocks)}

    def weights(self) -> dict[str, Tensor | Layer]:
        heads, size = self.config["linear_num_value_heads"], self.config["linear_value_head_dim"]
        for name in list(self.tensors):
            if match := re.fullmatch(rf"(blk\.\d+)\.({'|'.join(_JOINED)})\.weight", name):
                tensor = self.tensors.pop(name)
                last = heads * size if match[2] == "attn_qkv_gate" else heads
                parts = torch.arange(tensor.shape[0]).tensor_split([-last])
                for part, rows in zip(_JOINED[match[2]], parts, strict=True):
                    self.tensors[f"{match[1]}.{part}.weight"] = with_rows(tensor, rows)
        return super().weights()

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        kind, size = name.removesuffix(".weight"), self.config["linear_value_head_dim"]
        if kind.endswith((".attn_qkv", ".attn_gate", ".ssm_conv1d")):
            tensor = with_rows(tensor, self._grouped(name, tensor.shape[0], size))
        elif kind.endswith((".ssm_beta", ".ssm_alpha", ".ssm_dt.bias", ".ssm_a")):
            tensor = with_rows(tensor, self._grouped(name, tensor.shape[0], 1))
        if kind.endswith(".ssm_out"):
            return _with_columns(name, tensor, self._grouped(name, tensor.shape[-1], size))
        if kind.endswith(".ssm_conv1d"):
            return computed(tensor, lambda it: it, (tensor.shape[0], 1, *tensor.shape[1:]))
        if kind.endswith(".ssm_a"):
            return computed(tensor, lambda it: it.neg().log())
        if kind.endswith("norm") and not kind.endswith(".ssm_norm"):
            return computed(tensor, lambda it: it - 1)  # transformers stores each gain less one.
        return tensor

    def _grouped(self, name: str, length: int, size: int) -> torch.Tensor:
        """The file's index for each of ``length`` features, the last of which are value heads'.

        In llama.cpp the heads take their key heads in turn, and in transformers neighbours share.
        """
        heads, key_heads = (self.config[f"linear_num_{it}_heads"] for it in ("value", "key"))
        if heads * size > length:
            raise self.keys.error(f"{name} is too small for {heads} heads")
        others, values = torch.arange(length).tensor_split([-heads * size])
        return torch.cat([others, values.view(-1, key_heads, size).transpose(0, 1).flatten()])

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        rope = config.rope_parameters
        return super().keys_for(config) | {
            **{key: getattr(config, own) for key, own in _SIZES.items()},
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            _RECURRENT: [kind == "linear_attention" for kind in config.layer_types],
            "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0][:4],
        }

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        own = super().shapes_for(shapes)
        for name in [it for it in own if it.endswith(".ssm_conv1d.weight")]:
            own[name] = own[name][::2]
            for joined, parts in _JOINED.items() if cls.converter_joins else ():
                first, second = (own.pop(name.replace("ssm_conv1d", it)) for it in parts)
                own[name.replace("ssm_conv1d", joined)] = (first[0] + second[0], first[1])
        return own


def _with_columns(name: str, tensor: GgufTensor, columns: torch.Tensor) -> Tensor | Layer:
    """``tensor[:, columns]``. A quantized block may span two heads, so it stays where it is."""
    if torch.equal(columns, torch.arange(len(columns))):
        return tensor
    if tensor.type_name in FLOAT_TYPES:
        return Computed(
            tensor.path, tensor.shape, lambda rows: tensor.read(rows)[..., columns], tensor.dtype
        )

    def pack(_: str) -> Packed:
        order = columns.argsort().to(torch.int32)
        return Packed(dataclasses.replace(tensor.pack(), permutation=order), "int8")

    return import_each(tensor.path, [name], pack)[name]
