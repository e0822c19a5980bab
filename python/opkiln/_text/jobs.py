"""What the scheduler computes: a text, and the logits that are wanted of it."""

import torch

from opkiln._models.caches import Pool, Sequence
from opkiln._text.sampling import Sampler


class Job:
    """A step can be interrupted and repeated, so ``read`` must not mind getting rows again."""

    text: list[int]
    scored: int  # Logits are wanted after each token from this one on.
    # With one, a token is picked after the text's last, and given to ``accept``.
    sampler: Sampler | None = None
    reads_logits = True
    is_paused = False  # Then it isn't computed, and is the first to lose its pages.
    is_done = False
    error: Exception | None = None

    def may_go_on(self) -> bool:
        """Whether it may need another token after the next that it accepts."""
        return True

    def open(self, pool: Pool) -> Sequence:
        return pool.open(self.text, len(self.text) - self.scored)

    def begin(self, sequence: Sequence) -> None:
        """It has joined the batch, or come back to it."""

    def read(self, logits: torch.Tensor) -> None:
        """Takes those after the tokens from ``scored`` on, and moves it. It may change them."""
        raise NotImplementedError

    def accept(self, token: int, draws: int, seconds: float) -> None:
        """Takes a choice of ``pick_tokens``, and the time of its step."""
        raise NotImplementedError


class Scoring(Job):
    """Keeps the logits after each token of a text."""

    def __init__(self, text: list[int]) -> None:
        self.text, self.scored = text, 0
        self._parts: dict[int, torch.Tensor] = {}

    def read(self, logits: torch.Tensor) -> None:
        self._parts[self.scored] = logits
        self.scored += len(logits)
        self.is_done = self.scored == len(self.text)

    def logits(self) -> torch.Tensor:
        return torch.cat(list(self._parts.values()))


class Continuation(Job):
    """A text that its owner adds to. It pauses once it has the logits after its last token."""

    logits: torch.Tensor
    sequence: Sequence

    def __init__(self, text: list[int], keeps_all: bool) -> None:
        """With ``keeps_all``, its cache holds even what has left a window."""
        self.text, self.scored = text, len(text) - 1
        self._keeps_all = keeps_all

    def open(self, pool: Pool) -> Sequence:
        self.sequence = pool.open(self.text, len(self.text) if self._keeps_all else 1)
        self.sequence.cache.keeps_all = self._keeps_all
        return self.sequence

    def read(self, logits: torch.Tensor) -> None:
        self.logits, self.is_paused = logits, True

    def add(self, tokens: list[int]) -> None:
        self.text += tokens
        self.scored, self.is_paused = len(self.text) - 1, False
