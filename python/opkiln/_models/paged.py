"""A fused decoder that takes many sequences in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opkiln._graph.graph import Graph, Value
from opkiln._graph.recorder import record
from opkiln._models.decoder import Batch, Cache, cut, runs_of
from opkiln._models.fused import FusedDecoder, ids
from opkiln._models.mixers.attention import SelfAttention
from opkiln._models.mixers.base import Step
from opkiln._models.pages import WINDOW_REWIND, PagedState
from opkiln._models.spec import Spec


def fuse(spec: Spec, context: int, narrows: bool = True) -> FusedDecoder:
    """Only the CPU's attention has pages."""
    return (PagedDecoder if spec.device.type == "cpu" else FusedDecoder)(spec, context, narrows)


class _Call:
    """The pieces of runs that one call of the graph takes."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.runs: list[int] = []  # Each one's slot, position and tokens.
        self.rows: list[int] = []


class PagedDecoder(FusedDecoder):
    has_pages = True

    def __init__(self, spec: Spec, context: int, narrows: bool = True) -> None:
        super().__init__(spec, context, narrows)
        self.state = PagedState(self.transformer)
        # A lone token, its run and its row, for every decode step of one sequence.
        self._numbers = np.array([0, 0, 0, 1, 0], np.int64)
        forgets = any(it is not None and it < context for it in self.transformer.windows)
        self.max_rewind = self._least_rewind(WINDOW_REWIND if forgets else None)

    def _step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        with self._lock:
            if len(batch.tokens) == len(batch.rows) == 1:  # Decoding feels each microsecond.
                position = batch.positions[0]
                slot = self._claim(caches[batch.sequences[0]], position, position + 1)
                self._numbers[:3] = batch.tokens[0], slot, position
                if self.state.prepared is None:
                    self.state.prepared = self._prepare(self._numbers, 1, 1)
                return self.state.prepared()[0].clone()
            logits = torch.empty(
                len(batch.rows), self.vocabulary_size, dtype=torch.float32, device="cpu"
            )
            call, done = _Call(), 0
            for start, stop in runs_of(batch):
                cache = caches[batch.sequences[start]]
                self._check_fits(batch.positions[stop - 1] + 1)
                while start < stop:
                    end, rows = cut(batch, start, stop, self.max_tokens, self.max_rows)
                    if (
                        len(call.tokens) + end - start > self.max_tokens
                        or len(call.rows) + len(rows) > self.max_rows
                        or cache.slot in call.runs[::3]
                    ):
                        call, done = _Call(), self._finish(call, logits, done)
                    position = batch.positions[start]
                    slot = self._claim(cache, position, position + end - start)
                    call.rows += [len(call.tokens) + row for row in rows]
                    call.runs += [slot, position, end - start]
                    call.tokens += batch.tokens[start:end]
                    start = end
            self._finish(call, logits, done)
            return logits

    def fork(self, cache: Cache, length: int) -> Cache:
        with self._lock:
            slot = None if cache.slot is None else self.state.fork(cache.slot, length)
        return Cache(slot=slot, furthest=cache.furthest)

    def release(self, cache: Cache) -> None:
        with self._lock:
            slot, cache.slot, cache.furthest = cache.slot, None, 0
            if slot is not None:
                self.state.release(slot)

    def read_cache(self, cache: Cache, length: int) -> list[list[torch.Tensor]]:
        """What has left a window reads as zeros."""
        assert cache.slot is not None
        found = []
        with self._lock:
            for mixer, pieces in self.transformer.by_owner(self.state.tensors).items():
                if isinstance(mixer, SelfAttention):
                    places = self.state.places(cache.slot, mixer.spec.window, length)
                    pair = mixer.read_cache(pieces[0], pieces[1], places.clamp(min=0))
                    found.append([it.masked_fill_(places[:, None] < 0, 0) for it in pair])
                else:
                    found.append([piece[cache.slot].clone() for piece in pieces])
        return found

    def _record(self) -> Graph:
        windows = self.transformer.windows

        def forward(tokens: Any, runs: Any, rows: Any, *rest: Any) -> Any:
            step = Step(tokens, runs, dict(zip(windows, rest, strict=False)))
            return self.transformer(step, rows, rest[len(windows) :])

        inputs = [ids(self.max_tokens), ids(self.max_tokens, 3), ids(self.max_rows)]
        inputs += [Value((1, 1), torch.int32) for _ in windows]
        return record(forward, inputs, self.transformer.state(self.transformer.room(1)))

    def _claim(self, cache: Cache, start: int, stop: int) -> int:
        self._check_fits(stop)
        if cache.slot is None:
            cache.slot = self.state.take_slot()
        cache.advance(start, stop)
        self.state.make_room(cache.slot, start, stop, cache.keeps_all)
        return cache.slot

    def _prepare(self, numbers: Any, tokens: int, rows: int) -> Any:
        parts = torch.from_numpy(numbers).split([tokens, len(numbers) - tokens - rows, rows])
        inputs = (parts[0], parts[1].view(-1, 3), parts[2])
        return self._executor.prepare(*inputs, *self.state.tables, *self.state.tensors)

    def _finish(self, call: _Call, logits: torch.Tensor, done: int) -> int:
        numbers = np.array(call.tokens + call.runs + call.rows, np.int64)
        end = done + len(call.rows)
        logits[done:end] = self._prepare(numbers, len(call.tokens), len(call.rows))()[0]
        return end
