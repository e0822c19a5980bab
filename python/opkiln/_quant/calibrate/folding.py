"""Finds where a scale on each input feature can be folded into the module that makes the input.

No architecture is known by name. A fold is tried, and counts if nothing else in the model changes.
"""

import contextlib
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from opkiln._quant.calibrate.examples import tensors_in
from opkiln._quant.calibrate.layer import Layer, is_norm
from opkiln._quant.calibrate.trace import Stage, input_of

_MOST_SMOOTHING = 128.0


@dataclasses.dataclass(frozen=True)
class Fold:
    module: Any
    layer: Layer | None  # None for a norm.
    gain_offset: float  # Gemma's norms multiply by 1 + weight.

    def divide_output(self, scales: torch.Tensor) -> None:
        """Gives parameters new tensors, since another model may share the old ones."""
        if self.layer is not None:
            self.layer.scale_rows(1 / scales)
        else:
            weight = self.module.weight
            gain = (weight.float() + self.gain_offset) / scales
            weight.data = (gain - self.gain_offset).to(weight.dtype)
        if (bias := self.module._parameters.get("bias")) is not None:
            bias.data = (bias / scales).to(bias.dtype)

    def limit(self, scales: torch.Tensor) -> torch.Tensor:
        """The nearest scales that the module's dtype can take."""
        scales = scales.clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)
        if self.layer is None:
            weight = self.module.weight
            gain = weight.float() + self.gain_offset
            stored = (gain / scales - self.gain_offset).to(weight.dtype).float() + self.gain_offset
            exact = gain / stored
            return torch.where((exact / scales - 1).abs() < 0.5, exact, 1)
        steps = self.layer.weight.scales
        if steps.dtype != torch.float16:
            return scales
        largest = steps.float().abs().amax(dim=1).flatten()[: len(scales)]
        return scales.clamp((largest / 2**6).clamp(max=1), (largest * 2**15).clamp(min=1))


def find_folds(
    model: Any, layers: list[Layer], stages: list[Stage], run: Callable[[], Any]
) -> dict[Stage, Fold]:
    layer_of = {module: layer for layer in layers for module in layer.linears}
    output_layer = getattr(model, "get_output_embeddings", lambda: None)()
    alike = defaultdict(list)  # Tried together, so that the calls don't grow with the depth.
    for stage in stages:
        source: Any = stage.producer
        if source is None or any(output_layer in layer.modules for layer in stage.layers):
            continue  # The output layer's input is a result too: the last hidden state.
        if len(layer_of[source].modules) == 1 if source in layer_of else is_norm(source):
            name = stage.layers[0].name
            is_unique = sum(it.producer is source for it in stages) == 1
            if is_unique and len(source.weight) == stage.layers[0].weight.in_features:
                alike[re.sub(r"(?<=\.)\d+(?=\.)", "", name)].append(stage)
    expected = _fingerprints(layers, run) if alike else []
    found: dict[Stage, Fold] = {}
    for group in alike.values():
        for offset in (0.0,) if group[0].producer in layer_of else (0.0, 1.0):
            folds = {it: Fold(it.producer, layer_of.get(it.producer), offset) for it in group}
            with contextlib.ExitStack() as trial:
                for stage, fold in folds.items():
                    trial.enter_context(_folded(stage, fold))
                if _agree(_fingerprints(layers, run), expected):
                    found |= folds
                    break
    return found


@contextlib.contextmanager
def _folded(stage: Stage, fold: Fold) -> Iterator[None]:
    """Scales the producer's output by powers of two, and undoes that at the stage's layers."""
    weight = stage.layers[0].weight
    scales = 0.5 ** (torch.arange(weight.in_features, device=weight.device) % 7 % 3 + 1)

    def undo(_module: nn.Module, args: Any, kwargs: Any) -> Any:
        x = input_of(args, kwargs)
        return (x * scales.to(x.dtype),), {}

    with contextlib.ExitStack() as stack:
        for parameter in fold.module.parameters(recurse=False):
            stack.callback(setattr, parameter, "data", parameter.data)
        if fold.layer is not None:
            stack.callback(fold.layer.hold, fold.layer.weight)
        fold.divide_output(scales)
        for module in (module for layer in stage.layers for module in layer.linears):
            stack.enter_context(module.register_forward_pre_hook(undo, with_kwargs=True))
        yield


def _fingerprints(layers: list[Layer], run: Callable[[], Any]) -> list[torch.Tensor]:
    """The length of each row that a layer takes, and the model's outputs."""
    found = []

    def record(_module: nn.Module, args: Any, kwargs: Any) -> None:
        found.append(torch.linalg.vector_norm(input_of(args, kwargs), dim=-1))

    with contextlib.ExitStack() as stack:
        for module in (module for layer in layers for module in layer.linears):
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
            # Rounding would magnify a change in the last bit.
            stack.callback(setattr, module, "activations", module.activations)
            module.activations = "float"
        outputs = [it for it in tensors_in(run()) if it.is_floating_point()]
    return found + outputs


def _agree(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    def is_close(a: torch.Tensor, b: torch.Tensor) -> bool:
        tolerance = max(2 * torch.finfo(a.dtype).eps, 1e-4)
        a, b = (it.float().nan_to_num(0, 0, 0) for it in (a, b))
        return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm())

    return len(found) == len(expected) and all(map(is_close, found, expected))
