"""Samples the gradient at layers' outputs, whose square is on average their Fisher information."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from opkiln._quant.calibrate.examples import Example
from opkiln._quant.calibrate.layer import Layer
from opkiln._quant.calibrate.memory import backward
from opkiln._quant.calibrate.objective import random_loss

Recorder = Callable[[torch.Tensor], None]


@contextlib.contextmanager
def sampling_gradients(
    model: nn.Module,
    layers: Iterable[Layer],
    watch: Callable[..., Recorder],
    run: Callable[[Example], Any],
    generator: torch.Generator,
) -> Iterator[Callable[[Example], bool]]:
    """Gives a function that runs an example both ways, and says whether it had a gradient.

    ``watch(layer, module, args, kwargs, y)`` sees each call, and returns what takes its gradient.
    """
    anchor = torch.ones((), requires_grad=True)  # Gives every layer's output a gradient.

    def hook(layer: Layer, module: nn.Module, args: Any, kwargs: Any, y: Any) -> torch.Tensor:
        record = watch(layer, module, args, kwargs, y)
        y = y * anchor
        if y.requires_grad and y.numel():
            y.register_hook(record)
        return y

    def sample(example: Example) -> bool:
        with torch.enable_grad():
            loss = random_loss(model, example, run(example), generator)
            if loss.requires_grad:
                backward(loss, [anchor])
        return loss.requires_grad

    with contextlib.ExitStack() as stack:
        for layer in layers:
            for module in layer.modules:
                own = functools.partial(hook, layer)
                stack.enter_context(module.register_forward_hook(own, with_kwargs=True))
        yield sample
