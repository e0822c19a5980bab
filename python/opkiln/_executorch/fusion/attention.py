"""Replaces attention, as one call or written out, and the reshapes around it with ``_sdpa``."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from opkiln._base.checks import FLOATS
from opkiln._executorch.fusion.layout import Layout, viewed_by
from opkiln._executorch.fusion.patterns import (
    arguments_of,
    as_scaled,
    aten,
    dtype_of,
    is_call,
    is_number,
    match,
    only_feeds,
    original,
    shape_of,
)
from opkiln._executorch.fusion.rewriter import Rewriter
from opkiln._ops import ops

_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_MOST = 2**16  # Heads, and features of one, that the op takes.

Call = Callable[..., Node]


@dataclasses.dataclass
class _Attention:
    """Operands are ``[B, H, T, D]``, or ``[B, T, D]`` for one head."""

    query: Node
    key: Node
    value: Node
    scale: float
    mask: Node | None = None
    causal: bool = False
    nan_if_masked: bool = False


@dataclasses.dataclass
class _Source:
    """An earlier tensor in which the op can read an operand's heads."""

    node: Node
    form: str  # "tokens" is [B, T, W], "time" is [T, B, W], and "heads" is [B, H, T, D].
    heads: int
    start: int
    factor: float  # The operand is this times what lies there.


def fuse_attention(rewriter: Rewriter) -> None:
    for node in rewriter.calls(aten.scaled_dot_product_attention.default, *_PRODUCTS):
        call = functools.partial(rewriter.call, node)
        found = _written_out(node, call) if node.target in _PRODUCTS else _as_one_call(node)
        if found and _suits_op(found):
            _replace(node, found, call)


def _as_one_call(node: Node) -> _Attention | None:
    given = arguments_of(node)
    size, mask, causal = shape_of(given["query"])[-1], given["attn_mask"], given["is_causal"]
    if given["dropout_p"] != 0 or not isinstance(causal, bool) or (causal and mask is not None):
        return None
    if not size.is_Integer or size == 0:
        return None
    scale = int(size) ** -0.5 if given["scale"] is None else given["scale"]
    return _Attention(given["query"], given["key"], given["value"], scale, mask, causal)


def _written_out(node: Node, call: Call) -> _Attention | None:
    """``softmax(query @ key.T * scale + mask) @ value``."""
    weights = original(node.args[0])
    if not is_call(weights, aten.softmax.int) or not only_feeds(weights, node):
        return None
    given = arguments_of(weights)
    scores, shape = original(given["input"]), shape_of(weights)
    if given["dim"] not in (-1, len(shape) - 1) or dtype_of(scores) != dtype_of(weights):
        return None
    mask = None
    if is_call(scores, aten.masked_fill.Scalar) and scores.args[2] == -math.inf:
        scores, mask = scores.args[0], call(aten.logical_not.default, scores.args[1])
    if (parts := _scores(scores)) is None:
        return None
    query, transposed, scale, terms = parts
    if {dtype_of(it) for it in (query, *terms)} != {dtype_of(weights)} or (terms and mask):
        return None
    if len(shape_of(transposed)) < 3 or shape_of(query)[:-1] != shape[:-1]:
        return None
    key = call(aten.transpose.int, transposed, -1, -2)
    mask = functools.reduce(functools.partial(call, aten.add.Tensor), terms) if terms else mask
    value: Any = node.args[1]
    return _Attention(query, key, value, scale, mask, nan_if_masked=True)


def _scores(node: Any) -> tuple[Node, Node, float, list[Node]] | None:
    """The factors of a product, its scale, and the terms that are then added to it."""
    if found := match(node, (aten.add.Tensor, "first", "second")):
        for scores, term in ((found["first"], found["second"]), (found["second"], found["first"])):
            if dtype_of(term) and (parts := _scores(scores)):
                return (*parts[:3], [*parts[3], term])
        return None
    if found := match(node, (aten.baddbmm.default, "mask", "query", "key")):
        return found["query"], found["key"], 1.0, [found["mask"]]
    scale = 1.0
    while scaled := as_scaled(node):
        node, scale = scaled[0], scale * scaled[1]
    node = original(node)
    return (node.args[0], node.args[1], scale, []) if is_call(node, *_PRODUCTS) else None


def _shape_with_heads(node: Node) -> list[Any]:
    shape = shape_of(node)
    return shape if len(shape) == 4 else [shape[0], 1, *shape[1:]]


def _suits_op(found: _Attention) -> bool:
    operands = (found.query, found.key, found.value)
    if {len(shape_of(it)) for it in operands} not in ({3}, {4}):
        return False
    query, key, value = map(_shape_with_heads, operands)
    fixed = (query[1], query[3], key[1], value[3])
    return bool(
        dtype_of(found.query) in FLOATS
        and is_number(found.scale)
        and all(not getattr(it, "free_symbols", ()) and 0 < it <= _MOST for it in fixed)
        and query[0] == key[0]
        and query[1] % key[1] == 0
        and key[:3] == value[:3]
        and (found.mask is None or shape_of(found.mask)[-1:] == [key[2]])
    )


def _replace(node: Node, found: _Attention, call: Call) -> None:
    def with_heads(operand: Node) -> Node:
        has_heads = len(shape_of(operand)) == 4
        return operand if has_heads else call(aten.unsqueeze.default, operand, 1)

    def read(source: _Source) -> Node:
        return call(aten.transpose.int, source.node, 0, 1) if source.form == "time" else source.node

    query, key, value = map(with_heads, (found.query, found.key, found.value))
    batch, heads, tokens, head_size = shape_of(query)
    value_size = shape_of(value)[3]
    q = next(it for it in _sources(query, True) if it.heads == heads)
    if q.form == "heads":
        q.node = call(aten.flatten.using_ints, call(aten.transpose.int, q.node, 1, 2), 2)
    k, v = next(
        (k, v)
        for k in _sources(key, True)
        for v in _sources(value, False)
        if k.heads == v.heads and (k.form == "heads") == (v.form == "heads")
    )
    mask = found.mask and _mask(found.mask, len(shape_of(node)), call)
    sizes = (int(heads), k.heads, int(head_size), int(value_size))
    scale = float(found.scale * q.factor * k.factor)
    settings = (scale, found.causal, q.start, k.start, v.start, found.nan_if_masked)
    may_round = all(_is_coarse(it.node) for it in (q, k, v))
    y = call(ops._sdpa.default, read(q), read(k), read(v), mask, *sizes, *settings, may_round)

    if len(shape_of(node)) == 4:
        layout = _heads_in(shape_of(y), "tokens", (batch, heads, tokens, value_size), heads)
        if merged := _merging_heads(node, layout, Layout.contiguous(shape_of(y))):
            node = merged
        else:
            y = call(aten.transpose.int, call(aten.unflatten.int, y, 2, [sizes[0], -1]), 1, 2)
    node.replace_all_uses_with(y)


def _is_coarse(node: Node) -> bool:
    """Whether its values are already no finer than bfloat16."""
    product = original(node)
    is_int8 = is_call(product, ops.linear.default) and product.args[2] == "int8"
    return is_int8 or dtype_of(node) == torch.bfloat16


def _sources(operand: Node, may_scale: bool) -> Iterator[_Source]:
    """The earliest first. The last is the operand itself."""
    shape = shape_of(operand)
    chain: list[tuple[Node, list[Node], float]] = [(operand, [], 1.0)]
    while True:
        node, views, factor = chain[-1]
        if viewed := viewed_by(node):
            chain.append((viewed, [node, *views], factor))
        elif may_scale and (scaled := as_scaled(node)):
            chain.append((scaled[0], views, factor * scaled[1]))
        else:
            break
    for node, views, factor in reversed(chain[1:]):
        whole = shape_of(node)
        layout: Any = Layout.contiguous(whole) if len(whole) in (3, 4) else None
        for view in views:
            layout = layout and layout.through(view)
        if layout is None or not layout.offset.is_Integer or not whole[-1].is_Integer:
            continue
        # Heads that are repeated for grouped queries have a stride of zero.
        heads, start = math.prod(it[0] for it in layout.dims[1] if it[1] != 0), int(layout.offset)
        for form, leading, width in (
            ("tokens", [shape[0], shape[2]], start + heads * shape[3]),
            ("time", [shape[2], shape[0]], start + heads * shape[3]),
            ("heads", [shape[0], heads, shape[2]], shape[3]),
        ):
            fits = width == whole[-1] and start == 0 if form == "heads" else width <= whole[-1]
            if (
                whole[:-1] == leading
                and fits
                and layout == _heads_in(whole, form, shape, heads, start)
            ):
                yield _Source(node, form, int(heads), start, factor)
                break
    yield _Source(operand, "heads", int(shape[1]), 0, 1.0)


def _heads_in(whole: list[Any], form: str, shape: Any, heads: Any, start: int = 0) -> Layout:
    """Where the op finds an operand of ``shape``, with ``heads`` that differ, in ``whole``."""
    batch, all_heads, tokens, size = shape
    width = whole[-1]
    strides = {
        "tokens": (tokens * width, size, width),
        "time": (width, size, batch * width),
        "heads": (heads * tokens * size, tokens * size, size),
    }[form]
    head_runs = [(heads, strides[1]), (all_heads // heads, 0)]
    return Layout.of([[(batch, strides[0])], head_runs, [(tokens, strides[2])], [(size, 1)]], start)


def _merging_heads(node: Node, layout: Layout | None, merged: Layout) -> Node | None:
    """The later node that has each token's heads side by side again."""
    while layout is not None and layout != merged and len(node.users) == 1:
        (user,) = node.users
        layout = layout.through(user) if viewed_by(user) is node else None
        node = user
    return node if layout == merged else None


def _mask(mask: Node, rank: int, call: Call) -> Node:
    """With four dimensions, and not expanded along those that the op broadcasts."""
    mask = original(mask)
    while is_call(mask, aten.expand.default) and shape_of(mask.args[0])[-1:] == shape_of(mask)[-1:]:
        mask = original(mask.args[0])
    while len(shape_of(mask)) < rank:
        mask = call(aten.unsqueeze.default, mask, 0)
    return mask if rank == 4 else call(aten.unsqueeze.default, mask, 1)
