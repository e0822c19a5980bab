"""A small language model through the Metal delegate, beside the CPU."""

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln._models.shapes import random_model
from opkiln._text.language_model import LanguageModel

_ROUNDS = 3
# The CPU rounds activations to int8, and Metal doesn't.
MOST_DIFFERENCE = 0.1


class Timing(NamedTuple):
    prefill_rate: float
    decode_rate: float
    difference: float  # Of its logits from the CPU's, as a share of those.


def time_devices(config: Any, prompt_tokens: int, new_tokens: int) -> dict[str, Timing]:
    """On random weights at 4 bits. Raises UserWarning if the delegate would run on the CPU."""
    source = LanguageModel(random_model(config), context=prompt_tokens + new_tokens + 1)
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(config.vocab_size, (_ROUNDS, prompt_tokens), generator=random).tolist()
    models = {}
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", ".* was exported for Metal")
        for device in ("metal", "cpu"):
            source.export(path := Path(folder) / f"{device}.pte", device)
            models[device] = LanguageModel(path)
    timings = {}
    logits = {device: model.logits(prompts[0][:4]) for device, model in models.items()}
    for device, model in models.items():
        runs = [model.generate(prompt, new_tokens, ignore_stop=True) for prompt in prompts]
        timings[device] = Timing(
            max((prompt_tokens - it.cached_tokens) / it.prefill_seconds for it in runs),
            max(it.decode_rate for it in runs),
            float((logits[device] - logits["cpu"]).norm() / logits["cpu"].norm()),
        )
    return timings
