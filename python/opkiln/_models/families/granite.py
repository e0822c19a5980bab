"""Granite: a Llama with a factor on the embedding, on each block's result and on the logits."""

import dataclasses
from typing import Any

from opkiln._models.families import llama
from opkiln._models.spec import Spec


def spec_of(model: Any) -> Spec:
    spec = llama.spec_of(model)
    factor = float(model.config.residual_multiplier)
    return dataclasses.replace(
        spec,
        blocks=[dataclasses.replace(block, scale=factor) for block in spec.blocks],
        embedding_scale=float(model.model.embedding_multiplier),
        logit_scale=1 / model.config.logits_scaling,
    )
