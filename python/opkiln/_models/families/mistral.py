"""Mistral: a Llama whose layers may all have a sliding window. Ministral 3 scales late queries."""

import dataclasses
import functools
from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Attention, Rotation, Spec


def spec_of(model: Any) -> Spec:
    window = model.config.sliding_window
    return llama.spec_of(model, functools.partial(parts.attention, window=window))


def ministral3_spec_of(model: Any) -> Spec:
    rope = model.config.rope_parameters
    factor = rope.get("llama_4_scaling_beta")
    growth = (float(factor), rope["original_max_position_embeddings"]) if factor else None

    def attention(module: Any, rotation: Rotation) -> Attention:
        plain = parts.attention(module, rotation, model.config.sliding_window)
        return dataclasses.replace(plain, query_growth=growth)

    return llama.spec_of(model, attention)
