"""Reads the nodes of a functional graph, and matches trees of them."""

import math
from typing import Any

import sympy
import torch
from torch.fx import Node

from opkiln._base.checks import FLOATS

aten = torch.ops.aten

_COPIES = {aten.clone.default, aten.alias.default, aten.detach.default}
_COMMUTATIVE = {aten.add.Tensor, aten.mul.Tensor}


def shape_of(node: Node) -> list[Any]:
    """As sympy's expressions, since comparing symbolic sizes would constrain them."""
    sizes = node.meta["val"].shape
    return [it.node.expr if isinstance(it, torch.SymInt) else sympy.Integer(it) for it in sizes]


def dtype_of(value: Any) -> torch.dtype | None:
    """None for anything but the node of a tensor."""
    return getattr(value.meta.get("val"), "dtype", None) if isinstance(value, Node) else None


def is_call(value: Any, *targets: Any) -> bool:
    return isinstance(value, Node) and value.target in targets


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def arguments_of(node: Node) -> dict[str, Any]:
    """By name and in order, with the defaults. ATen's ``self`` is named ``input``."""
    return dict(node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs)  # type: ignore[arg-type, union-attr]


def is_copy(value: Any) -> bool:
    """Whether it has its input's values, as dropout does in eval mode."""
    if is_call(value, aten._to_copy.default):
        new, old = value.meta["val"], value.args[0].meta["val"]
        return bool(new.dtype == old.dtype and new.device == old.device)
    return is_call(value, *_COPIES)


def original(value: Any) -> Any:
    while is_copy(value):
        value = value.args[0]
    return value


def only_feeds(node: Node, *ends: Node) -> bool:
    """Whether nothing would need ``node`` without ``ends``."""
    last, seen, waiting = max(ends), set(ends), list(node.users)
    while waiting:
        if (user := waiting.pop()) > last:
            return False
        if user not in seen:
            seen.add(user)
            waiting += user.users
    return True


def match(value: Any, pattern: Any, found: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """What each name in ``pattern`` stands for, or None if ``value`` is something else.

    A pattern is a name, a number, or a tuple of an op and a pattern for each of its arguments. A
    call with any further argument doesn't match.
    """
    value, found = original(value), found or {}
    if isinstance(pattern, str):
        return found | {pattern: value} if found.get(pattern, value) == value else None
    if not isinstance(pattern, tuple):
        return found if is_number(value) and math.isclose(value, pattern, rel_tol=1e-7) else None
    target, *parts = pattern
    if not is_call(value, target) or value.kwargs or len(value.args) != len(parts):
        return None
    for arguments in (value.args, value.args[::-1])[: 1 + (target in _COMMUTATIVE)]:
        bound: dict[str, Any] | None = found
        for argument, part in zip(arguments, parts, strict=True):
            bound = None if bound is None else match(argument, part, bound)
        if bound is not None:
            return bound
    return None


def as_scaled(value: Any) -> tuple[Node, float] | None:
    """The tensor and the factor, if this multiplies or divides floats by a number."""
    for target in (aten.mul.Tensor, aten.div.Tensor):
        found = match(value, (target, "x", "number"))
        if found and dtype_of(found["x"]) in FLOATS and is_number(number := found["number"]):
            if target == aten.mul.Tensor:
                return found["x"], number
            return (found["x"], 1 / number) if number else None
    return None
