"""Measures by gradients which errors in a layer's output reach the model's outputs.

The Hessian of a layer's inputs lets its weight's columns make up for each other. This does so for
its rows, and for the columns of an embedding.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._base.progress import steps
from opkiln._quant.calibrate.examples import MODEL_ERRORS, Example
from opkiln._quant.calibrate.gptq import Solver
from opkiln._quant.calibrate.hessian import add_products, regularized
from opkiln._quant.calibrate.layer import Layer
from opkiln._quant.calibrate.memory import backward
from opkiln._quant.calibrate.objective import random_loss
from opkiln._quant.weight import TILE_ROWS, ceil_div, join_rows, row_blocks

_WIDEST_BAND = 1024
_MOST_POWER = 8  # Times the mean. A few rows can take nearly all of a gradient.
_SHRINKAGE = 0.04


class Fisher:
    """The second moments of the gradient at a layer's output, within bands of its features."""

    def __init__(self, layer: Layer) -> None:
        rows, columns = layer.weight.shape
        tiles = ceil_div(rows, TILE_ROWS * max(ceil_div(rows, _WIDEST_BAND), 1))
        self._band = tiles * TILE_ROWS if layer.linears else columns
        self._products: list[torch.Tensor] = []
        self._rows = 0.0  # Rows of unequal lengths count for fewer.

    def add(self, gradient: torch.Tensor) -> None:
        powers = gradient.square().sum(dim=1)
        if not (checks.all_finite(powers) and powers.any()):
            return
        kept = torch.minimum(powers, _MOST_POWER * powers.mean())
        kept /= kept.mean()
        scaled = gradient * (kept / powers).nan_to_num_(0, 0).sqrt_()[:, None]
        bands = scaled.split(self._band, dim=1)
        self._products = self._products or [it.new_zeros(it.shape[1], it.shape[1]) for it in bands]
        for total, band in zip(self._products, bands, strict=True):
            add_products(total, band)
        self._rows += float(len(kept) / kept.square().mean())

    def take_bands(self) -> list[tuple[slice, torch.Tensor]]:
        """Each band's features and positive definite matrix. There are none if no gradient came."""
        products, self._products = self._products, []
        bands = []
        for index, upper in enumerate(products):
            if not upper.any():
                upper.fill_diagonal_(1)
            features = slice(index * self._band, index * self._band + len(upper))
            bands.append((features, regularized(upper, self._rows, _SHRINKAGE, _SHRINKAGE)))
        return bands


def solve_embeddings(fishers: dict[Layer, Fisher]) -> None:
    """An embedding's columns are its outputs, so their Fisher information is its Hessian."""
    for layer in (it for it in fishers if not it.linears):
        for _, hessian in fishers[layer].take_bands():
            plain = layer.weight
            solver = Solver(hessian, hessian.new_ones(len(hessian)), plain.group_size)
            blocks = (layer.read(it).to(plain.device).float() for it in row_blocks(*plain.shape))
            parts = [solver.quantize(it, layer.scheme, plain.scales.dtype) for it in blocks]
            layer.hold(join_rows(parts))
            layer.notes.append("calibrated")


def measure_fishers(
    model: nn.Module,
    layers: list[Layer],
    examples: list[Example],
    run: Callable[[Example], Any],
    generator: torch.Generator,
) -> dict[Layer, Fisher]:
    fishers = {it: Fisher(it) for it in layers if not (it.is_of_experts or it.is_tied_to_embedding)}
    anchor = torch.ones((), requires_grad=True)  # Gives every layer's output a gradient.

    def watch(fisher: Fisher, _module: nn.Module, _args: Any, y: torch.Tensor) -> torch.Tensor:
        y = y * anchor
        if y.requires_grad and y.numel():
            y.register_hook(lambda gradient: fisher.add(example.rows_of(gradient)))
        return y

    with contextlib.ExitStack() as stack:
        for layer, fisher in fishers.items():
            for module in layer.modules:
                stack.enter_context(module.register_forward_hook(functools.partial(watch, fisher)))
        for example in steps(examples, "Measuring gradients", "example"):
            try:
                with torch.enable_grad():
                    loss = random_loss(model, example, run(example), generator)
                    if loss.requires_grad:
                        backward(loss, [anchor])
            except MODEL_ERRORS as error:
                run(example)  # It raises if the example is at fault.
                warnings.warn(f"calibration left out gradients: {error}", stacklevel=2)
                return {}
    return fishers
