"""Folds norms and gates into the products beside them, so that a GPU launches fewer kernels."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from opkiln._graph.graph import Call, Graph, Value
from opkiln._ops import registry
from opkiln._ops.declaration import tensors_in

_UNGATED = (0, "silu")
_FUSED, _NORM_FUSED = "opkiln::_fused_linear", "opkiln::_norm_fused_linear"
_LARGE_BYTES = 2**22  # A call that reads this much would push a prefetch out of L2, or wait for it.


def fold_products(graph: Graph) -> Graph:
    """Each ``linear`` with a constant weight becomes ``_fused_linear``, or ``_norm_fused_linear``.

    It takes in a ``_swiglu`` that is its only reader, and an ``_rms_norm`` if it is the first such
    product to read that. The norm's results are still there for its other readers.
    """
    declared = {op.full_name: op for op in registry.declarations()}
    calls: list[Call | None] = list(graph.calls)
    readers: dict[Value, list[int]] = collections.defaultdict(list)
    for index, call in enumerate(graph.calls):
        for value in _values_in(call.operands):
            readers[value].append(index)
    norms = {
        call.results[0]: index
        for index, call in enumerate(graph.calls)
        if call.op.full_name == "opkiln::_rms_norm" and not _values_in(call.operands[2:])
    }

    for index, call in enumerate(graph.calls):
        if call.op.full_name != "opkiln::linear" or _values_in(call.operands[1:]):
            continue
        (x, *weight), (y,), gate = call.operands, call.results, _UNGATED
        if len(readers[y]) == 1 and y not in graph.outputs:
            reader = graph.calls[readers[y][0]]
            if reader.op.full_name == "opkiln::_swiglu":
                calls[readers[y][0]] = None
                gate, y = (1, reader.operands[1]), reader.results[0]
        product = [*gate, None, *weight]
        if x in norms:
            # It runs in the norm's place, where all that it reads is ready.
            place = norms.pop(x)
            _, operands, results = graph.calls[place]
            calls[index] = None
            calls[place] = Call(declared[_NORM_FUSED], [*operands, *product], [y, *results])
        else:
            calls[index] = Call(declared[_FUSED], [x, *product], [y])
    return dataclasses.replace(graph, calls=_name_next_weights([it for it in calls if it]))


def _name_next_weights(calls: list[Call]) -> list[Call]:
    """So that the memory has work while one product ends and the next begins."""
    following = None
    named = []
    for call in reversed(calls):
        operands = call.op.bind(call.operands)
        if call.op.full_name in (_FUSED, _NORM_FUSED):
            operands["next_codes"], following = following, operands["codes"]
        elif any(isinstance(it, torch.Tensor) and it.nbytes > _LARGE_BYTES for it in call.operands):
            following = None
        named.append(call._replace(operands=list(operands.values())))
    return named[::-1]


def _values_in(operands: Iterable[Any]) -> list[Value]:
    """Those that are no constants."""
    return [it for operand in operands for it in tensors_in(operand) if isinstance(it, Value)]
