"""One matrix of each expert in a mixture, as a layer. Quantized, they are one tall weight."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.functional import linear
from opkiln._quant.layers import WeightStore
from opkiln._quant.weight import TILE_ROWS, PackedWeight

Tensor = torch.Tensor


def by_expert(x: Tensor, experts: Tensor, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """``[T, top_k, N]``, from ``multiply(expert, rows)`` on the inputs of each expert that has any.

    ``x`` is ``[T, K]`` or ``[T, top_k, K]``. On a GPU this waits for ``experts``.
    """
    chosen = experts.flatten()
    order = chosen.argsort(stable=True)
    inputs = x[order // experts.shape[1]] if x.dim() == 2 else x.flatten(0, 1)[order]
    groups = enumerate(inputs.split(chosen.bincount(minlength=1).tolist()))
    parts = [multiply(expert, rows) for expert, rows in groups if len(rows) or not len(x)]
    return torch.cat(parts)[order.argsort()].unflatten(0, experts.shape)


def float_product(stack: Any, x: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    """``stack[expert]`` is ``[N, K]``."""

    def multiply(expert: int, rows: Tensor) -> Tensor:
        weight = stack[expert].to(rows.dtype)
        return F.linear(rows, weight, None if bias is None else bias[expert])

    return by_expert(x, experts, multiply)


class ExpertLinear(nn.Module):
    """In float. It holds the model's own parameter: ``[experts, N, K]``, or ``[experts, K, N]``."""

    def __init__(self, weight: nn.Parameter, is_transposed: bool) -> None:
        super().__init__()
        self.weight, self.is_transposed = weight, is_transposed
        self.count, self.out_features, self.in_features = self._turned(weight).shape

    @property
    def tall_shape(self) -> tuple[int, int]:
        return self.count * self.out_features, self.in_features

    def tall_rows(self, read: Callable[[slice], Tensor], rows: slice) -> Tensor:
        """Rows of the tall weight, where ``read`` gives whole experts in the parameter's form."""
        span, size = range(self.tall_shape[0])[rows], self.out_features
        first = span.start // size
        stack = self._turned(read(slice(first, -(-span.stop // size))))
        start, stop = span.start - first * size, span.stop - first * size
        return stack[0, start:stop] if len(stack) == 1 else stack.flatten(0, 1)[start:stop]

    def stacked(self, tall: Tensor) -> Tensor:
        """A tall weight in the parameter's form."""
        return self._turned(tall.unflatten(0, (self.count, -1))).contiguous()

    def _turned(self, stack: Tensor) -> Tensor:
        return stack.mT if self.is_transposed else stack

    def forward(self, x: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        return float_product(self._turned(self.weight), x, experts, bias)

    def extra_repr(self) -> str:
        return f"{self.count} x ({self.in_features} to {self.out_features})"


class QuantizedExpertLinear(ExpertLinear):
    """An :class:`ExpertLinear` becomes one in place. See :func:`opkiln.linear` for the modes."""

    packed: WeightStore
    activations: str
    permutations: Tensor | None  # int32 [experts, K]: each one's own, for act-order weights.
    _float_class = ExpertLinear
    _is_hf_initialized = True  # Or transformers would take it for a parameter to fill.

    def _hold(self, store: WeightStore) -> None:
        self.packed = store
        if "permutations" not in self._buffers:
            self.register_buffer("permutations", None)

    def weight_of(self, expert: int) -> PackedWeight:
        """It shares the layer's memory."""
        weight, tiles = self.packed.weight(), self.out_features // TILE_ROWS
        own = slice(expert * tiles, (expert + 1) * tiles)
        parts: dict[str, Any] = {name: tensor[own] for name, tensor in weight._tiled().items()}
        if self.permutations is not None:
            parts["permutation"] = self.permutations[expert]
        return dataclasses.replace(weight, out_features=self.out_features, **parts)

    def dequantize(self) -> Tensor:
        """The float layer's parameter, in float32."""
        return self.stacked(torch.cat([self.weight_of(e).dequantize() for e in range(self.count)]))

    def forward(self, x: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
        if not (wants_gradient and torch.is_grad_enabled()):
            return self.grouped(x, experts, bias)

        def multiply(expert: int, rows: Tensor) -> Tensor:
            own_bias = None if bias is None else bias[expert]
            return linear(rows, self.weight_of(expert), own_bias, self.activations)

        return by_expert(x, experts, multiply)

    def grouped(self, x: Any, experts: Any, bias: Tensor | None) -> Any:
        """All the products as one op, which has no gradient."""
        return self.folded(ops._expert_linear.default, x, experts, bias)

    def folded(self, op: Any, x: Any, experts: Any, bias: Tensor | None, *own: Any) -> Any:
        """The same by an op that also does what follows, and takes ``own`` for that."""
        settings = (self.count, bias, self.permutations, self.activations, *own)
        return call(op, x, experts, *settings, *self.packed.arguments())

    def extra_repr(self) -> str:
        weight = self.packed.weight()
        scheme = f"bits={weight.bits}, group_size={weight.group_size}"
        return f"{super().extra_repr()}, {scheme}, activations={self.activations!r}"


# Pickles name the class by this path, which never moves.
QuantizedExpertLinear.__module__ = "opkiln._modules"
