"""Picks the next token. apps/run/text/sampler.cpp draws the same numbers and uses them alike."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

_BLOCK = 256
_NOT_FINITE = "the model's logits hold NaN or infinity"


class Sampler:
    def __init__(
        self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        self._temperature, self._top_p = temperature, top_p
        self._random = np.random.RandomState(seed)

    def __call__(self, logits: torch.Tensor) -> int:
        if self._temperature == 0 and not logits.is_cpu:
            highest, index = logits.max(dim=0)
            if (token := int(index.where(highest.isfinite(), -1))) < 0:
                raise RuntimeError(_NOT_FINITE)
            return token
        values = logits.cpu().numpy()  # NumPy's argmax is vectorized, and PyTorch's is not.
        best = int(values.argmax())
        if not math.isfinite(values[best]):
            raise RuntimeError(_NOT_FINITE)
        if self._temperature == 0:
            return best
        weights = np.zeros(len(values) + -len(values) % _BLOCK, np.float32)
        with np.errstate(over="ignore", under="ignore"):
            scale = np.float32(min(1 / self._temperature, 1e30))
            np.exp((values - values[best]) * scale, out=weights[: len(values)])
        return self._draw_from_nucleus(weights.reshape(-1, _BLOCK))

    def _draw_from_nucleus(self, weights: NDArray[np.float32]) -> int:
        """A draw stands if likelier tokens hold less than top_p; if not, those are drawn from."""
        masses = weights.sum(axis=1).cumsum(dtype=np.float64)
        limit = self._top_p * masses[-1]
        while True:
            target = self._random.random_sample() * masses[-1]
            block = int(masses.searchsorted(target, side="right"))
            within = weights[block].cumsum(dtype=np.float64)
            target -= masses[block - 1] if block else 0
            # Rounding can leave the target just past the block's last token.
            place = min(within.searchsorted(target, side="right"), within.argmax())
            if self._top_p < 1:
                weights = weights * (weights > weights[block, place])
                masses = weights.sum(axis=1).cumsum(dtype=np.float64)
            if self._top_p == 1 or masses[-1] < limit:
                return block * _BLOCK + int(place)
