"""One sequence's cache, and the tokens that it holds."""

import contextlib
import copy
import threading
from collections.abc import Iterator

import torch

from opkiln._models.decoder import Batch, Cache, Decoder


class PrefixCache:
    """Computes only what it lacks of a text. Threads and streams may take turns at it."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._caches = [Cache()]
        self._tokens: list[int] = []
        self._last_text: list[int] | None = None
        # One token alone is rounded otherwise than within a prompt. With these, a request that is
        # repeated draws the same tokens.
        self._after_prompt: tuple[int, torch.Tensor] | None = None
        self._lock = threading.Lock()

    def logits_after(self, text: list[int], last: int = 1) -> tuple[torch.Tensor, int]:
        """Those after each of the ``last`` tokens, and how many tokens were not computed again.

        A list that is passed again may only have grown, so it is not compared again.
        """
        with self._lock:
            is_prompt = text is not self._last_text
            kept = self._shared_with(text) if is_prompt else len(self._tokens)
            kept = 0 if self._is_rotated_otherwise(len(text)) else kept
            known = self._after_prompt
            if known is not None and last == 1 and known[0] == kept == len(text):
                del self._tokens[kept:]
                self._last_text = text
                return known[1].clone(), kept
            kept = min(kept, len(text) - last)
            # If the step is interrupted, what it overwrote is not trusted.
            del self._tokens[kept:]
            self._last_text, new = text, text[kept:]
            self._after_prompt = None if is_prompt else known
            logits = self._decoder.step(Batch.of(new, kept, last), self._caches)
            self._tokens += new
            if is_prompt and last == 1:
                self._after_prompt = len(text), logits.clone()
            return logits, kept

    def fork(self) -> "PrefixCache":
        """One that holds the same, and goes its own way. The two still take turns at steps."""
        if self._decoder.has_one_cache:
            return self
        with self._lock, torch.inference_mode(False):  # It outlives the caller's mode.
            other = copy.copy(self)
            other._tokens, other._last_text = list(self._tokens), None
            other._caches = [
                Cache([tensor.clone() for tensor in it.tensors], it.capacity) for it in self._caches
            ]
        return other

    def _shared_with(self, text: list[int]) -> int:
        pairs = enumerate(zip(self._tokens, text, strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(self._tokens), len(text)))

    def _is_rotated_otherwise(self, length: int) -> bool:
        switch = self._decoder.rope_switch
        return switch is not None and (len(self._tokens) > switch) != (length > switch)


class CacheLender:
    """Lends the latest cache, or a fork of it while an unfinished answer has it.

    Two answers that took turns at one cache would each compute its whole text again at each token.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.latest = PrefixCache(decoder)
        self._lent: set[PrefixCache] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lend(self) -> Iterator[PrefixCache]:
        with self._lock:
            if self.latest in self._lent:
                self.latest = self.latest.fork()
            cache = self.latest
            self._lent.add(cache)
        try:
            yield cache
        finally:
            self._lent.discard(cache)  # With no lock, as the garbage collector may end a stream.
