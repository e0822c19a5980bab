"""Mixtral: a Mistral with a mixture of experts in place of each MLP."""

import functools
from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Experts, NotFusable, Spec


def spec_of(model: Any) -> Spec:
    attention = functools.partial(parts.attention, window=model.config.sliding_window)
    return llama.spec_of(model, attention, _mixture)


def _mixture(block: Any) -> Experts:
    if block.training and block.jitter_noise > 0:
        raise NotFusable("its router adds noise, as the model is in training mode")
    return parts.experts(block.experts, parts.router(block.gate))
