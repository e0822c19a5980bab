"""A decoder whose step is one graph."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._graph.executor import Executor, Run, as_cuda_graph
from opkiln._graph.graph import Graph, Value
from opkiln._graph.recorder import record
from opkiln._models.blocks import Transformer
from opkiln._models.decoder import Batch, Cache, Decoder
from opkiln._models.long_rope import RopeSwitch
from opkiln._models.mixers.attention import SelfAttention
from opkiln._models.mixers.base import PAGE, Room, Step
from opkiln._models.spec import NotFusable, Spec
from opkiln._ops import ops
from opkiln._ops.calls import call

# More would take memory for activations and gain no speed. A GPU needs many to hide launches.
MAX_TOKENS = {"cpu": 512, "cuda": 2048}
_MAX_ROWS = 64


def ids(*shape: int) -> Value:
    return Value(shape, torch.int64)


class FusedDecoder(Decoder):
    """Each sequence has tensors of its own, and a call of its own."""

    def __init__(self, spec: Spec, context: int, narrows: bool = True) -> None:
        """It shares the spec's weights. ``narrows`` is that of :class:`Projections`."""
        super().__init__(context, spec.vocabulary_size, MAX_TOKENS[spec.device.type], _MAX_ROWS)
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
            # A lone token, its position and its row, for every decode step.
            self._one_token = torch.zeros(3, dtype=torch.int64, device=self.device)
            # A copy from unpinned memory has read it when it returns, so it can be used again.
            self._on_host = self._one_token.cpu()
        self._numbers = self._on_host.numpy()
        self._is_cuda = self._one_token.is_cuda
        self.max_rewind = self._least_rewind(None)

    @property
    def graph(self) -> Graph:
        return self._executor.graph

    def step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        if self.rope_switch is None:
            return self._step(batch, caches)
        return self._switch.step(batch, lambda part: self._step(part, caches))

    def _step(self, batch: Batch, caches: Sequence[Cache]) -> torch.Tensor:
        return super().step(batch, caches)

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
        """For each mixer with state: an attention's keys and values, or else a copy of it."""
        places = torch.arange(length, device=self.device)
        return [
            mixer.read_cache(pieces[0], pieces[1], places)
            if isinstance(mixer, SelfAttention)
            else [piece[0].clone() for piece in pieces]
            for mixer, pieces in self.transformer.by_owner(cache.tensors).items()
        ]

    def forward(self, tokens: Any, position: Any, rows: Any, *state: Any) -> Any:
        step = Step(tokens, position, dict.fromkeys(self.transformer.windows))
        return self.transformer(step, rows, state)

    def _record(self) -> Graph:
        inputs = [ids(self.max_tokens), ids(1), ids(self.max_rows)]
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

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        with self._lock:
            if self._is_cuda:
                self._follow_last_stream()
            if len(tokens) == len(rows) == 1:
                run = self._decode(tokens[0], position, cache)
            else:
                numbers = torch.tensor([*tokens, position, *rows], device=self.device)
                inputs = numbers.split([len(tokens), 1, len(rows)])
                run = self._executor.prepare(*inputs, *cache.tensors)
            return run()[0].clone()

    def _decode(self, token: int, position: int, cache: Cache) -> Run:
        self._numbers[0], self._numbers[1] = token, position
        if self._is_cuda:
            self._one_token.copy_(self._on_host, non_blocking=True)
        if cache.prepared is None:
            run = self._executor.prepare(*self._one_token.split(1), *cache.tensors)
            # Launching a token's kernels takes longer than running them.
            cache.prepared = as_cuda_graph(run, self.device) if self._is_cuda else run
        return cache.prepared

    def _follow_last_stream(self) -> None:
        """Steps share the executor's memory, so those on different streams must not overlap."""
        stream = torch.cuda.current_stream(self.device)
        if self._stream not in (None, stream):
            stream.wait_stream(self._stream)
        self._stream = stream
