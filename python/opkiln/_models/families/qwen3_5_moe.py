"""Qwen 3.5's mixtures: each token also goes through a shared expert, which has a gate."""

import dataclasses
from typing import Any

from torch import nn

from opkiln._models.families import parts, qwen3_5
from opkiln._models.spec import Experts, NotFusable, Router, Spec
from opkiln._quant.layers import QuantizedLinear


def spec_of(model: Any) -> Spec:
    return qwen3_5.spec_of(model, _mixture)


def _mixture(block: Any) -> Experts:
    gate = block.shared_expert_gate
    if type(gate) not in (nn.Linear, QuantizedLinear):
        raise NotFusable(f"the gate of its shared expert is a {type(gate).__name__}")
    # Some checkpoints quantize even this one row.
    weight = gate.weight if type(gate) is nn.Linear else gate.weight.dequantize()
    return dataclasses.replace(
        parts.experts(block.experts, parts.router(block.gate)),
        shared=parts.mlp(block.shared_expert),
        shared_gate=Router(weight, 1, "sigmoid", gate.bias),
    )
