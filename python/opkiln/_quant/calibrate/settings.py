"""The arguments of ``quantize_`` that ask for calibration."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from opkiln._base import checks
from opkiln._base.limits import MAX_CALIBRATION_TOKENS, MIN_CALIBRATION_TOKENS

# In a transformers config, so that an adapter of the float model can be refused later.
SMOOTHED_SETTING = "opkiln_smoothed"


class TextEncoder(Protocol):
    start_tokens: list[int]

    def encode_text(self, text: str) -> list[int]: ...


@dataclasses.dataclass(frozen=True)
class Calibration:
    data: Any
    size_mb: float | None = None
    tokens: int | None = None
    seed: int = 0
    # Whoever opens the model supplies these.
    find_tokenizer: Callable[[], TextEncoder | None] = lambda: None
    device: torch.device | None = None  # Where to work, if not where the model is.

    def __post_init__(self) -> None:
        checks.check_integer("seed", self.seed, 0, 2**63 - 1)
        if self.tokens is not None:
            limits = (MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS)
            checks.check_integer("calibration_tokens", self.tokens, *limits)
        if self.size_mb is None:
            return
        if isinstance(self.size_mb, bool) or not isinstance(self.size_mb, int | float):
            raise TypeError(f"size_mb must be a number, got {self.size_mb!r}")
        if not 0 < self.size_mb < math.inf:
            raise ValueError(f"size_mb must be positive and finite, got {self.size_mb}")
