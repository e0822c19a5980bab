"""Learns from one call in what order a model uses its layers, and which share an input."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._quant.calibrate.layer import Layer, is_norm


@dataclasses.dataclass(eq=False)
class Stage:
    """Linear layers that take one input, as attention's three projections do."""

    layers: list[Layer]
    # The latest norm or layer that gave a tensor of the input's width.
    producer: nn.Module | None = None
    # Its inputs are all known only at the end: it is called again and again, or is an embedding.
    is_late: bool = False


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else next(iter(kwargs.values()))


def find_stages(model: nn.Module, layers: list[Layer], run: Callable[[], Any]) -> list[Stage]:
    """A stage for every linear layer, in the order of use."""
    layer_of = {module: layer for layer in layers for module in layer.linears}
    producers: dict[int, nn.Module] = {}
    calls: list[Stage] = []
    latest_input = None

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
        for module in [*layer_of, *filter(is_norm, model.modules())]:
            hooks.enter_context(module.register_forward_hook(after))
        run()

    used = [layer for call in calls for layer in call.layers]
    late = {it for it in used if used.count(it) > 1 or len(it.modules) > 1}
    stages = [Stage([it for it in call.layers if it not in late], call.producer) for call in calls]
    stages = [stage for stage in stages if stage.layers]
    # One that this call passed by, such as an expert, follows the layer defined before it.
    place = 0
    for layer in layers:
        own = [index for index, stage in enumerate(stages) if layer in stage.layers]
        if layer.linears and not own:
            stages.insert(place, Stage([layer], is_late=layer in late or len(layer.modules) > 1))
        place = own[0] + 1 if own else min(place + 1, len(stages))
    return stages
