"""The caches of a decoder's sequences: which tokens each holds, and how much room there is.

A sequence that has ended stays a while, so that a later one can begin with its tokens. Where a
cache can't go back far, copies of it from around its prompt's end stay too.
"""

import bisect
import collections
import contextlib
import dataclasses
from typing import NamedTuple

import torch

from opkiln._models.decoder import GRID, Batch, Cache, CacheFull, Decoder
from opkiln._models.mixers.base import PAGE

# Templates end a prompt with a few tokens that the next turn leaves out.
_REWRITTEN_TOKENS = 8
# Ended sequences may hold this much beyond the most that open ones have needed at once.
_SPARE_TOKENS = 2048
_SPARE_SEQUENCES = 16
_SPARE_RECURRENT_STATES = 3


@dataclasses.dataclass(eq=False)
class Sequence:
    cache: Cache
    tokens: list[int] = dataclasses.field(default_factory=list)  # Those in the cache.
    cached_tokens: int = 0  # How many of them were there when it was opened.
    prompt_length: int = 0
    # One token alone is rounded otherwise than within a prompt. With these logits, a request that
    # is repeated draws the same tokens.
    after_prompt: torch.Tensor | None = None
    is_long: bool = False  # Past the decoder's rope_switch.
    marks: list[int] = dataclasses.field(default_factory=list)  # Lengths to keep a copy at.
    blocks: list[object] = dataclasses.field(default_factory=list)  # Its room: one for each page.


class Feed(NamedTuple):
    sequence: Sequence
    tokens: list[int]
    last: int  # How many of them logits are wanted after.

    @property
    def is_ahead(self) -> bool:
        return bool(self.tokens) and self.tokens[0] < 0


class Pool:
    """One thread at a time may use it, but any may ``close``, even from a finalizer.

    Args:
        max_tokens: the most that all sequences may hold, in whole pages. Shared ones count once.

    Attributes:
        max_sequences: 1 if the decoder has only one cache. More can be open, but each then
            computes its text again after another's turn.
        runs_ahead: whether to use ``feed_ahead``.
    """

    def __init__(self, decoder: Decoder, max_tokens: int | None = None) -> None:
        self.max_tokens = None if max_tokens is None else _pages(max_tokens) * PAGE
        self.max_sequences = 1 if decoder.has_one_cache else None
        self.runs_ahead = decoder.runs_ahead
        self._decoder = decoder
        if self.max_tokens is not None:
            decoder.expect(self.max_tokens)
        self._open: dict[Sequence, None] = {}
        self._ended: dict[Sequence, None] = {}  # The longest unused is first.
        self._closing: collections.deque[Sequence] = collections.deque()
        self._holders: collections.Counter[object] = collections.Counter()
        self._most_blocks = self._most_open = 0
        self._resident = Sequence(Cache())  # Whose tokens a decoder's only cache holds.

    @property
    def used_tokens(self) -> int:
        """The room that open sequences have."""
        self._end_closed()
        return len({block for sequence in self._open for block in sequence.blocks}) * PAGE

    def open(self, text: list[int], last: int = 1) -> Sequence:
        """A sequence that holds as much of ``text`` as another has, short of its ``last`` tokens.

        It holds all of it if the logits after it are known.
        """
        self._end_closed()
        sequence = Sequence(Cache(), prompt_length=len(text), is_long=self._is_long(text))
        self._open[sequence] = None
        self._most_open = max(self._most_open, len(self._open))
        try:
            if self._decoder.has_one_cache:
                shared = self._take_turn(sequence, text, last)
            else:
                shared = self._begin(sequence, text, last)
        except BaseException:
            self.close(sequence)
            raise
        sequence.cached_tokens = len(sequence.tokens)
        if (rewind := self._decoder.max_rewind) is not None:
            marks = {shared // GRID * GRID, len(text)}
            marks |= {len(text) - _REWRITTEN_TOKENS} if rewind < _REWRITTEN_TOKENS else set()
            sequence.marks = sorted(it for it in marks if it > len(sequence.tokens) + 1)
        return sequence

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Sets room aside for a text of this length. False if open sequences have too much."""
        if (wanted := _pages(length) - len(sequence.blocks)) <= 0:
            return True
        if self.max_tokens is not None and self.used_tokens + wanted * PAGE > self.max_tokens:
            return False
        self._hold(sequence, [object() for _ in range(wanted)])
        self._most_blocks = max(self._most_blocks, sum(len(it.blocks) for it in self._open))
        self._evict()
        return True

    def feed(
        self, sequence: Sequence, text: list[int], most: int | None = None, last: int = 1
    ) -> Feed:
        """The next piece of ``text``, which has only grown since the sequence was opened with it.

        It has about ``most`` tokens at most, and wants the logits of those among the text's
        ``last``. It is empty if the logits after the text are known.
        """
        if sequence.is_long != self._is_long(text):
            sequence.is_long, sequence.tokens, sequence.after_prompt = (
                not sequence.is_long,
                [],
                None,
            )
        if self._decoder.has_one_cache and sequence is not self._resident:
            self._take_turn(sequence, text, last)
        start, end = len(sequence.tokens), len(text)
        if end - start > 1:
            end = next((it for it in sequence.marks if it > start), end)
            if most is not None and start + most < end - 1:
                end = min(max((start + most) // GRID, (start + 1) // GRID + 1) * GRID, end)
                end += end == len(text) - 1 or end + 1 in sequence.marks  # No lone token is left.
            if sequence.is_long:  # A decoder tells a long text by where a step ends.
                end = max(end, (self._decoder.rope_switch or 0) + 1)
        wanted = end - (len(text) - last)
        return Feed(sequence, text[start:end], max(min(wanted, max(end - start, 1)), 0))

    def feed_ahead(self, sequence: Sequence, row: int) -> Feed | None:
        """The token that is being picked in that row of the next step's ``choices``, if it has
        room. Once that token is known, add it to ``sequence.tokens``.
        """
        length = len(sequence.tokens)
        if length == self._decoder.rope_switch or not self.reserve(sequence, length + 1):
            return None
        return Feed(sequence, [-1 - row], 1)

    def step(
        self, feeds: list[Feed], choices: torch.Tensor | None = None, borrows: bool = False
    ) -> torch.Tensor:
        """Adds each feed to its sequence. Gives the wanted logits, in order, as float32 rows.

        The last two arguments are those of :class:`Batch`.
        """
        if len(feeds) == 1 and len(feeds[0].tokens) == feeds[0].last == 1 and choices is None:
            sequence, tokens, _ = feeds[0]  # Decoding feels each microsecond.
            position = len(sequence.tokens)
            if position >= sequence.prompt_length and position < len(sequence.blocks) * PAGE:
                batch = Batch(tokens, [position], [0], [0], None, borrows)
                logits = self._decoder.step(batch, [sequence.cache])
                sequence.tokens += tokens
                return logits
        computed = [feed for feed in feeds if feed.tokens]
        logits = self._compute(computed, choices, borrows) if computed else torch.empty(0)
        if len(computed) == len(feeds):
            return logits
        parts = iter(logits.split([feed.last for feed in computed]) if computed else ())
        rows = [next(parts) if it.tokens else it.sequence.after_prompt for it in feeds]
        return torch.cat([it for it in rows if it is not None])

    def close(self, sequence: Sequence) -> None:
        self._closing.append(sequence)

    def forget(self) -> bool:
        """Frees what ended sequences hold, so that no later one begins with their tokens.

        False if there were none.
        """
        self._end_closed()
        for sequence in (ended := list(self._ended)):
            self._discard(sequence)
        if self._resident not in self._open:
            self._resident.tokens = []
        return bool(ended)

    def _compute(
        self, feeds: list[Feed], choices: torch.Tensor | None, borrows: bool
    ) -> torch.Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        rows: list[int] = []
        for index, (sequence, new, last) in enumerate(feeds):
            length = len(sequence.tokens) + len(new)
            if not self.reserve(sequence, length):
                raise RuntimeError(f"the cache of {self.max_tokens} tokens is full")
            tokens += new
            positions += range(len(sequence.tokens), length)
            sequences += [index] * len(new)
            rows += range(len(tokens) - last, len(tokens))
        caches = [feed.sequence.cache for feed in feeds]
        logits = self._decoder.step(
            Batch(tokens, positions, sequences, rows, choices, borrows), caches
        )
        row = 0
        for sequence, new, last in feeds:
            row += last
            if new[0] < 0:
                continue
            sequence.tokens += new
            if last == 1 and len(sequence.tokens) == sequence.prompt_length:
                sequence.after_prompt = logits[row - 1 : row].clone()
            if len(sequence.tokens) in sequence.marks:
                self._keep_copy(sequence)
        return logits

    def _begin(self, sequence: Sequence, text: list[int], last: int) -> int:
        """Takes what it can from the best of the others. Gives the most that any has in common."""
        # Among equals, one that has ended is best, since its cache may be taken over.
        others = [it for it in (*self._ended, *self._open) if it is not sequence]
        shared = {other: self._shared(other, text) for other in others}
        usable = {it: self._usable(sequence, it, len(text) - last, shared[it]) for it in others}
        if others:
            source = max(others, key=usable.__getitem__)
            kept = usable[source]
            # Without pages a fork is a copy.
            if (
                source in self._ended
                and self._decoder.max_rewind is None
                and (kept == len(source.tokens) or not self._decoder.has_pages)
            ):
                self._take_over(sequence, source, kept)
            elif kept > 0:
                with contextlib.suppress(CacheFull):  # Then it starts with nothing.
                    self._fork(sequence, source, kept)
                if source in self._ended:
                    self._ended[source] = self._ended.pop(source)
        return max(shared.values(), default=0)

    def _take_over(self, sequence: Sequence, source: Sequence, kept: int) -> None:
        # First, so that no interruption leaves it on offer without its cache.
        del self._ended[source]
        sequence.cache = source.cache
        self._inherit(sequence, source, kept)
        self._hold(sequence, source.blocks[: kept // PAGE])
        self._resize(source, 0)

    def _take_turn(self, sequence: Sequence, text: list[int], last: int) -> int:
        source = self._resident
        shared = self._shared(source, text)
        self._inherit(sequence, source, self._usable(sequence, source, len(text) - last, shared))
        sequence.cache, self._resident, source.tokens = source.cache, sequence, []
        return shared

    def _shared(self, other: Sequence, text: list[int]) -> int:
        if other.is_long != self._is_long(text) or other.tokens[:1] != text[:1]:
            return 0
        most = min(len(other.tokens), len(text))
        return bisect.bisect(range(1, most + 1), False, key=lambda n: other.tokens[:n] != text[:n])

    def _usable(self, sequence: Sequence, other: Sequence, most: int, shared: int) -> int:
        is_repeat = most + 1 == sequence.prompt_length == other.prompt_length
        wanted = shared if is_repeat and other.after_prompt is not None else min(shared, most)
        return self._decoder.resumes_at(other.cache, wanted) if wanted > 0 else 0

    def _inherit(self, sequence: Sequence, source: Sequence, kept: int) -> None:
        sequence.tokens = source.tokens[:kept]
        if kept == source.prompt_length == sequence.prompt_length:
            sequence.after_prompt = source.after_prompt

    def _fork(self, sequence: Sequence, source: Sequence, kept: int) -> None:
        sequence.cache = self._decoder.fork(source.cache, kept)
        self._inherit(sequence, source, kept)
        self._hold(sequence, source.blocks[: kept // PAGE if self._decoder.has_pages else 0])

    def _keep_copy(self, sequence: Sequence) -> None:
        if self._decoder.has_one_cache:
            self._decoder.take_snapshot()
            return
        copy = Sequence(Cache(), prompt_length=sequence.prompt_length, is_long=sequence.is_long)
        with contextlib.suppress(CacheFull):
            self._fork(copy, sequence, len(sequence.tokens))
            self._end(copy)

    def _hold(self, sequence: Sequence, blocks: list[object]) -> None:
        sequence.blocks += blocks
        self._holders.update(blocks)

    def _resize(self, sequence: Sequence, count: int) -> None:
        self._hold(sequence, [object() for _ in range(count - len(sequence.blocks))])
        for block in sequence.blocks[count:]:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
        del sequence.blocks[count:]

    def _end_closed(self) -> None:
        while self._closing:
            sequence = self._closing.popleft()
            if sequence in self._open:
                del self._open[sequence]
                self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._decoder.has_one_cache:
            return self._resize(sequence, 0)
        self._resize(sequence, _pages(len(sequence.tokens)))
        self._ended[sequence] = None
        return self._evict()

    def _evict(self) -> None:
        most_tokens = self._most_blocks * PAGE + _SPARE_TOKENS
        most_tokens = min(most_tokens, self.max_tokens or most_tokens)
        spare = _SPARE_SEQUENCES if self._decoder.has_pages else 0
        spare = _SPARE_RECURRENT_STATES if self._decoder.max_rewind == 0 else spare
        while self._ended and (
            len(self._holders) * PAGE > most_tokens or len(self._ended) > self._most_open + spare
        ):
            self._discard(next(iter(self._ended)))

    def _discard(self, sequence: Sequence) -> None:
        del self._ended[sequence]
        self._resize(sequence, 0)
        self._decoder.release(sequence.cache)

    def _is_long(self, text: list[int]) -> bool:
        return self._decoder.rope_switch is not None and len(text) > self._decoder.rope_switch


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
