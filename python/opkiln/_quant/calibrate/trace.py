"""Learns from one call in what order a model uses its layers, and which share an input."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from opkiln._quant.calibrate.layer import Layer, is_norm


class Residual(NamedTuple):
    """Where to find the tensor that a layer's output is added to."""

    norm: nn.Module
    is_output: bool  # Of the norm, as in BERT. Otherwise it is the norm's input.


@dataclasses.dataclass(eq=False)
class Stage:
    """Linear layers that take one input, as attention's three projections do."""

    layers: list[Layer]
    # The latest norm or layer that gave a tensor of the input's width.
    producer: nn.Module | None = None
    # Its inputs are all known only at the end: it is called again and again, or is an embedding.
    is_late: bool = False
    residual: Residual | None = None


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else next(iter(kwargs.values()))


class _ResidualFinder:
    """Looks for a norm that gets a layer's output plus what the norm before it got or gave."""

    def __init__(self) -> None:
        self.found: dict[nn.Module, Residual] = {}
        self._candidates: dict[torch.Size, dict[Residual, torch.Tensor]] = {}
        self._latest: tuple[nn.Module, torch.Tensor] | None = None

    def after_layer(self, layer: nn.Module, _args: Any, y: torch.Tensor) -> None:
        self._latest = layer, y.clone()  # The model may add in place.

    def after_norm(self, norm: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        x = input_of(args, kwargs)
        if not (isinstance(x, torch.Tensor) and isinstance(output, torch.Tensor)):
            return
        if self._latest is not None and self._latest[1].shape == x.shape:
            layer, y = self._latest
            for residual, values in self._candidates.get(x.shape, {}).items():
                if values.shape == x.shape and (x - y - values).norm() < 0.05 * y.norm():
                    self.found[layer] = residual
        sides = {Residual(norm, False): x.clone(), Residual(norm, True): output.clone()}
        self._candidates[x.shape] = sides


def find_stages(model: nn.Module, layers: list[Layer], run: Callable[[], Any]) -> list[Stage]:
    """A stage for every linear layer, in the order of use."""
    layer_of = {module: layer for layer in layers for module in layer.linears}
    producers: dict[int, nn.Module] = {}
    calls: list[Stage] = []
    latest_input = None
    residuals = _ResidualFinder()

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal latest_input
        x = input_of(args, kwargs)
        if x is not latest_input:
            calls.append(Stage([], producers.get(x.shape[-1])))
        calls[-1].layers.append(layer_of[module])
        latest_input = x

    def after(module: nn.Module, _args: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.dim() > 0:
            producers[output.shape[-1]] = module

    with contextlib.ExitStack() as hooks:
        for module in layer_of:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(residuals.after_layer))
        for norm in filter(is_norm, model.modules()):
            hooks.enter_context(norm.register_forward_hook(residuals.after_norm, with_kwargs=True))
        for module in [*layer_of, *filter(is_norm, model.modules())]:
            hooks.enter_context(module.register_forward_hook(after))
        run()

    used = [layer for call in calls for layer in call.layers]
    late = {it for it in used if used.count(it) > 1 or len(it.modules) > 1}
    stages = [Stage([it for it in call.layers if it not in late], call.producer) for call in calls]
    stages = [stage for stage in stages if stage.layers]
    for stage in stages:
        if len(stage.layers) == 1:
            stage.residual = residuals.found.get(stage.layers[0].modules[0])
    # One that this call passed by, such as an expert, follows the layer defined before it.
    place = 0
    for layer in layers:
        own = [index for index, stage in enumerate(stages) if layer in stage.layers]
        if layer.linears and not own:
            stages.insert(place, Stage([layer], is_late=layer in late or len(layer.modules) > 1))
        place = own[0] + 1 if own else min(place + 1, len(stages))
    return stages
