"""Mistral: a Llama whose layers may all have a sliding window."""

import functools
from typing import Any

from opkiln._models.families import llama, parts
from opkiln._models.spec import Spec


def spec_of(model: Any) -> Spec:
    window = model.config.sliding_window
    return llama.spec_of(model, functools.partial(parts.attention, window=window))
