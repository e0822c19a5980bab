"""Gives a step's graph its inputs, with one copy to the device, and starts it."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opkiln._graph.executor import Run
from opkiln._graph.replay import CudaGraphs
from opkiln._models.pages import PagedState, table_width
from opkiln._ops import ops
from opkiln._ops.calls import call

# On a GPU, a run with no slot touches no state, and its row of each result is zeros.
_UNUSED_RUN = [-1, 0, 1]
_BUCKET = 8


class Call(NamedTuple):
    """The pieces of runs that one call of the graph takes."""

    tokens: list[int]
    runs: list[int]  # Each one's slot, position and tokens.
    rows: list[int]


class _Prepared(NamedTuple):
    numbers: NDArray[np.int64]  # A call's three lists, end to end.
    on_host: torch.Tensor
    on_device: torch.Tensor
    tokens: torch.Tensor
    run: Run


class Launcher:
    """A call in which every run is one token is a decode step. Those are prepared once for each
    size and width of table, and on CUDA they are padded to a few sizes and replayed.
    """

    def __init__(self, prepare: Callable[..., Run], state: PagedState) -> None:
        """``prepare`` takes a call's three tensors, the tables of pages and the state."""
        self._bind, self._state = prepare, state
        self._graphs = CudaGraphs(state.device) if state.device.type == "cuda" else None

    def launch(self, step: Call, choices: torch.Tensor | None) -> torch.Tensor:
        """Its logits, which last until the next. ``choices`` are those of :class:`Batch`."""
        count = len(step.rows)
        width = table_width(max(map(operator.add, step.runs[1::3], step.runs[2::3])))
        tables = self._state.tables(width)
        if len(step.runs) == 3 * len(step.tokens) == 3 * count:
            prepared = self._decode_step(step, width, tables)
        else:
            prepared = self._prepare(step, tables)
        if prepared.on_device is not prepared.on_host:
            # A copy from unpinned memory has read it when it returns, so it can be used again.
            prepared.on_device.copy_(prepared.on_host, non_blocking=True)
        if choices is not None:
            call(ops._fill_tokens.default, prepared.tokens, choices)
        logits = prepared.run()[0]
        return logits if logits.shape[0] == count else logits[:count]

    def _decode_step(self, step: Call, width: int, tables: list[torch.Tensor]) -> _Prepared:
        size = len(step.rows) if self._graphs is None else bucket_of(len(step.rows))
        unused = size - len(step.rows)
        tokens, runs = step.tokens + [0] * unused, step.runs + _UNUSED_RUN * unused
        if (prepared := self._state.prepared.get((size, width))) is None:
            prepared = self._prepare(Call(tokens, runs, list(range(size))), tables)
            if self._graphs is not None:
                prepared = prepared._replace(run=self._graphs.replaying(prepared.run))
            self._state.prepared[size, width] = prepared
        prepared.numbers[: 4 * size] = tokens + runs
        return prepared

    def _prepare(self, step: Call, tables: list[torch.Tensor]) -> _Prepared:
        numbers, state = np.array(step.tokens + step.runs + step.rows, np.int64), self._state
        with torch.inference_mode(False):  # They outlive the caller's mode.
            on_device = on_host = torch.from_numpy(numbers)
            if state.device.type != "cpu":
                on_device = torch.empty_like(on_host, device=state.device)
            tokens, runs, rows = on_device.split([len(it) for it in step])
            run = self._bind(tokens, runs.view(-1, 3), rows, *tables, *state.tensors)
        return _Prepared(numbers, on_host, on_device, tokens, run)


def bucket_of(count: int) -> int:
    return 1 << (count - 1).bit_length() if count <= _BUCKET else -(-count // _BUCKET) * _BUCKET
