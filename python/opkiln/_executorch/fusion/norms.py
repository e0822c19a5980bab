"""Replaces layer and RMS norms, and the addition of the residual before them, with one op."""

import functools
from typing import Any

import torch
from torch.fx import Node

from opkiln._base.checks import FLOATS
from opkiln._executorch.fusion.patterns import (
    arguments_of,
    aten,
    dtype_of,
    is_number,
    match,
    only_feeds,
    original,
    shape_of,
)
from opkiln._executorch.fusion.rewriter import Rewriter
from opkiln._ops import ops

_SQUARES = [
    (aten.pow.Tensor_Scalar, "x", 2),
    (aten.square.default, "x"),
    (aten.mul.Tensor, "x", "x"),
]
_UNIT_RMS = [
    (aten.mul.Tensor, "x", (aten.rsqrt.default, (aten.add.Tensor, mean, "eps")))
    for mean in ((aten.mean.dim, square, "dims", True) for square in _SQUARES)
]


def fuse_norms(rewriter: Rewriter) -> None:
    for node in rewriter.calls(aten.layer_norm.default, aten.rms_norm.default, aten.mul.Tensor):
        if node.target == aten.mul.Tensor:
            _fuse_written_out(rewriter, node)
            continue
        given = arguments_of(node)
        x, weight, eps = given["input"], given["weight"], given["eps"]
        parameters = [weight, given["bias"]] if "bias" in given else [weight]
        dtypes = {dtype_of(it) for it in (node, x, *parameters) if it is not None}
        if len(given["normalized_shape"]) != 1 or len(dtypes) != 1 or not dtypes <= set(FLOATS):
            continue
        if node.target == aten.layer_norm.default:
            _replace(rewriter, node, ops._layer_norm.default, x, *parameters, eps)
        elif eps is not None or dtypes == {
            torch.float32
        }:  # PyTorch's default varies with the rest.
            _replace_rms(rewriter, node, x, weight, 2**-23 if eps is None else eps)


def _fuse_written_out(rewriter: Rewriter, node: Node) -> None:
    """``x * rsqrt(mean(x ** 2) + eps)``, and any weight that then multiplies it."""
    found = next(filter(None, (match(node, pattern) for pattern in _UNIT_RMS)), None)
    if found is None or not is_number(found["eps"]) or dtype_of(x := found["x"]) not in FLOATS:
        return
    shape = shape_of(x)
    if not shape or list(found["dims"] or ()) not in ([-1], [len(shape) - 1]):
        return
    end, weight = node, None
    while len(end.users) == 1 and original(user := next(iter(end.users))) is node:
        end = user
    for user in end.users:
        scaled = match(user, (aten.mul.Tensor, "normed", "weight"), {"normed": node})
        is_gain = scaled and dtype_of(scaled["weight"]) == dtype_of(x)
        if (
            scaled
            and is_gain
            and shape_of(scaled["weight"]) == shape[-1:]
            and only_feeds(node, user)
        ):
            node, weight = user, scaled["weight"]
            break
    _replace_rms(rewriter, node, x, weight, found["eps"])


def _replace_rms(rewriter: Rewriter, node: Node, x: Node, weight: Node | None, eps: float) -> None:
    if (width := shape_of(x)[-1]).is_Integer:
        weight = weight or rewriter.call(node, aten.new_ones.default, x, [int(width)])
        _replace(rewriter, node, ops._rms_norm.default, x, weight, float(eps))


def _replace(rewriter: Rewriter, node: Node, op: Any, x: Node, *rest: Any) -> None:
    x = original(x)
    terms = _residual_terms(x, node) or (x, None)
    normed, total = rewriter.results(node, rewriter.call(node, op, *terms, *rest))
    node.replace_all_uses_with(normed)
    if terms[1] is not None:
        x.replace_all_uses_with(total, functools.partial(Node.__lt__, node))


def _residual_terms(x: Node, norm: Node) -> tuple[Node, Node] | None:
    """What ``x`` is the sum of, unless something needs that sum before the norm gives it."""
    found = match(x, (aten.add.Tensor, "first", "second"))
    if found is None or not all(user >= norm or only_feeds(user, norm) for user in x.users):
        return None
    terms = found["first"], found["second"]
    alike = all(dtype_of(it) == dtype_of(x) and shape_of(it) == shape_of(x) for it in terms)
    return terms if alike else None
