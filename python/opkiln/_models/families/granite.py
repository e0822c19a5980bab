"""Granite: a Llama with a factor on the embedding, on each block's result and on the logits."""

import dataclasses
from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Experts, Spec


def spec_of(model: Any) -> Spec:
    return _with_factors(llama.spec_of(model), model)


def mixture_spec_of(model: Any) -> Spec:
    def mixture(block: Any) -> Experts:
        return parts.experts(block.experts, parts.router(block.router))

    return _with_factors(llama.spec_of(model, mlp=mixture, mlp_name="block_sparse_moe"), model)


def _with_factors(spec: Spec, model: Any) -> Spec:
    factor = float(model.config.residual_multiplier)
    return dataclasses.replace(
        spec,
        blocks=[dataclasses.replace(block, scale=factor) for block in spec.blocks],
        embedding_scale=float(model.model.embedding_multiplier),
        logit_scale=1 / model.config.logits_scaling,
    )
