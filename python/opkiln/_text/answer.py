"""One answer as a job of the scheduler: from tokens to text, and where it stops."""

import time
from collections.abc import Sequence
from typing import Protocol

import torch

from opkiln._models import caches
from opkiln._text.generation import Generation, Request
from opkiln._text.jobs import Job
from opkiln._text.logprobs import Scored, log_probabilities, score
from opkiln._text.sampling import Sampler
from opkiln._text.stop_strings import StopStrings

_MOST_UNREAD = 32


class Guide(Protocol):
    """Steers an answer."""

    def apply(self, logits: torch.Tensor) -> None:
        """Changes the logits of its next token."""

    def accept(self, token: int) -> bool:
        """Whether that token completes it."""


class Answer(Job):
    """Fills in ``result`` from its prompt. Other threads may read the two lists as they grow.

    Attributes:
        pieces: the text so far.
        scores: if ``alternatives`` is a count, one for each token of the answer. With
            ``scores_prompt``, those of the prompt's come first, from its second token on.
    """

    def __init__(
        self,
        request: Request,
        result: Generation,
        guides: Sequence[Guide] = (),
        alternatives: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        model = request.model
        self.result, self.alternatives = result, alternatives
        self.pieces: list[str] = []
        self.scores: list[Scored] = []
        self.text = list(result.prompt)
        self.scored = 0 if scores_prompt else len(self.text) - 1
        self.reads_logits = bool(guides) or alternatives is not None
        self.sampler: Sampler = Sampler(
            request.sampling, request.penalties, self.text, model.stop_tokens
        )
        self._request, self._guides = request, guides
        self._stream = model.codec.stream() if model.codec else _IdStream()
        self._stops = StopStrings(request.stop_strings)
        self._start: float | None = None
        self._logprobs: torch.Tensor

    def may_go_on(self) -> bool:
        return (
            len(self.result.tokens) + 1 < self._request.max_new_tokens
            and len(self.text) + 1 < self._request.model.decoder.context
        )

    def begin(self, sequence: caches.Sequence) -> None:
        if self._start is None:
            self._start, self.result.cached_tokens = time.perf_counter(), sequence.cached_tokens

    def read(self, logits: torch.Tensor) -> None:
        first = self.scored
        known = self.text[first + 1 : first + 1 + len(logits)]
        if self.alternatives is not None:
            logprobs = log_probabilities(logits)
            if known:
                self.scores[first:] = score(logprobs[: len(known)], known, self.alternatives)
            self._logprobs = logprobs[-1:]
        self.scored += len(known)
        for guide in self._guides if len(known) < len(logits) else ():
            guide.apply(logits[-1])

    def accept(self, token: int, draws: int, seconds: float) -> None:
        request, result = self._request, self.result
        self.sampler.accept(token, draws)
        if result.tokens:
            result.decode_seconds += seconds
            result.decode_steps += 1
        elif self._start is not None:
            result.prefill_seconds = time.perf_counter() - self._start
        if token in request.stop_tokens:
            self._finish("stop")
            return
        if self.alternatives is not None:
            self.scores += score(self._logprobs, [token], self.alternatives)
            del self._logprobs
        result.tokens.append(token)
        self.text.append(token)
        self.scored += 1
        if piece := self._stops.push(self._stream.push(token)):
            self.pieces.append(piece)
        if self._stops.is_found or (self._guides and self._is_completed_by(token)):
            self._finish("stop")
        elif len(result.tokens) == request.max_new_tokens:
            self._finish("length")
        elif len(self.text) == request.model.decoder.context:
            self._finish("context")

    def _is_completed_by(self, token: int) -> bool:
        return any(guide.accept(token) for guide in self._guides)

    def _finish(self, reason: str) -> None:
        if piece := self._stops.push(self._stream.finish(), is_last=True):
            self.pieces.append(piece)
        self.result.stop_reason = "stop" if self._stops.is_found else reason
        self.result.text = "".join(self.pieces) if self._request.model.codec else None
        self.is_done = True


class StreamedAnswer(Answer):
    """While others drive the scheduler, it goes only a little ahead of its reader."""

    taken = 0  # Pieces.

    @property
    def is_paused(self) -> bool:  # type: ignore[override]
        return len(self.pieces) - self.taken >= _MOST_UNREAD

    def has_news(self) -> bool:
        return self.is_done or len(self.pieces) > self.taken


class _IdStream:
    """For a model with no tokenizer: its ids, as in "1,2,3"."""

    _separator = ""

    def push(self, token: int) -> str:
        piece, self._separator = f"{self._separator}{token}", ","
        return piece

    def finish(self) -> str:
        return ""
