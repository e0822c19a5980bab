"""A decoder whose step is one graph."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from opkiln._graph.executor import Executor
from opkiln._graph.graph import Graph, Value
from opkiln._graph.recorder import record
from opkiln._models.blocks import Transformer
from opkiln._models.decoder import Batch, Cache, Decoder, cut, runs_of
from opkiln._models.launcher import Call, Launcher, bucket_of
from opkiln._models.long_rope import RopeSwitch
from opkiln._models.mixers.attention import SelfAttention
from opkiln._models.mixers.base import PAGE, Room, Step
from opkiln._models.pages import WINDOW_REWIND, PagedState
from opkiln._models.spec import NotFusable, Spec
from opkiln._ops import ops
from opkiln._ops.calls import call

# More would take memory for activations and gain no speed. A GPU needs many to hide launches.
MAX_TOKENS = {"cpu": 512, "cuda": 2048}
_MAX_ROWS = {"cpu": 64, "cuda": 128}


def ids(*shape: int) -> Value:
    return Value(shape, torch.int64)


class FusedDecoder(Decoder):
    """Its sequences' caches are pages of one state, and a call takes many of them."""

    has_pages = True

    def __init__(self, spec: Spec, context: int, narrows: bool = True) -> None:
        """It shares the spec's weights. ``narrows`` is that of :class:`Projections`."""
        kind = spec.device.type
        super().__init__(context, spec.vocabulary_size, MAX_TOKENS[kind], _MAX_ROWS[kind])
        self.runs_ahead = kind == "cuda"
        self.device = spec.device
        self._lock = threading.Lock()
        self._stream: Any = None
        self._switch = RopeSwitch(spec)
        self.rope_switch = self._switch.length
        # These tensors outlive the caller's modes.
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            self.transformer = Transformer(spec, narrows)
            graph = self._record()
            for op, _, _ in graph.calls:
                if self.device.type not in op.devices:
                    raise NotFusable(
                        f"it needs {op.full_name}, which has no {self.device.type} kernel"
                    )
            self._executor = Executor(graph, self.device)
            self.state = PagedState(self.transformer, headroom=graph.memory_plan.nbytes)
        self._launcher = Launcher(self._executor.prepare, self.state)
        forgets = any(it is not None and it < context for it in self.transformer.windows)
        self.max_rewind = self._least_rewind(WINDOW_REWIND if forgets else None)

    @property
    def graph(self) -> Graph:
        return self._executor.graph

    def step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        """It raises :class:`CacheFull` if the GPU has no memory for the pages."""
        positions, runs = batch.positions, list(runs_of(batch))
        spans = [(caches[batch.sequences[a]], positions[a], positions[b - 1] + 1) for a, b in runs]
        with self._lock:
            self._follow_last_stream(batch.choices)
            for cache, start, stop in spans:
                self._check_fits(stop)
                if cache.slot is None:
                    cache.slot = self.state.take_slot()
                self.state.make_room(cache.slot, start, stop, cache.keeps_all)
            for cache, start, stop in spans:
                cache.advance(start, stop)
            if self.rope_switch is None:
                return self._compute(batch, runs, caches)
            return self._switch.step(batch, lambda it: self._compute(it, runs_of(it), caches))

    def fork(self, cache: Cache, length: int) -> Cache:
        with self._lock:
            self._follow_last_stream()
            slot = None if cache.slot is None else self.state.fork(cache.slot, length)
        return Cache(slot=slot, furthest=cache.furthest)

    def expect(self, tokens: int) -> None:
        self.state.expected_pages = -(-tokens // PAGE)

    def release(self, cache: Cache) -> None:
        with self._lock:
            slot, cache.slot, cache.furthest = cache.slot, None, 0
            if slot is not None:
                self.state.release(slot)

    def record_program(self, context: int, max_tokens: int) -> Graph:
        """The same step for a .pte: ``[1, T]`` tokens and a position, to the last one's logits."""
        positions = self._program_positions(context, max_tokens)
        pages = torch.arange(-(-context // PAGE), dtype=torch.int32)[None]
        rings = {
            window: pages % (count // PAGE) if count < context else None
            for window, count in positions.items()
        }
        first = torch.tensor(0)

        def forward(tokens: Any, position: Any, *state: Any) -> Any:
            flat, last = call(ops._one_sequence.default, tokens)
            features = self.transformer.features(Step(flat, position, rings), last, state)
            return self.transformer.logits(call(ops._take_rows.default, features, first))

        state = self.transformer.state(Room(1, positions))
        return self._switch.fix(record(forward, [ids(1, max_tokens), ids(1)], state), context)

    def program_rewind(self, context: int, max_tokens: int) -> int | None:
        """The ``max_rewind`` of that program."""
        has_ring = (
            min(self._program_positions(context, max_tokens).values(), default=context) < context
        )
        return self._least_rewind(max_tokens if has_ring else None)

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        state = self.transformer.state(self.transformer.room(capacity))
        return [torch.empty(it.shape, dtype=it.dtype, device=self.device) for it in state]

    def read_cache(self, cache: Cache, length: int) -> list[list[torch.Tensor]]:
        """For each mixer with state: an attention's keys and values, or else a copy of it.

        What has left a window reads as zeros.
        """
        assert cache.slot is not None
        found = []
        with self._lock:
            self._follow_last_stream()
            for mixer, pieces in self.transformer.by_owner(self.state.tensors).items():
                if isinstance(mixer, SelfAttention):
                    places = self.state.places(cache.slot, mixer.spec.window, length)
                    pair = mixer.read_cache(pieces[0], pieces[1], places.clamp(min=0))
                    found.append([it.masked_fill_(places[:, None] < 0, 0) for it in pair])
                else:
                    found.append([piece[cache.slot].clone() for piece in pieces])
        return found

    def forward(self, tokens: Any, runs: Any, rows: Any, *tables_and_state: Any) -> Any:
        windows = self.transformer.windows
        step = Step(tokens, runs, dict(zip(windows, tables_and_state, strict=False)))
        return self.transformer(step, rows, tables_and_state[len(windows) :])

    def _record(self) -> Graph:
        rows = bucket_of(self.max_rows)
        tokens = max(self.max_tokens, rows)
        inputs = [ids(tokens), ids(tokens, 3), ids(rows)]
        inputs += [Value((1, 1), torch.int32) for _ in self.transformer.windows]
        return record(self.forward, inputs, self.transformer.state(self.transformer.room(1)))

    def _program_positions(self, context: int, max_tokens: int) -> dict[int | None, int]:
        """A window layer has a ring of pages, for its window and the tokens of one call."""
        return {
            window: min(-(-((window or context) + max_tokens) // PAGE) * PAGE, context)
            for window in self.transformer.windows
        }

    def _least_rewind(self, of_windows: int | None) -> int | None:
        limits = (of_windows, *(mixer.max_rewind for mixer in self.transformer.mixers))
        return min((it for it in limits if it is not None), default=None)

    def _compute(
        self, batch: Batch, runs: Iterable[tuple[int, int]], caches: Sequence[Cache]
    ) -> torch.Tensor:
        calls = self._cut_into_calls(batch, runs, caches)
        if len(calls) == 1:
            logits = self._launcher.launch(calls[0], batch.choices)
            return logits if batch.borrows else logits.clone()
        shape = (len(batch.rows), self.vocabulary_size)
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        for it, part in zip(calls, logits.split([len(it.rows) for it in calls]), strict=True):
            part.copy_(self._launcher.launch(it, batch.choices))
        return logits

    def _cut_into_calls(
        self, batch: Batch, runs: Iterable[tuple[int, int]], caches: Sequence[Cache]
    ) -> list[Call]:
        calls = [last := Call([], [], [])]
        for start, stop in runs:
            slot = caches[batch.sequences[start]].slot
            assert slot is not None
            while start < stop:
                end, rows = cut(batch, start, stop, self.max_tokens, self.max_rows)
                if (
                    len(last.tokens) + end - start > self.max_tokens
                    or len(last.rows) + len(rows) > self.max_rows
                    or slot in last.runs[::3]
                ):
                    calls.append(last := Call([], [], []))
                last.rows.extend([len(last.tokens) + row for row in rows])
                last.runs.extend((slot, batch.positions[start], end - start))
                last.tokens.extend(batch.tokens[start:end])
                start = end
        return calls

    def _follow_last_stream(self, read: torch.Tensor | None = None) -> None:
        """Steps share their memory, so those on different streams must not overlap."""
        if self.device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self.device)
        if self._stream not in (None, stream):
            stream.wait_stream(self._stream)
            if read is not None:
                read.record_stream(stream)
        self._stream = stream
