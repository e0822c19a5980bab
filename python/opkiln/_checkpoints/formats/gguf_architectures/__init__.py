"""A class for each of GGUF's architectures. ``base.Architecture`` says what one may change."""

from typing import Any

from opkiln._checkpoints.formats.gguf_architectures import (
    gemma,
    lfm2,
    llama,
    mixtures,
    phi3,
    qwen3_5,
)
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture

_ALL: tuple[type[Architecture], ...] = (
    gemma.Gemma2,
    gemma.Gemma3,
    gemma.Gemma4,
    lfm2.Lfm2,
    llama.Granite,
    llama.Llama,
    llama.Mistral3,
    mixtures.GptOss,
    mixtures.GraniteMoe,
    mixtures.Qwen3Moe,
    mixtures.Qwen35Moe,
    phi3.Phi3,
    llama.Qwen2,
    llama.Qwen3,
    qwen3_5.Qwen35,
    llama.SmolLM3,
)
ARCHITECTURES = {it.name: it for it in _ALL}
# What a file of these architectures is if it has experts.
WITH_EXPERTS: dict[str, type[Architecture]] = {
    "gemma4": mixtures.Gemma4Moe,
    "llama": mixtures.Mixtral,
}
_BY_MODEL_TYPE: dict[str, type[Architecture]] = {kind: it for it in _ALL for kind in it.model_types}
_BY_MODEL_TYPE |= dict.fromkeys(mixtures.Mixtral.model_types, mixtures.Mixtral)


def architecture_of(config: Any) -> type[Architecture] | None:
    """That of transformers' config, if llama.cpp's converter gives it one of these."""
    plain = _BY_MODEL_TYPE.get(config.model_type)
    has_experts = plain is gemma.Gemma4 and config.enable_moe_block
    return mixtures.Gemma4Moe if has_experts else plain
