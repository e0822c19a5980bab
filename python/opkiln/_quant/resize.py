"""Lets code for float layers add rows to quantized ones, or cut them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from opkiln._quant.convert import convert_layer, obstacle_to
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear, WeightStore, restore_float
from opkiln._quant.requantize import quantize_resized

_PACKED = QuantizedLinear | QuantizedEmbedding


@contextlib.contextmanager
def resizing(model: nn.Module, layers: Sequence[Any]) -> Iterator[None]:
    """Holds ``layers``, and those tied to them, in float. Then quantizes what is in their place."""
    stores = {layer.packed for layer in layers if isinstance(layer, _PACKED)}
    before = {}
    weights: dict[WeightStore, nn.Parameter] = {}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, _PACKED) and (store := layer.packed) in stores:
            before[name] = (store, getattr(layer, "activations", ""))
            restore_float(layer, weights.get(store))
            weights[store] = layer.weight
    try:
        yield
    finally:
        made: dict[tuple[WeightStore, nn.Parameter], WeightStore] = {}
        for name, (store, activations) in before.items():
            resized: Any = model.get_submodule(name)
            if obstacle_to(resized) is None:
                if (key := (store, resized.weight)) not in made:
                    made[key] = WeightStore(quantize_resized(store.weight(), resized.weight))
                convert_layer(resized, made[key], activations)
