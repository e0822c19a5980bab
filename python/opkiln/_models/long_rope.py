"""LongRoPE on the fused path. A text past some length has other frequencies, from its start."""

import itertools
from collections.abc import Callable

import torch

from opkiln._graph.graph import Graph
from opkiln._models.decoder import Batch, runs_of
from opkiln._models.spec import Attention, NotFusable, Spec


class RopeSwitch:
    """Overwrites a graph's frequencies. A text is long if its run ends past ``length``."""

    def __init__(self, spec: Spec) -> None:
        mixers = (block.mixer for block in spec.blocks)
        rotations = {it.rotation for it in mixers if isinstance(it, Attention)}
        self._choices = [(it.frequencies, it.long_rope) for it in rotations if it.long_rope]
        lengths = {own.length for _, own in self._choices}
        if len(lengths) > 1:
            raise NotFusable("its layers' LongRoPEs switch at different lengths")
        self.length = next(iter(lengths), None)

    def step(self, batch: Batch, run: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        """Runs the long texts and the short ones apart."""

        def is_long(span: tuple[int, int]) -> bool:
            return self._is_long(batch.positions[span[1] - 1] + 1)

        results = []
        for long, group in itertools.groupby(runs_of(batch), is_long):
            spans = list(group)
            start, stop = spans[0][0], spans[-1][1]
            rows = [row - start for row in batch.rows if start <= row < stop]
            tokens, positions, sequences = (it[start:stop] for it in batch[:3])
            for held, own in self._choices:
                held.copy_(own.long if long else own.short)
            results.append(run(Batch(tokens, positions, sequences, rows, batch.choices)))
        return torch.cat(results)

    def fix(self, graph: Graph, context: int) -> Graph:
        """Gives a program's graph the frequencies of its longest text."""
        for call, (held, own) in itertools.product(graph.calls, self._choices):
            for at, operand in enumerate(call.operands):
                if isinstance(operand, torch.Tensor) and operand.is_set_to(held):
                    call.operands[at] = own.long if self._is_long(context) else own.short
        return graph

    def _is_long(self, length: int) -> bool:
        return self.length is not None and length > self.length
