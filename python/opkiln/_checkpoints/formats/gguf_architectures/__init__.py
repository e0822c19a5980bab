"""A class for each of GGUF's architectures. ``base.Architecture`` says what one may change."""

from opkiln._checkpoints.formats.gguf_architectures import gemma, llama, phi3
from opkiln._checkpoints.formats.gguf_architectures.base import Architecture

_ALL: tuple[type[Architecture], ...] = (
    gemma.Gemma3,
    gemma.Gemma4,
    llama.Granite,
    llama.Llama,
    llama.Mistral3,
    phi3.Phi3,
    llama.Qwen2,
    llama.Qwen3,
    llama.SmolLM3,
)
ARCHITECTURES = {it.name: it for it in _ALL}
BY_MODEL_TYPE = {model_type: it for it in _ALL for model_type in it.model_types}
