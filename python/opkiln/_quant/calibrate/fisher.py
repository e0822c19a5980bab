"""Measures by gradients which errors in a layer's output reach the model's outputs.

The Hessian of a layer's inputs lets its weight's columns make up for each other. This does so for
its rows, and for the columns of an embedding.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._base.progress import steps
from opkiln._quant.calibrate.drift import first_half
from opkiln._quant.calibrate.examples import MODEL_ERRORS, Example
from opkiln._quant.calibrate.gptq import solve_alone
from opkiln._quant.calibrate.gradients import Recorder, sampling_gradients
from opkiln._quant.calibrate.hessian import add_products, best_shrinkage, regularized
from opkiln._quant.calibrate.layer import Layer
from opkiln._quant.weight import TILE_ROWS, ceil_div

_WIDEST_BAND = 1024
_MOST_POWER = 8  # Times the mean. A few rows can take nearly all of a gradient.
_SHRINKAGE = 0.04
_LEAST_ROWS = 0.1
# Of the mean feature's power. One that the examples saturate must not take all the others' errors.
_LEAST_SHARE = 0.01


class Fisher:
    """The second moments of the gradient at a layer's output, within bands of its features."""

    def __init__(self, layer: Layer) -> None:
        rows, columns = layer.weight.shape
        tiles = ceil_div(rows, TILE_ROWS * max(ceil_div(rows, _WIDEST_BAND), 1))
        self._band = tiles * TILE_ROWS if layer.linears else columns
        # Of two halves of the examples, so that each can validate the other.
        self._products: list[torch.Tensor] = []
        self._rows = [0.0, 0.0]  # Rows of unequal lengths count for fewer.

    def add(self, gradient: torch.Tensor, first_half: int) -> None:
        powers = gradient.square().sum(dim=1)
        if not (checks.all_finite(powers) and powers.any()):
            return
        kept = torch.minimum(powers, _MOST_POWER * powers.mean())
        kept /= kept.mean()
        scaled = gradient * (kept / powers).nan_to_num_(0, 0).sqrt_()[:, None]
        bands = scaled.split(self._band, dim=1)
        if not self._products:
            self._products = [it.new_zeros(2, it.shape[1], it.shape[1]) for it in bands]
        for half, rows in enumerate((slice(first_half), slice(first_half, None))):
            for halves, band in zip(self._products, bands, strict=True):
                add_products(halves[half], band[rows])
            self._rows[half] += float(kept[rows].sum() / kept.square().mean())

    def take_bands(self) -> list[tuple[slice, torch.Tensor]]:
        """Each band's features and positive definite matrix. There are none if no gradient came."""
        products, self._products = self._products, []
        return [
            (slice(index * self._band, index * self._band + halves.shape[1]), self._joined(*halves))
            for index, halves in enumerate(products)
        ]

    def _joined(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if min(self._rows) < _LEAST_ROWS:
            return first.zero_().fill_diagonal_(1)
        for diagonal in (first.diagonal(), second.diagonal()):
            diagonal += _LEAST_SHARE * diagonal.mean()
        held_out = regularized(second.clone(), self._rows[1], _SHRINKAGE, _SHRINKAGE)
        more = best_shrinkage(first, self._rows[0], torch.linalg.cholesky(held_out, upper=True))
        shrinkage = _SHRINKAGE + more * self._rows[0] / sum(self._rows)
        return regularized(first + second, sum(self._rows), shrinkage, shrinkage)


def solve_embeddings(fishers: dict[Layer, Fisher]) -> None:
    """An embedding's columns are its outputs, so their Fisher information is its Hessian."""
    for layer in (it for it in fishers if not it.linears):
        for _, hessian in fishers[layer].take_bands():
            layer.hold(solve_alone(layer.read, hessian, layer.scheme, layer.weight))
            layer.notes.append("calibrated")


def measure_fishers(
    model: nn.Module,
    layers: list[Layer],
    examples: list[Example],
    run: Callable[[Example], Any],
    generator: torch.Generator,
) -> dict[Layer, Fisher]:
    fishers = {it: Fisher(it) for it in layers if not (it.is_of_experts or it.is_tied_to_embedding)}

    def watch(layer: Layer, *_call: Any) -> Recorder:
        def record(gradient: torch.Tensor) -> None:
            rows = examples[index].rows_of(gradient)
            fishers[layer].add(rows, first_half(index, len(examples), len(rows)))

        return record

    with sampling_gradients(model, fishers, watch, run, generator) as sample:
        for index in steps(range(len(examples)), "Measuring gradients", "example"):
            try:
                sample(examples[index])
            except MODEL_ERRORS as error:
                run(examples[index])  # It raises if the example is at fault.
                warnings.warn(f"calibration left out gradients: {error}", stacklevel=2)
                return {}
    return fishers
