"""Runs layers that share an input as one product."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from opkiln._models.float_layers import alone
from opkiln._quant.layers import QuantizedLinear, WeightStore
from opkiln._quant.weight import TILE_ROWS, join_rows


class _Concatenated(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)


def _form(layer: QuantizedLinear) -> tuple[Any, ...]:
    weight = layer.packed.weight()
    tensors = weight._tiled() | {"bias": layer.bias}
    order = None if weight.permutation is None else weight.permutation.tolist()
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    return (weight.bits, weight.group_size, weight.zero_point, layer.activations, order, dtypes)


def _can_join(first: nn.Module, second: nn.Module) -> bool:
    return (
        isinstance(first, QuantizedLinear)
        and isinstance(second, QuantizedLinear)
        and first.out_features % TILE_ROWS == 0
        and _form(first) == _form(second)
    )


def _join(layers: Sequence[Any]) -> QuantizedLinear:
    """The layers are left holding views of the joined weight, so there is still one copy."""
    weights = [layer.packed.weight() for layer in layers]
    joined = join_rows(weights)
    ends = list(itertools.accumulate(len(weight.codes) for weight in weights))
    for layer, weight, end in zip(layers, weights, ends, strict=True):
        tiles = slice(end - len(weight.codes), end)
        views: dict[str, Any] = {name: tensor[tiles] for name, tensor in joined._tiled().items()}
        layer.packed = WeightStore(dataclasses.replace(weight, **views))
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return QuantizedLinear(joined, bias, layers[0].activations)


def side_by_side(*layers: nn.Module) -> nn.Module:
    """A layer that gives the outputs of all of these. Neighbours of one form become one product."""
    runs = [[layers[0]]]
    for previous, layer in itertools.pairwise(layers):
        if _can_join(previous, layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    parts = [_join(run) if len(run) > 1 else alone(run[0]) for run in runs]
    return parts[0] if len(parts) == 1 else _Concatenated(parts)
