"""Evaluates shape rules on symbolic sizes, as src/core/checks.cpp does on integers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opkiln._ops import torch_internals
from opkiln._ops.declaration import Argument, Declaration, SizeRule, tensors_in

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class Sizes:
    """The values that one call gives to the names in an op's shape rules."""

    def __init__(self, op: Declaration, values: dict[str, Any]) -> None:
        self._op = op
        self.ellipsis: tuple[Any, ...] | None = None
        self.names: dict[str, Any] = {}
        for arg in op.inputs:
            value = values[arg.name]
            if arg.is_tensor_list:
                self.names[f"len({arg.name})"] = len(value or ())
            elif isinstance(value, list | tuple):
                self.names |= {f"{arg.name}[{index}]": item for index, item in enumerate(value)}
            elif not arg.is_tensor:
                self.names[arg.name] = value
        for arg in op.inputs:
            if arg.is_tensor and (tensors := tensors_in(values[arg.name])):
                self._bind(arg, tensors)

    def check(self, arg: Argument, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._check_one(arg, tensor)
        for dim, rule in zip(arg.dims, arg.sizes, strict=True):
            if rule.is_sum and tensors:
                self._check_sum(arg, rule, sum(tensor.shape[dim] for tensor in tensors))

    def shape_of(self, arg: Argument) -> list[Any]:
        """An at_most() size comes as its bound."""
        shape = [self._evaluate(arg, rule) for rule in arg.sizes]
        if arg.ellipsis is not None:
            shape[arg.ellipsis : arg.ellipsis] = self.ellipsis or ()
        return shape

    def _check_one(self, arg: Argument, tensor: torch.Tensor) -> None:
        expected = self.shape_of(arg)
        for dim, rule in zip(arg.dims, arg.sizes, strict=True):
            if rule.is_sum:
                expected[dim] = tensor.shape[dim]

        def message() -> str:
            return self._mismatch(arg, tensor, f", here {expected}")

        torch_internals.check(len(expected) == tensor.dim(), message)
        for actual, size in zip(tensor.shape, expected, strict=True):
            torch_internals.check(actual == size, message)

    def _check_sum(self, arg: Argument, rule: SizeRule, total: Any) -> None:
        expected, op = self._evaluate(arg, rule), self._op.full_name
        torch_internals.check(
            total == expected,
            lambda: (
                f"{op}: the sizes {rule.text} of {arg.name} must add up to {expected}, got {total}"
            ),
        )

    def _bind(self, arg: Argument, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            extra = len(tensor.shape) - len(arg.sizes)
            if extra < 0 or (extra > 0 and arg.ellipsis is None):
                raise RuntimeError(self._mismatch(arg, tensor))
            if arg.ellipsis is not None and self.ellipsis is None:
                self.ellipsis = tuple(tensor.shape[arg.ellipsis : arg.ellipsis + extra])
        for dim, rule in zip(arg.dims, arg.sizes, strict=True):
            if rule.bare_name is not None:
                size = (
                    sum(it.shape[dim] for it in tensors) if rule.is_sum else tensors[0].shape[dim]
                )
                self.names.setdefault(rule.bare_name, size)

    def _evaluate(self, arg: Argument, rule: SizeRule) -> Any:
        stack: list[Any] = []
        try:
            for term in rule.terms:
                if isinstance(term, list):
                    stack[-2:] = [_OPERATORS[term[0]](*stack[-2:])]
                else:
                    stack.append(self.names[term] if isinstance(term, str) else term)
        except (KeyError, ZeroDivisionError):
            raise RuntimeError(
                f"{self._op.full_name}: {arg.name} has no valid shape: "
                f"{rule.text} divides by zero or reads past the end of a list"
            ) from None
        return stack[0]

    def _mismatch(self, arg: Argument, tensor: torch.Tensor, detail: str = "") -> str:
        return (
            f"{self._op.full_name}: {arg.name} must have shape {arg.shape}{detail}, "
            f"got {list(tensor.shape)}"
        )


def tensor_inputs(op: Declaration, values: dict[str, Any]) -> Iterator[tuple[Argument, Any]]:
    """The tensors that are not None, and each of a list's, with their declarations."""
    for arg in op.inputs:
        for tensor in tensors_in(values[arg.name]) if arg.is_tensor else ():
            yield arg, tensor
