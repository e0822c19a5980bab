"""Follows where each element goes through reshapes, transpositions, slices and copies.

Models split a projection into heads in many ways. A layout says what a chain of such ops amounts
to, for every value of the dynamic sizes, so that no pass needs a pattern for each.
"""

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import sympy
from torch.fx import Node

from opkiln._executorch.fusion.patterns import arguments_of, aten, is_call, is_copy, shape_of

Run = tuple[Any, Any]  # A count of elements, and the stride between them.

_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.flatten.using_ints, aten.unflatten.int),
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_OTHERS = {
    *(aten.transpose.int, aten.permute.default, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int),
}


def viewed_by(node: Node) -> Node | None:
    """The tensor whose elements ``node`` only picks or rearranges, if there is one."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source.args[0] if is_call(source, *_SPLITS) else None
    return source if is_copy(node) or is_call(node, *_RESHAPES, *_OTHERS) else None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Positions in a contiguous tensor. A dimension is a nest of runs, the outermost first."""

    dims: tuple[tuple[Run, ...], ...]
    offset: Any = 0

    @classmethod
    def of(cls, dims: Iterable[Iterable[Run]], offset: Any = 0) -> Self:
        """In the one form that equal layouts share."""
        return cls(tuple(map(_merged, dims)), sympy.expand(offset))

    @classmethod
    def contiguous(cls, shape: Sequence[Any]) -> Self:
        return cls.of([(size, math.prod(shape[dim + 1 :]))] for dim, size in enumerate(shape))

    def through(self, node: Node) -> "Layout | None":
        """That of ``node``, given that of ``viewed_by(node)``. None if no layout describes it."""
        shape = shape_of(node)
        if is_copy(node) or node.target in _RESHAPES:
            return self._reshaped(shape)
        if node.target is operator.getitem:
            return self._split(*node.args, shape)  # type: ignore[arg-type, call-arg]
        given, dims = arguments_of(node), list(self.dims)
        if node.target == aten.transpose.int and dims:
            first, second = given["dim0"], given["dim1"]
            dims[first], dims[second] = dims[second], dims[first]
            return Layout(tuple(dims), self.offset)
        if node.target == aten.permute.default:
            return Layout(tuple(dims[dim] for dim in given["dims"]), self.offset)
        if node.target == aten.expand.default:
            padded = [()] * (len(shape) - len(dims)) + dims
            grown = (runs or [(size, 0)] for runs, size in zip(padded, shape, strict=True))
            return Layout.of(grown, self.offset)
        if node.target == aten.select.int:
            return self._narrowed(given["dim"], given["index"], 1, shape)
        if node.target == aten.slice.Tensor and given["step"] == 1:
            return self._narrowed(given["dim"], given["start"] or 0, shape[given["dim"]], shape)
        return None

    def _split(self, split: Node, index: int, shape: list[Any]) -> "Layout | None":
        dim = arguments_of(split)["dim"]
        if split.target == aten.unbind.int:
            return self._narrowed(dim, index, 1, shape)
        start = sum(part.shape[dim] for part in split.meta["val"][:index])
        return self._narrowed(dim, start, shape[dim], shape)

    def _narrowed(self, dim: int, start: Any, length: Any, shape: list[Any]) -> "Layout | None":
        dims: list[Any] = list(self.dims)
        if not isinstance(start, int) or start < 0 or len(dims[dim]) > 1:
            return None
        stride = dims[dim][0][1] if dims[dim] else 0
        dims[dim] = [(length, stride)]
        return Layout.of(dims, self.offset + start * stride)._reshaped(shape)

    def _reshaped(self, shape: Sequence[Any]) -> "Layout | None":
        runs = list(_merged(run for dim in self.dims for run in dim))
        dims: list[list[Run]] = []
        for size in shape:
            dims.append([])
            while size != 1:
                if not runs:
                    return None
                count, stride = runs.pop(0)
                if (rest := _quotient(size, count)) is not None:
                    dims[-1].append((count, stride))
                    size = rest
                elif (inner := _quotient(count, size)) is not None:
                    dims[-1].append((size, stride * inner))
                    runs.insert(0, (inner, stride))
                    size = 1
                else:
                    return None
        return Layout.of(dims, self.offset)


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for count, stride in runs:
        if count == 1:
            continue
        joins = merged and merged[-1][1] == sympy.expand(count * stride)
        outer = merged.pop()[0] if joins else 1
        merged.append((sympy.expand(outer * count), sympy.expand(stride)))
    return tuple(merged)


def _quotient(dividend: Any, divisor: Any) -> Any:
    """None unless it is a whole number for every value of the sizes."""
    if dividend == 0 or divisor == 0:
        return None
    quotient = sympy.sympify(dividend) / divisor
    if not quotient.is_integer and not quotient.is_number:
        quotient = sympy.cancel(quotient)
    return quotient if quotient.is_integer else None
