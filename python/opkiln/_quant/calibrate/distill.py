"""Trains the scales and the norms of a quantized model to give the float model's outputs.

The scales of a row share one factor. That is few enough numbers for a small set of examples, and
their gradients need no gradient of a weight, so the model stays packed.
"""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._base.progress import steps
from opkiln._quant.calibrate.examples import Example
from opkiln._quant.calibrate.layer import Layer, is_norm, replacing_forward
from opkiln._quant.calibrate.memory import backward
from opkiln._quant.calibrate.objective import Target
from opkiln._quant.functional import embedding, linear
from opkiln._quant.weight import row_blocks

_LEAST_STEPS = 16
_HELD_OUT_SHARE = 8
_RATE = 0.0004  # At 4 bits. It follows the size of the rounding error.


def distill(
    model: nn.Module,
    layers: list[Layer],
    lessons: list[tuple[Example, Target]],
    run: Callable[[Example], Any],
    generator: torch.Generator,
) -> None:
    """Changes nothing unless the loss falls, on examples held out if there are enough."""
    held_out = lessons[_HELD_OUT_SHARE - 1 :: _HELD_OUT_SHARE] or lessons
    taught = [it for index, it in enumerate(lessons, 1) if index % _HELD_OUT_SHARE]
    epochs = range(math.ceil(_LEAST_STEPS / len(taught)))
    order = [i for _ in epochs for i in torch.randperm(len(taught), generator=generator).tolist()]

    def held_out_loss() -> float:
        return sum(float(target.loss(example, run(example))) for example, target in held_out)

    tuned = [it for it in layers if it.linears and not it.is_tied_to_embedding]
    if not tuned:
        return
    device = tuned[0].weight.device
    gains = {it: torch.ones(it.weight.out_features, device=device) for it in tuned}
    norms: list[Any] = [module for module in model.modules() if is_norm(module)]
    weights = {norm: norm.weight for norm in norms}
    factors = {norm: torch.ones_like(norm.weight, dtype=torch.float32) for norm in norms}
    trained = [it.requires_grad_() for it in (*gains.values(), *factors.values())]
    bits = sum(layer.scheme.bits for layer in tuned) / len(tuned)
    rate = _RATE * min(2 ** (4 - bits), 3)
    optimizer = torch.optim.Adam(trained, rate, betas=(0.8, 0.95), eps=1e-12)

    def scale_norms() -> None:
        for norm, weight in weights.items():
            norm._parameters["weight"] = (weight.detach() * factors[norm]).to(weight.dtype)

    before = held_out_loss()
    with contextlib.ExitStack() as stack:
        for layer in layers:
            for module in layer.linears:
                forward = functools.partial(_scaled_forward, module, gains.get(layer))
                stack.enter_context(replacing_forward(module, forward))
        for norm, weight in weights.items():
            stack.callback(norm._parameters.__setitem__, "weight", weight)
        for step, index in enumerate(steps(order, "Distilling", "step")):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 4, 1 - step / len(order))
            example, target = taught[index]
            try:
                with torch.enable_grad():
                    scale_norms()
                    loss = target.loss(example, run(example))
                    optimizer.zero_grad()
                    backward(loss, trained)
            except RuntimeError as error:
                warnings.warn(f"calibration left out distillation: {error}", stacklevel=2)
                return
            optimizer.step()
        scale_norms()
        after = held_out_loss()
    logging.getLogger("opkiln").debug("distillation took the loss from %g to %g", before, after)
    if after < before:
        for layer, gain in gains.items():
            layer.scale_rows(gain)
        for norm, weight in weights.items():
            weight.data = (weight * factors[norm]).to(weight.dtype)


class _Product(torch.autograd.Function):
    """At hundreds of rows, a gradient through the unpacked weight is faster than the op's own."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, module: Any) -> torch.Tensor:
        context.weight = module.packed.weight()
        return linear(x, context.weight, None, module.activations)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        weight = context.weight
        parts = (
            gradient[..., rows].float()
            @ embedding(torch.arange(rows.start, rows.stop, device=weight.device), weight)
            for rows in row_blocks(*weight.shape)
        )
        return functools.reduce(torch.add, parts).to(gradient.dtype), None


def _scaled_forward(module: Any, gain: torch.Tensor | None, input: torch.Tensor) -> torch.Tensor:
    y = _Product.apply(input, module)
    y = y if gain is None else y * gain
    return (y if module.bias is None else y + module.bias).to(input.dtype)
