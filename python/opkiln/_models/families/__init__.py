"""A file for each family, which maps transformers' modules to a spec or says why it can't."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

from opkiln._models.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from opkiln._models.families.unmodified import check_unmodified
from opkiln._models.spec import NotFusable, Spec
from opkiln._models.towers import text_model_of

Reader = Callable[[Any], Spec]

_FAMILIES: dict[str, Reader] = {
    "Gemma2ForCausalLM": gemma.gemma2_spec_of,
    "Gemma3ForCausalLM": gemma.gemma3_spec_of,
    "Gemma4ForCausalLM": gemma4.spec_of,
    "Gemma4UnifiedForCausalLM": gemma4.spec_of,
    "GptOssForCausalLM": gpt_oss.spec_of,
    "GraniteForCausalLM": granite.spec_of,
    "GraniteMoeForCausalLM": granite.mixture_spec_of,
    "Lfm2ForCausalLM": lfm2.spec_of,
    "LlamaForCausalLM": llama.spec_of,
    "Ministral3ForCausalLM": mistral.ministral3_spec_of,
    "MinistralForCausalLM": qwen.spec_of,
    "MistralForCausalLM": mistral.spec_of,
    "MixtralForCausalLM": mixtral.spec_of,
    "Phi3ForCausalLM": phi3.spec_of,
    "Qwen2ForCausalLM": qwen.spec_of,
    "Qwen3ForCausalLM": qwen.spec_of,
    "Qwen3MoeForCausalLM": qwen3_moe.spec_of,
    "Qwen3_5ForCausalLM": qwen3_5.spec_of,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe.spec_of,
    "SmolLM3ForCausalLM": smollm3.spec_of,
}
_REGISTERED: dict[type, Reader] = {}


def register(model_class: type) -> Callable[[Reader], Reader]:
    """Decorates a function that makes a :class:`Spec` of a model of exactly this class.

    The function raises :class:`NotFusable` for a model that it can't describe. It replaces any
    earlier one for the class, and opkiln's own.
    """
    if not isinstance(model_class, type) or not hasattr(model_class, "can_generate"):
        raise TypeError(
            f"model_class must be a transformers model's class, got {model_class!r:.80}"
        )

    def add(reader: Reader) -> Reader:
        _REGISTERED[model_class] = reader
        return reader

    return add


@functools.cache
def _import_installed_families() -> None:
    for entry in importlib.metadata.entry_points(group="opkiln.families"):
        entry.load()


def reader_of(kind: type) -> Reader:
    _import_installed_families()
    if kind in _REGISTERED:
        return _REGISTERED[kind]
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        raise NotFusable("no family is registered for it")
    return _FAMILIES[kind.__name__]


def spec_of(model: Any) -> Spec:
    """Raises NotFusable."""
    model = text_model_of(model)
    reader = reader_of(type(model))
    check_unmodified(model, is_registered=type(model) in _REGISTERED)
    if not isinstance(spec := reader(model), Spec):
        raise TypeError(
            f"the family of {type(model).__name__} must return a Spec, got {spec!r:.80}"
        )
    return spec
