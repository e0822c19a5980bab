"""Turns llama.cpp's names and conventions into those of transformers."""

import dataclasses
import re
import warnings
from pathlib import Path

import torch

from opkiln._checkpoints.contents import Contents, Dense, Packed, import_each
from opkiln._checkpoints.formats.gguf_config import config_of, layers_with_bias
from opkiln._checkpoints.formats.gguf_file import (
    FLOAT_TYPES,
    REENCODED_TYPES,
    GgufTensor,
    read_file,
)
from opkiln._checkpoints.formats.gguf_tokenizer import TokenizerFiles, token_ids
from opkiln._checkpoints.settings import Settings

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_BLOCK_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclasses.dataclass(frozen=True)
class _Zeros:
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device="cpu")[rows]


def read_contents(path: Path) -> Contents:
    metadata, tensors = read_file(path)
    config = config_of(metadata, tensors)
    renamed = {}
    for name, tensor in tensors.items():
        own_name = _rename(name, metadata)
        if config["model_type"] == "llama" and re.search(r"\.attn_[qk]\.", name):
            tensor = _in_halves(tensor, config["head_dim"], metadata)
        renamed[own_name] = tensor
    dense: dict[str, Dense] = {n: it for n, it in renamed.items() if it.type_name in FLOAT_TYPES}
    packed = {name.removesuffix(".weight"): t for name, t in renamed.items() if name not in dense}
    # In llama.cpp each bias is optional, and in transformers a group of layers has all or none.
    for name, tensor in tensors.items():
        if name.endswith(tuple(f".{layer}.weight" for layer in layers_with_bias(config))):
            bias = _rename(name, metadata).removesuffix("weight") + "bias"
            if bias not in renamed:
                dense[bias] = _Zeros(path, tensor.shape[:1])
    # llama.cpp rounds activations to 8 bits too.
    layers = import_each(path, list(packed), lambda name: Packed(packed[name].pack(), "int8"))
    _tell_of_reencoding(path, tensors)

    ids = token_ids(metadata)
    generation = {
        "repetition_penalty": metadata.get("general.sampling.penalty_repeat", float, None),
        "suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens", list, None),
    }
    return Contents(
        path,
        Settings(config | ids, path),
        layers,
        dense,
        generation=Settings(ids | {key: it for key, it in generation.items() if it}, path),
        tokenizer_files=TokenizerFiles(metadata),
    )


def _tell_of_reencoding(path: Path, tensors: dict[str, GgufTensor]) -> None:
    parts = []
    for kind in REENCODED_TYPES:
        if names := [name for name, tensor in tensors.items() if tensor.type_name == kind]:
            parts.append(f"{kind} in {', '.join(it.removesuffix('.weight') for it in names)}")
    if parts:
        warnings.warn(
            f"{path}: some tensors are encoded again at 8 bits, which changes them by under 1% "
            f"and takes more memory: {'; '.join(parts)}",
            stacklevel=2,
        )


def _rename(name: str, metadata: Settings) -> str:
    module, _, kind = name.rpartition(".")
    if kind in ("weight", "bias"):
        if module in _MODULES:
            return f"{_MODULES[module]}.{kind}"
        if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in _BLOCK_MODULES:
            return f"model.layers.{match[1]}.{_BLOCK_MODULES[match[2]]}.{kind}"
    raise metadata.error(f"it holds {name}, a kind of tensor that opkiln can't import")


def _in_halves(tensor: GgufTensor, head_size: int, metadata: Settings) -> GgufTensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    if head_size <= 0 or head_size % 2 != 0 or tensor.shape[0] % head_size != 0:
        raise metadata.error(f"heads of {head_size} don't fit a tensor of {tensor.shape[0]} rows")
    order = torch.arange(tensor.shape[0]).view(-1, head_size // 2, 2).transpose(1, 2)
    return dataclasses.replace(tensor, row_order=order.flatten())
