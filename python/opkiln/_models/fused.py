"""A decoder whose step is one graph."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._graph.executor import Executor, Run, as_cuda_graph
from opkiln._graph.graph import Graph, Value
from opkiln._graph.recorder import record
from opkiln._models.blocks import Transformer
from opkiln._models.decoder import Cache, Decoder
from opkiln._models.spec import Spec
from opkiln._ops import ops
from opkiln._ops.calls import call

# More would take memory for activations and gain no speed. A GPU needs many to hide launches.
MAX_TOKENS = {"cpu": 512, "cuda": 2048}
_MAX_ROWS = 64


def _ids(*shape: int) -> Value:
    return Value(shape, torch.int64)


class FusedDecoder(Decoder):
    def __init__(self, spec: Spec, context: int, narrows: bool = True) -> None:
        """It shares the spec's weights. ``narrows`` is that of :class:`Projections`."""
        super().__init__(context, spec.vocabulary_size, MAX_TOKENS[spec.device.type], _MAX_ROWS)
        self.device = spec.device
        self._lock = threading.Lock()
        self._stream: Any = None
        # These tensors outlive the caller's modes.
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            self.transformer = Transformer(spec, narrows)
            inputs = [_ids(self.max_tokens), _ids(1), _ids(self.max_rows)]
            graph = record(self.transformer, inputs, self.transformer.state(1))
            self._executor = Executor(graph, self.device)
            # A lone token, its position and its row, for every decode step.
            self._one_token = torch.zeros(3, dtype=torch.int64, device=self.device)
            # A copy from unpinned memory has read it when it returns, so it can be used again.
            self._on_host = self._one_token.cpu()
        self._numbers = self._on_host.numpy()
        self._is_cuda = self._one_token.is_cuda

    @property
    def graph(self) -> Graph:
        return self._executor.graph

    def record_program(self, context: int, max_tokens: int) -> Graph:
        """The same step for a .pte: ``[1, T]`` tokens and a position, to the last one's logits."""

        def forward(tokens: Any, position: Any, *state: Any) -> Any:
            flat, last = call(ops._one_sequence.default, tokens)
            return self.transformer(flat, position, last, *state)

        return record(forward, [_ids(1, max_tokens), _ids(1)], self.transformer.state(context))

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        state = self.transformer.state(capacity)
        return [torch.empty(it.shape, dtype=it.dtype, device=self.device) for it in state]

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        with self._lock:
            if self._is_cuda:
                self._follow_last_stream()
            if len(tokens) == len(rows) == 1:
                run = self._decode(tokens[0], position, cache)
            else:
                ids = torch.tensor([*tokens, position, *rows], device=self.device)
                inputs = ids.split([len(tokens), 1, len(rows)])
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
