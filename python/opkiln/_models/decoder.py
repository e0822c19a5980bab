"""A language model as one step function. It holds weights; each sequence's cache is an argument."""

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_FIRST_CAPACITY = 1024


class Batch(NamedTuple):
    """The tokens of a step, flat: each has a position, and a sequence, which indexes the caches."""

    tokens: Sequence[int]
    positions: Sequence[int]
    sequences: Sequence[int]
    rows: Sequence[int]  # The tokens after which logits are wanted, in order.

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


class Decoder(abc.ABC):
    why_not_fused: str | None = None
    # A text longer than this is rotated otherwise from its start (LongRoPE).
    rope_switch: int | None = None
    has_one_cache = False  # Its own, whichever a step is given.

    def __init__(self, context: int, vocabulary_size: int, max_tokens: int, max_rows: int) -> None:
        self.context = context
        self.vocabulary_size = vocabulary_size
        self.max_tokens = min(max_tokens, context)
        self.max_rows = min(max_rows, self.max_tokens)

    def step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        """Adds the tokens to their caches. Gives float32 ``[len(batch.rows), vocabulary]``."""
        if len(batch.tokens) == len(batch.rows) == 1:  # Decoding feels each microsecond.
            cache, position = caches[batch.sequences[0]], batch.positions[0]
            self._make_room(cache, position + 1)
            return self._run(batch.tokens, position, [0], cache)
        results = []
        for start, stop in _runs(batch):
            cache, length = caches[batch.sequences[start]], batch.positions[stop - 1] + 1
            self._make_room(cache, length)
            while start < stop:
                first = bisect.bisect_left(batch.rows, start)
                wanted = batch.rows[first : first + self.max_rows]
                end = min(stop, start + self.max_tokens)
                if len(wanted) == self.max_rows:
                    end = min(end, wanted[-1] + 1)
                rows = [row - start for row in wanted if row < end]
                results.append(
                    self._run(batch.tokens[start:end], batch.positions[start], rows, cache)
                )
                start = end
        return results[0] if len(results) == 1 else torch.cat(results)

    @abc.abstractmethod
    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        """At most ``max_tokens`` of one sequence. With ``max_rows`` rows, the last is wanted."""

    @abc.abstractmethod
    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        """The tensors of a cache. Each grows along its second dimension."""

    def _make_room(self, cache: Cache, length: int) -> None:
        """Doubles the cache as the text grows, since a model's whole context may not fit."""
        if length > self.context:
            raise ValueError(f"tokens: {length} of them don't fit the context of {self.context}")
        if length <= cache.capacity:
            return
        capacity = min(max(_FIRST_CAPACITY, 1 << length.bit_length()), self.context)
        with torch.inference_mode(False):  # It outlives the caller's mode.
            tensors = self.empty_state(capacity)
        for old, new in zip(cache.tensors, tensors, strict=False):
            new[:, : old.shape[1]] = old
        cache.tensors, cache.capacity, cache.prepared = tensors, capacity, None


def _runs(batch: Batch) -> Iterator[tuple[int, int]]:
    """The ranges in which one sequence's positions follow each other."""
    _, positions, sequences, _ = batch
    starts = [
        at
        for at in range(1, len(positions))
        if sequences[at] != sequences[at - 1] or positions[at] != positions[at - 1] + 1
    ]
    return itertools.pairwise([0, *starts, len(positions)])
