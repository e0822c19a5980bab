"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

import dataclasses
from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Attention, ClampedGate, Experts, Rotation, Spec


def spec_of(model: Any) -> Spec:
    return llama.spec_of(model, _attention, _mixture)


def _attention(module: Any, rotation: Rotation) -> Attention:
    attention = parts.attention(module, rotation, module.sliding_window)
    return dataclasses.replace(attention, sinks=module.sinks)


def _mixture(block: Any) -> Experts:
    own = block.experts
    gate = ClampedGate(float(own.alpha), float(own.limit))
    biases = (own.gate_up_proj_bias, own.down_proj_bias)
    return Experts(parts.router(block.router), own.gate_up_proj, own.down_proj, gate, biases)
