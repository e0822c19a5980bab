"""A file for each family, which maps transformers' modules to a spec or says why it can't."""

from collections.abc import Callable
from typing import Any

from opkiln._models.families import (
    gemma3,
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

_FAMILIES: dict[str, Callable[[Any], Spec]] = {
    "Gemma3ForCausalLM": gemma3.spec_of,
    "GptOssForCausalLM": gpt_oss.spec_of,
    "GraniteForCausalLM": granite.spec_of,
    "GraniteMoeForCausalLM": granite.mixture_spec_of,
    "Lfm2ForCausalLM": lfm2.spec_of,
    "LlamaForCausalLM": llama.spec_of,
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


def spec_of(model: Any) -> Spec:
    """Raises NotFusable."""
    kind = type(model)
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        raise NotFusable(f"the fused path knows only transformers' {', '.join(_FAMILIES)}")
    check_unmodified(model)
    return _FAMILIES[kind.__name__](model)
