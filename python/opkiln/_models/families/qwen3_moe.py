"""Qwen3-MoE: a Qwen 3 with a mixture of experts in some or all of its layers."""

from typing import Any

from opkiln._models.families import llama, parts, qwen
from opkiln._models.spec import Experts, Mlp, Spec


def spec_of(model: Any) -> Spec:
    return llama.spec_of(model, qwen.attention, _mixture)


def _mixture(block: Any) -> Experts | Mlp:
    if not hasattr(block, "experts"):
        return parts.mlp(block)
    return parts.experts(block.experts, parts.router(block.gate, block.gate.norm_topk_prob))
