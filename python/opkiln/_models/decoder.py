"""A language model as one step function. It holds weights; each sequence's cache is an argument."""

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

# Prompts are cut at multiples of this, as recurrences cut them, so that no cut changes a bit.
GRID = 64
_FIRST_CAPACITY = 1024


class CacheFull(torch.OutOfMemoryError):
    """The device has no memory for more of the cache. What raised this has changed no cache."""


class Batch(NamedTuple):
    """The tokens of a step, flat: each has a position, and a sequence, which indexes the caches."""

    tokens: Sequence[int]
    positions: Sequence[int]
    sequences: Sequence[int]
    rows: Sequence[int]  # The tokens after which logits are wanted, in order.
    # For a decoder that runs ahead: the sampler's, whose token in a row stands in for -1 - row.
    choices: torch.Tensor | None = None
    borrows: bool = False  # The logits need last only until the decoder's next step.

    @classmethod
    def of(cls, tokens: Sequence[int], position: int, last: int = 1) -> "Batch":
        """One sequence's tokens, wanting the logits after the ``last`` of them."""
        count = len(tokens)
        return cls(
            tokens, range(position, position + count), [0] * count, range(count - last, count)
        )


@dataclasses.dataclass(eq=False)
class Cache:
    """One sequence's state. A token reads what lies before its position, and overwrites its own."""

    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    capacity: int = 0
    prepared: Any = None  # What a decoder has made for these very tensors.
    slot: int | None = None  # In place of those three, if the decoder has pages.
    furthest: int = 0  # The longest that its text has been since it last began.
    keeps_all: bool = False  # Even what has left a window.

    def advance(self, position: int, length: int) -> None:
        """Before a write, so that the state is not trusted if that is interrupted."""
        self.furthest = max(self.furthest if position > 0 else 0, length)


class Decoder(abc.ABC):
    why_not_fused: str | None = None
    # A text longer than this is rotated otherwise from its start (LongRoPE).
    rope_switch: int | None = None
    has_one_cache = False  # Its own, whichever a step is given.
    has_pages = False  # Then a fork shares them, and a step reads the weights once for all.
    runs_ahead = False  # A step returns before the device has computed it.
    # How far a cache can go back from its furthest, other than to the start. None is any way.
    max_rewind: int | None = None

    def __init__(self, context: int, vocabulary_size: int, max_tokens: int, max_rows: int) -> None:
        self.context = context
        self.vocabulary_size = vocabulary_size
        self.max_tokens = min(max_tokens, context)
        self.max_rows = min(max_rows, self.max_tokens)

    @abc.abstractmethod
    def step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        """Adds the tokens to their caches. Gives float32 ``[len(batch.rows), vocabulary]``."""

    def resumes_at(self, cache: Cache, wanted: int) -> int:
        """The latest position, up to ``wanted``, at which a step can go on with this cache."""
        can = self.max_rewind is None or cache.furthest - wanted <= self.max_rewind
        return wanted if can else 0

    @abc.abstractmethod
    def fork(self, cache: Cache, length: int) -> Cache:
        """One that holds the same first ``length`` tokens, and goes its own way."""

    def take_snapshot(self) -> None:  # noqa: B027
        """In place of a fork, if it has one cache: ``resumes_at`` then reaches this position."""

    def expect(self, tokens: int) -> None:  # noqa: B027
        """All caches together will hold at most so many."""

    @abc.abstractmethod
    def release(self, cache: Cache) -> None:
        """Empties a cache. Until then, it holds its pages."""

    @abc.abstractmethod
    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        """The tensors of a cache. Each grows along its second dimension."""

    def _check_fits(self, length: int) -> None:
        if length > self.context:
            raise ValueError(f"tokens: {length} of them don't fit the context of {self.context}")


class UnpagedDecoder(Decoder):
    """Each sequence has tensors of its own, and a call of its own."""

    def step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        if len(batch.tokens) == len(batch.rows) == 1:  # Decoding feels each microsecond.
            cache, position = caches[batch.sequences[0]], batch.positions[0]
            self._make_room(cache, position + 1)
            cache.advance(position, position + 1)
            return self._run(batch.tokens, position, [0], cache)
        results = []
        for start, stop in runs_of(batch):
            cache = caches[batch.sequences[start]]
            self._make_room(cache, batch.positions[stop - 1] + 1)
            cache.advance(batch.positions[start], batch.positions[stop - 1] + 1)
            while start < stop:
                end, rows = cut(batch, start, stop, self.max_tokens, self.max_rows)
                results.append(
                    self._run(batch.tokens[start:end], batch.positions[start], rows, cache)
                )
                start = end
        return results[0] if len(results) == 1 else torch.cat(results)

    def fork(self, cache: Cache, length: int) -> Cache:
        with torch.inference_mode(False):  # It outlives the caller's mode.
            tensors = [tensor.clone() for tensor in cache.tensors]
        return Cache(tensors, cache.capacity, furthest=cache.furthest)

    def release(self, cache: Cache) -> None:
        cache.tensors, cache.capacity, cache.prepared, cache.furthest = [], 0, None, 0

    @abc.abstractmethod
    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        """At most ``max_tokens`` of one sequence. With ``max_rows`` rows, the last is wanted."""

    def _make_room(self, cache: Cache, length: int) -> None:
        """Doubles the cache as the text grows, since a model's whole context may not fit."""
        self._check_fits(length)
        if length <= cache.capacity:
            return
        capacity = min(max(_FIRST_CAPACITY, 1 << length.bit_length()), self.context)
        with torch.inference_mode(False):  # It outlives the caller's mode.
            tensors = self.empty_state(capacity)
        for old, new in zip(cache.tensors, tensors, strict=False):
            new[:, : old.shape[1]] = old
        cache.tensors, cache.capacity, cache.prepared = tensors, capacity, None


def cut(batch: Batch, start: int, stop: int, tokens: int, rows: int) -> tuple[int, list[int]]:
    """Where a piece with at most so many tokens and rows ends, and its rows from ``start``."""
    first = bisect.bisect_left(batch.rows, start)
    wanted = batch.rows[first : first + rows]
    if stop - start == tokens + 1 and tokens > GRID:
        tokens -= GRID  # A lone token is rounded otherwise than within a prompt.
    end = min(stop, start + tokens, wanted[-1] + 1 if len(wanted) == rows else stop)
    return end, [row - start for row in wanted if row < end]


def runs_of(batch: Batch) -> Iterator[tuple[int, int]]:
    """The ranges in which one sequence's positions follow each other."""
    positions, sequences = batch.positions, batch.sequences
    starts = [
        at
        for at in range(1, len(positions))
        if sequences[at] != sequences[at - 1] or positions[at] != positions[at - 1] + 1
    ]
    return itertools.pairwise([0, *starts, len(positions)])
