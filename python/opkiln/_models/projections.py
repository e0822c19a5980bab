"""A spec's linear layers and embedding, as calls of declared ops."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from opkiln._models.spec import NotFusable
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.adapted import AdaptedLinear
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear
from opkiln._quant.weight import TILE_ROWS, fits_exactly, join_rows

Projection = Callable[[Any], Any]


class Projections:
    def __init__(self, dtype: torch.dtype, narrows: bool) -> None:
        """With ``narrows``, a float32 weight is copied into 16 bits if that changes no value.

        Checkpoints store it so, and a float output layer is most of what a small model reads.
        """
        self._dtype = dtype
        self._narrows = narrows
        self._floats: dict[tuple[Any, ...], torch.Tensor] = {}  # Tied layers share theirs.

    def embedding(self, layer: nn.Module, scale: float) -> Projection:
        if isinstance(layer, QuantizedEmbedding):
            packed = layer.packed.arguments()
            return self._scaled(
                lambda ids: call(ops.embedding.default, ids, self._dtype, *packed), scale
            )
        table = self.float_weight(layer)
        look_up = functools.partial(call, ops._take_rows.default, table)
        return self._scaled(look_up, scale, casts=table.dtype != self._dtype)

    def linear(self, layer: nn.Module) -> Projection:
        if isinstance(layer, AdaptedLinear):
            return self._adapted([layer])
        # A subclass may compute something else.
        if type(layer) is not nn.Linear:
            return _ModuleCall(layer)
        weight, bias = self.float_weight(layer), layer.bias
        return lambda x: call(ops._dense_linear.default, x, weight, bias)

    def concatenate_linears(self, *layers: nn.Module) -> Projection:
        """Gives the outputs of all of these. Neighbours of one form become one product."""
        if any(isinstance(layer, AdaptedLinear) for layer in layers):
            return self._adapted(layers)
        runs = [[layers[0]]]
        for previous, layer in itertools.pairwise(layers):
            if _can_join(previous, layer):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        parts = [self.linear(_join(run) if len(run) > 1 else run[0]) for run in runs]
        concatenate = functools.partial(call, ops._concatenate.default)
        if len(parts) == 1:
            return parts[0]
        return lambda x: functools.reduce(concatenate, [part(x) for part in parts])

    def joined(self, *layers: nn.Module) -> Projection | None:
        """The same, if that is a single product."""
        can = all(itertools.starmap(_can_join, itertools.pairwise(layers)))
        return self.linear(_join(layers)) if can else None

    def _adapted(self, layers: Sequence[Any]) -> Projection:
        """The layers' own products, plus two small ones for all their updates."""
        adapted = [layer for layer in layers if isinstance(layer, AdaptedLinear)]
        base = self.concatenate_linears(*(it.base if it in adapted else it for it in layers))
        down = torch.cat([layer.down.detach() for layer in adapted])
        ups = (it.up if it in adapted else down.new_empty(it.out_features, 0) for it in layers)
        up = torch.block_diag(*ups).detach()

        def project(x: Any) -> Any:
            narrow = call(ops._dense_linear.default, x, down, None)
            return call(
                ops._add.default, base(x), call(ops._dense_linear.default, narrow, up, None)
            )

        return project

    def _scaled(self, look_up: Projection, scale: float, casts: bool = False) -> Projection:
        if scale == 1 and not casts:
            return look_up
        return lambda ids: call(ops._scale.default, look_up(ids), scale, self._dtype)

    def float_weight(self, layer: Any) -> torch.Tensor:
        weight = layer.weight.detach()
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if key not in self._floats:
            may_narrow = self._narrows and weight.is_cpu and weight.dtype == torch.float32
            narrow = (torch.bfloat16, torch.float16) if may_narrow else ()
            dtype = next((it for it in narrow if fits_exactly(weight, it)), weight.dtype)
            self._floats[key] = weight.to(dtype).contiguous()
        return self._floats[key]


@dataclasses.dataclass(frozen=True)
class _ModuleCall:
    layer: nn.Module

    def __call__(self, x: Any) -> Any:
        try:
            return self.layer(x)
        except (AttributeError, TypeError) as error:  # What a stand-in for a tensor raises.
            kind = f"{type(self.layer).__module__}.{type(self.layer).__name__}"
            raise NotFusable(f"its layer {kind} calls more than declared ops") from error


def _form(layer: Any) -> tuple[Any, ...]:
    weight = layer.packed.weight()
    tensors = weight._tiled() | {"bias": layer.bias}
    shared = [None if it is None else it.tolist() for it in (weight.permutation, weight.levels)]
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    return (weight.bits, weight.group_size, weight.zero_point, layer.activations, shared, dtypes)


def _can_join(first: nn.Module, second: nn.Module) -> bool:
    return (
        type(first) is QuantizedLinear
        and type(second) is QuantizedLinear
        and first.out_features % TILE_ROWS == 0
        and _form(first) == _form(second)
    )


def _join(layers: Sequence[Any]) -> QuantizedLinear:
    """The layers are left holding views of the joined weight, so there is still one copy."""
    weights = [layer.packed.weight() for layer in layers]
    tiled = {name: [getattr(it, name) for it in weights] for name in weights[0]._tiled()}
    # An earlier fusion's graph may still read these, so they stay where they are.
    adjacent: dict[str, Any] = {name: _as_one(parts) for name, parts in tiled.items()}
    if any(tensor is None for tensor in adjacent.values()):
        joined = join_rows(weights)
        for name, tensor in joined._tiled().items():
            for layer, view in zip(
                layers, tensor.split([len(it) for it in tiled[name]]), strict=True
            ):
                setattr(layer.packed, name, view)
    else:
        rows = sum(weight.out_features for weight in weights)
        joined = dataclasses.replace(weights[0], out_features=rows, **adjacent)
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return QuantizedLinear(joined, bias, layers[0].activations)


def _as_one(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The tensor that these are the rows of, if they follow each other in one storage."""
    first = parts[0]
    follow = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(parts))
    storages = {part.untyped_storage().data_ptr() for part in parts}
    if not follow or len(storages) > 1 or not all(part.is_contiguous() for part in parts):
        return None
    shape = (sum(map(len, parts)), *first.shape[1:])
    return first.as_strided([torch.Size(shape).numel()], [1]).view(shape)
