"""Drives the op ``_sample`` through one answer. src/text does the same in C++."""

import dataclasses
import math
import secrets
from collections.abc import Sequence

import torch

from opkiln._base.checks import check_integer, check_number
from opkiln._base.limits import MAX_SEED
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._text.penalties import Penalties

_sample = ops._sample.default


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The defaults pick the likeliest."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "min_p"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 0, 2**31 - 1)
        if self.seed is not None:
            check_integer("seed", self.seed, 0, MAX_SEED)


class Sampler:
    """Picks the tokens of one answer, a call for each."""

    def __init__(
        self,
        sampling: Sampling,
        penalties: Penalties,
        prompt: Sequence[int],
        stop_tokens: Sequence[int] = (),
    ) -> None:
        seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
        top_k = sampling.top_k or 0
        self._settings = (sampling.temperature, sampling.top_p, top_k, sampling.min_p, seed)
        self._draws = 0
        self._best: torch.Tensor | None = None
        self._on_cpu: torch.Tensor | None = None
        self._penalties = None if penalties == Penalties() else penalties
        self._is_greedy = sampling.temperature == 0 and self._penalties is None
        self._history = torch.tensor(prompt, dtype=torch.int64)
        self._prompt_length = len(prompt)
        self._stop_tokens = stop_tokens

    def __call__(self, logits: torch.Tensor) -> int:
        """``logits`` is float32 ``[vocabulary]``."""
        if logits.is_cuda and self._is_greedy and (token := self._likeliest(logits)) is not None:
            return token
        if not logits.is_cpu:
            # From a GPU, a copy into pinned memory is several times quicker.
            if self._on_cpu is None:
                self._on_cpu = torch.empty_like(logits, device="cpu", pin_memory=logits.is_cuda)
            logits = self._on_cpu.copy_(logits)
        more = self._penalty_arguments(self._penalties) if self._penalties else ()
        token, self._draws = call(_sample, logits, *self._settings, self._draws, *more).tolist()
        if self._penalties:
            self._history = torch.cat([self._history, torch.tensor([token])])
        return token

    def _likeliest(self, logits: torch.Tensor) -> int | None:
        """The op's own token, with one small copy from the GPU. None if the op would refuse."""
        if self._best is None:
            with torch.inference_mode(False):  # A stream may go on in another mode.
                self._best = torch.zeros(2, dtype=torch.int64, device=logits.device)
        torch.max(logits, 0, out=(self._best.view(torch.float32)[0], self._best[1]))
        found = self._best.cpu().numpy()
        return int(found[1]) if math.isfinite(found.view("float32")[0]) else None

    def _penalty_arguments(self, penalties: Penalties) -> tuple[object, ...]:
        length = len(self._history)
        made = length - self._prompt_length
        suppressed = [*penalties.suppress_tokens]
        if made == 0:
            suppressed += penalties.begin_suppress_tokens
        if made < penalties.min_new_tokens or length < penalties.min_length:
            suppressed += self._stop_tokens
        return (
            self._history,
            self._prompt_length,
            penalties.repetition_penalty,
            penalties.presence_penalty,
            penalties.frequency_penalty,
            penalties.no_repeat_ngram_size,
            torch.tensor(suppressed) if suppressed else None,
        )
