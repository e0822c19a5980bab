"""A graph is data: calls of declared ops, their values, constants and state.

The stored form, which src/graph/graph.cpp reads, is little-endian 64-bit words:

    graph:    version, count of bound values, count of calls, calls, count of outputs, outputs
    call:     name, count of operands, operands, count of results, each result's most bytes
    operand:  a tag and, unless it is None, a value's number, a list of those, or a scalar

A string or a list starts with its length. Constants are bound values, so their data is not in it.
Version 2 goes on to describe each bound value: its role, dtype, largest shape and key.
"""

import dataclasses
import enum
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opkiln._ops import native
from opkiln._ops.declaration import Declaration, tensors_in

_VERSION, _VERSION_WITH_BINDINGS = 1, 2
# In the order of opkiln::DType.
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool),
)

_Tag = enum.IntEnum("_Tag", "NONE VALUE INT FLOAT BOOL STRING INT_LIST DTYPE VALUE_LIST", start=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An input, a piece of state or a result, at its largest."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Call(NamedTuple):
    op: Declaration
    operands: list[
        Any
    ]  # For each of the op's inputs: a Value or constant, a list of them, a scalar.
    results: list[Value]


class MemoryPlan(NamedTuple):
    offsets: dict[Value, int]  # Of each result in the arena.
    nbytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[Value]
    state: list[Value]  # Inputs that last from one run to the next, and that ops may write.
    calls: list[Call]
    outputs: list[Value]

    @functools.cached_property
    def constants(self) -> list[torch.Tensor]:
        operands = (it for call in self.calls for item in call.operands for it in tensors_in(item))
        return list(dict.fromkeys(it for it in operands if isinstance(it, torch.Tensor)))

    @functools.cached_property
    def stored(self) -> bytes:
        bound = len(self.inputs) + len(self.state) + len(self.constants)
        parts = [_words(_VERSION, bound, len(self.calls))]
        for op, operands, results in self.calls:
            parts += [_text(op.full_name), _words(len(operands)), *map(self._operand, operands)]
            parts.append(_words(len(results), *(result.nbytes for result in results)))
        parts.append(_words(len(self.outputs), *(self._numbers[it] for it in self.outputs)))
        return b"".join(parts)

    def stored_with_bindings(self, keys: Sequence[str]) -> bytes:
        """For a host that gives bound values their memory. ``keys`` name the constants' data."""
        parts = [_words(_VERSION_WITH_BINDINGS), self.stored[len(_words(_VERSION)) :]]
        names = [""] * (len(self.inputs) + len(self.state)) + list(keys)
        groups: tuple[Any, ...] = (self.inputs, self.state, self.constants)
        bound = ((role, it) for role, group in enumerate(groups) for it in group)
        for (role, it), key in zip(bound, names, strict=True):
            parts += [_words(role, DTYPES.index(it.dtype), len(it.shape), *it.shape), _text(key)]
        return b"".join(parts)

    @functools.cached_property
    def memory_plan(self) -> MemoryPlan:
        found = np.empty(len(self._numbers) + 1, np.int64)
        check(
            native.torch_adapter().opkiln_graph_plan(
                self.stored, len(self.stored), found.ctypes.data
            )
        )
        results = (result for call in self.calls for result in call.results)
        return MemoryPlan({it: int(found[self._numbers[it]]) for it in results}, int(found[-1]))

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        results = (result for call in self.calls for result in call.results)
        values = (*self.inputs, *self.state, *self.constants, *results)
        return {value: number for number, value in enumerate(values)}

    def _operand(self, operand: Any) -> bytes:
        match operand:
            case None:
                return _words(_Tag.NONE)
            case Value() | torch.Tensor():
                return _words(_Tag.VALUE, self._numbers[operand])
            case bool():
                return _words(_Tag.BOOL, operand)
            case int():
                return _words(_Tag.INT, operand)
            case float():
                return struct.pack("<qd", _Tag.FLOAT, operand)
            case str():
                return _words(_Tag.STRING) + _text(operand)
            case torch.dtype():
                return _words(_Tag.DTYPE, DTYPES.index(operand))
            case [Value() | torch.Tensor(), *_]:
                return _words(
                    _Tag.VALUE_LIST, len(operand), *map(self._numbers.__getitem__, operand)
                )
            case _:
                return _words(_Tag.INT_LIST, len(operand), *operand)


def check(error: bytes | None) -> None:
    """Raises what a function of src/runtimes/torch/graphs.cpp returned."""
    if error is not None:
        raise RuntimeError(error.decode())


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _text(text: str) -> bytes:
    return _words(len(text.encode())) + text.encode()
