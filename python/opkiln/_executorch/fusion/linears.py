"""Joins low-bit products of one input, and moves activation functions into their epilogue."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opkiln._executorch.fusion.patterns import (
    arguments_of,
    aten,
    is_call,
    match,
    only_feeds,
    original,
    shape_of,
)
from opkiln._executorch.fusion.rewriter import Rewriter
from opkiln._ops import ops
from opkiln._quant.weight import TILE_ROWS, TILED_FIELDS

_mul, _add = aten.mul.Tensor, aten.add.Tensor
_CUBIC = (_add, "x", (_mul, (aten.pow.Tensor_Scalar, "x", 3), 0.044715))
_TANH = (aten.tanh.default, (_mul, _CUBIC, math.sqrt(2 / math.pi)))
_FUNCTIONS = [
    ("relu", (aten.relu.default, "x")),
    ("silu", (aten.silu.default, "x")),
    ("silu", (_mul, "x", (aten.sigmoid.default, "x"))),
    ("quick_gelu", (_mul, "x", (aten.sigmoid.default, (_mul, "x", 1.702)))),
    ("gelu_tanh", (_mul, (_mul, "x", 0.5), (_add, _TANH, 1))),
]
_GATES = ("silu", "gelu_tanh")  # Those that _swiglu has.


def join_projections(rewriter: Rewriter) -> None:
    """Makes one product of q, k and v, or of a gate and its up, which are then read in place."""
    joiner = _Joiner(rewriter)
    for node in rewriter.calls(ops._sdpa.default):
        given = arguments_of(node)
        for names in (("query", "key", "value"), ("key", "value"), ("query", "key")):
            parts = [given[name] for name in names]
            if joined := joiner.join(parts, node):
                start = 0
                for name, part in zip(names, parts, strict=True):
                    given[name] = joined
                    given[f"{name}_start"] += start
                    start += int(shape_of(part)[-1])
                node.args, node.kwargs = tuple(given.values()), {}
                break
    for node in rewriter.calls(_mul):
        for gated, up in (node.args, node.args[::-1]):
            function, gate = _activation(original(gated)) or (None, None)
            parts = [gate, original(up)]
            is_pair = function in _GATES and _is_linear(parts[1]) and _is_linear(gate)
            if (
                is_pair
                and shape_of(parts[0]) == shape_of(parts[1])
                and (both := joiner.join(parts, node))
            ):
                node.replace_all_uses_with(rewriter.call(node, ops._swiglu.default, both, function))
                break


def fuse_activations(rewriter: Rewriter) -> None:
    for node in rewriter.calls(aten.gelu.default, *(pattern[0] for _, pattern in _FUNCTIONS)):
        function, product = _activation(node) or (None, None)
        if product is not None and _is_linear(product) and only_feeds(product, node):
            arguments = (product.args[0], function, *product.args[1:])
            fused = rewriter.call(
                node, ops._linear_activation.default, *arguments, **product.kwargs
            )
            node.replace_all_uses_with(fused)


def _is_linear(value: Any) -> bool:
    return is_call(value, ops.linear.default)


def _activation(value: Any) -> tuple[str, Any] | None:
    """The function that gave this value, and its input."""
    if is_call(value, aten.gelu.default):
        given = arguments_of(value)
        return {"none": "gelu", "tanh": "gelu_tanh"}[given["approximate"]], original(given["input"])
    for function, pattern in _FUNCTIONS:
        if found := match(value, pattern):
            return function, found["x"]
    return None


class _Joiner:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._joined: dict[tuple[Any, ...], Node] = {}  # Layers that run twice share theirs.

    def join(self, parts: Sequence[Any], reader: Node) -> Node | None:
        """One product with the outputs of all these, if only ``reader`` needs them."""
        if len(set(parts)) < len(parts):
            return None
        if not all(_is_linear(it) and only_feeds(it, reader) for it in parts):
            return None
        calls = [arguments_of(it) for it in parts]
        columns = {name: [call[name] for call in calls] for name in calls[0]}
        rows = columns.pop("out_features")
        if any(count % TILE_ROWS for count in rows[:-1]):
            return None
        if not all(self._agree(name, values) for name, values in columns.items()):
            return None
        joined = calls[0] | {"out_features": sum(rows)}
        for name in ("bias", *TILED_FIELDS):
            if any(columns[name]):
                joined[name] = self._concatenate(columns[name], rows)
        return self._rewriter.call(reader, ops.linear.default, *joined.values())

    def _agree(self, name: str, values: list[Any]) -> bool:
        if name == "x":
            return len({original(it) for it in values}) == 1
        given = [it for it in values if isinstance(it, Node)]
        if not given:
            return all(it == values[0] for it in values)
        tensors: list[Any] = [self._rewriter.constant(it) for it in given]
        if any(it is None for it in tensors) or (len(given) < len(values) and name != "bias"):
            return False
        if len({it.dtype for it in tensors}) > 1:
            return False
        return name in ("bias", *TILED_FIELDS) or all(it.equal(tensors[0]) for it in tensors)

    def _concatenate(self, parts: list[Node | None], rows: list[int]) -> Node:
        """A bias that is missing becomes zeros."""
        if (key := (*parts, *rows)) not in self._joined:
            given = [it for it in parts if it is not None]
            like: Any = self._rewriter.constant(given[0])
            tensors: list[Any] = [
                like.new_zeros(count) if part is None else self._rewriter.constant(part)
                for part, count in zip(parts, rows, strict=True)
            ]
            self._joined[key] = self._rewriter.add_constant(torch.cat(tensors), given[0])
        return self._joined[key]
