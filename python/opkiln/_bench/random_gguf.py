"""A GGUF file of any known architecture's shape, with random weights and no vocabulary."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_SAMPLE_ROWS = 64
_BLOCK = 32
# The matrices that llama.cpp's quantizer leaves in float32.
_KEPT_IN_FLOAT = re.compile(r"\.bias$|ffn_gate_inp|conv1d|\.conv\.")
# The value of each element, where it is not 1.
_VECTORS = {".bias": 0.0, ".ssm_a": -1.0}


@dataclasses.dataclass(frozen=True)
class GgufShape:
    architecture: str
    keys: dict[str, Any]
    tensors: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, config: Any) -> "GgufShape | None":
        """None if opkiln knows no architecture for this config of transformers'."""
        from transformers import AutoModelForCausalLM

        from opkiln._checkpoints.formats.gguf_architectures import architecture_of

        if (architecture := architecture_of(config)) is None:
            return None
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        shapes = {name: tuple(it.shape) for name, it in model.state_dict().items()}
        if config.tie_word_embeddings:
            del shapes["lm_head.weight"]
        keys = architecture.keys_for(config)
        return cls(architecture.name, keys, architecture.shapes_for(shapes))

    def quantized(self) -> dict[str, tuple[int, ...]]:
        matrices = ((name, it) for name, it in self.tensors.items() if len(it) > 1)
        return {name: it for name, it in matrices if not _KEPT_IN_FLOAT.search(name)}

    def fits_blocks(self) -> bool:
        return all(shape[-1] % _BLOCK == 0 for shape in self.quantized().values())

    def bytes_read(self, bits_per_weight: float) -> float:
        """By one decode step: a row of each embedding, and only the chosen experts."""
        total, quantized = 0.0, self.quantized()
        for name, shape in self.tensors.items():
            size = math.prod(shape) * (bits_per_weight / 8 if name in quantized else 4)
            is_head = name == "token_embd.weight" and "output.weight" not in self.tensors
            if "_exps" in name:
                size *= self.keys["expert_used_count"] / self.keys["expert_count"]
            total += 0 if "token_embd" in name and not is_head else size
        return total

    def write(self, path: Path, type_name: str) -> None:
        import gguf

        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            kind = kind or gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{self.architecture}.{key}", value, kind)
        writer.add_tokenizer_model("none")
        types = gguf.GGMLQuantizationType
        kinds = dict.fromkeys(self.tensors, types.F32)
        kinds |= dict.fromkeys(self.quantized(), types[type_name])
        for name, shape in self.tensors.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kinds[name]))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        random = np.random.default_rng(0)
        for name, shape in self.tensors.items():
            writer.write_tensor_data(_values(name, shape, kinds[name], random))
        writer.close()


def _values(
    name: str, shape: tuple[int, ...], kind: Any, random: np.random.Generator
) -> NDArray[Any]:
    import gguf

    if len(shape) == 1 or name.endswith(".bias"):
        value = next((it for end, it in _VECTORS.items() if name.endswith(end)), 1.0)
        return np.full(shape, value, np.float32)
    sample = random.standard_normal((_SAMPLE_ROWS, shape[-1]), np.float32) / shape[-1] ** 0.5
    return gguf.quantize(sample, kind)[random.integers(_SAMPLE_ROWS, size=shape[:-1])]
