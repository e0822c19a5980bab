"""Log probabilities of tokens, from the model's own logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_LOWEST = -9999.0  # As OpenAI gives it, since JSON has no infinity.


class Scored(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).nan_to_num_(_LOWEST, neginf=_LOWEST)


def score(logprobs: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[Scored]:
    """One for each token, from its row of ``logprobs``."""
    best = logprobs.topk(min(alternatives, logprobs.shape[1]))
    own = logprobs[range(len(tokens)), tokens].tolist()
    rows = zip(tokens, own, best.indices.tolist(), best.values.tolist(), strict=True)
    return [Scored(token, it, list(zip(*pairs, strict=True))) for token, it, *pairs in rows]
