"""Turns llama.cpp's names and conventions into those of transformers."""

import warnings
from pathlib import Path

from opkiln._checkpoints.contents import Contents, Dense, Layer, Packed, import_each
from opkiln._checkpoints.formats.gguf_architectures import ARCHITECTURES, WITH_EXPERTS
from opkiln._checkpoints.formats.gguf_architectures.base import Keys
from opkiln._checkpoints.formats.gguf_file import (
    FLOAT_TYPES,
    REENCODED_TYPES,
    GgufTensor,
    read_file,
)
from opkiln._checkpoints.formats.gguf_tokenizer import TokenizerFiles, token_ids
from opkiln._checkpoints.settings import Settings

# Sections of keys for adapters, and for weights that are stored rotated.
_REFUSED_SECTIONS = ("adapter.", "controlvector.", "prism.")


def read_contents(path: Path) -> Contents:
    metadata, tensors = read_file(path)
    metadata.refuse(*(key for key in metadata.values if key.startswith(_REFUSED_SECTIONS)))
    kind = metadata.choice("general.architecture", ARCHITECTURES)
    known = ARCHITECTURES | (WITH_EXPERTS if metadata.raw(f"{kind}.expert_count") else {})
    architecture = known[kind](Keys(metadata, kind), dict(tensors))
    config = architecture.config
    dense: dict[str, Dense] = {}
    packed: dict[str, GgufTensor] = {}
    layers: dict[str, Layer] = {}
    for name, weight in architecture.weights().items():
        if isinstance(weight, Layer):
            layers[name.removesuffix(".weight")] = weight
        elif isinstance(weight, GgufTensor) and weight.type_name not in FLOAT_TYPES:
            packed[name.removesuffix(".weight")] = weight
        else:
            dense[name] = weight
    # llama.cpp rounds activations to 8 bits too.
    layers |= import_each(path, list(packed), lambda name: Packed(packed[name].pack(), "int8"))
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
