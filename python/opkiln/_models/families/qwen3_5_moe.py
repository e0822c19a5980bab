"""Qwen 3.5's mixtures: each token also goes through a shared expert, which has a gate."""

import dataclasses
from typing import Any

from opkiln._models.families import parts, qwen3_5
from opkiln._models.spec import Experts, Router, Spec


def spec_of(model: Any) -> Spec:
    return qwen3_5.spec_of(model, _mixture)


def _mixture(block: Any) -> Experts:
    gate = block.shared_expert_gate
    weight = parts.router_weight(gate, "the gate of its shared expert")
    return dataclasses.replace(
        parts.experts(block.experts, parts.router(block.gate)),
        shared=parts.mlp(block.shared_expert),
        shared_gate=Router(weight, 1, "sigmoid", gate.bias),
    )
