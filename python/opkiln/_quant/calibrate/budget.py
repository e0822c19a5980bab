"""Chooses each layer's width to fill a size, where the bits do the most good."""

import dataclasses
import heapq
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opkiln._base.progress import steps
from opkiln._quant.calibrate.examples import Example
from opkiln._quant.calibrate.gradients import Recorder, sampling_gradients
from opkiln._quant.calibrate.layer import Layer
from opkiln._quant.calibrate.trace import input_of
from opkiln._quant.functional import embedding

LEAST_BITS, MOST_BITS = 2, 8
_HEADER_BYTES = 112  # For each tensor of a safetensors file.
_MOST_EXAMPLES = 12


def _bytes_per_bit(layer: Layer) -> int:
    return layer.weight.codes.nbytes // layer.weight.bits


def spare_bytes(model: nn.Module, free: list[Layer], size_mb: float) -> int:
    """What is left of the budget when the ``free`` layers are at their narrowest."""
    tensors = {*model.state_dict(keep_vars=True).values()}
    least = sum(it.nbytes for it in tensors if isinstance(it, torch.Tensor))
    least -= sum(_bytes_per_bit(it) * (it.weight.bits - LEAST_BITS) for it in free)
    if hasattr(model, "save_pretrained"):  # Its file is to fit too.
        least += _HEADER_BYTES * len(tensors)
    if least > size_mb * 1e6:
        raise ValueError(
            f"size_mb: nothing fits in {size_mb:g} MB; at {LEAST_BITS} bits this model takes "
            f"{-(-least // 1000) / 1000:g} MB"
        )
    return int(size_mb * 1e6) - least


def choose_widths(layers: list[Layer], sensitivities: dict[Layer, float], spare: int) -> None:
    """Each further bit goes where it removes the most error for its bytes, while it fits."""

    def offer(index: int, bits: int) -> tuple[float, int, int]:
        layer = layers[index]
        # A bit quarters a layer's squared error. Large errors also compound.
        gain = sensitivities[layer] * 4.0**-bits * (2 if bits == LEAST_BITS else 1)
        return -gain / max(_bytes_per_bit(layer), 1), bits, index

    widths = [LEAST_BITS] * len(layers)
    offers = sorted(offer(index, LEAST_BITS) for index in range(len(layers)))
    while offers:
        _, bits, index = heapq.heappop(offers)
        if (cost := _bytes_per_bit(layers[index])) <= spare:
            spare -= cost
            widths[index] = bits + 1
            if bits + 1 < MOST_BITS:
                heapq.heappush(offers, offer(index, bits + 1))
    for layer, bits in zip(layers, widths, strict=True):
        layer.scheme = dataclasses.replace(layer.scheme, bits=bits)
        layer.notes.append("width chosen for the size")


def measure_sensitivities(
    model: nn.Module,
    layers: list[Layer],
    examples: list[Example],
    run: Callable[[Example], Any],
    generator: torch.Generator,
) -> dict[Layer, float]:
    """How much the output suffers from each layer's rounding, by the Fisher information."""
    found = dict.fromkeys(layers, 0.0)
    noises = {layer: _row_noise(layer) for layer in layers}

    def watch(layer: Layer, module: nn.Module, args: Any, kwargs: Any, y: Any) -> Recorder:
        is_linear = module in layer.linears
        x = input_of(args, kwargs).detach()
        if layer.is_of_experts:  # Each pair of a token and an expert is a row.
            reach = _uncompensated_power(x.float().flatten(0, -2)).view(len(x), -1)
            reach = reach.expand(args[1].shape).flatten()
        elif is_linear:
            reach = _uncompensated_power(x.float().reshape(-1, x.shape[-1]))
        else:  # An embedding's scale, if it has one, magnifies its error too.
            reach = noises[layer][x.flatten()] * _gain(y, layer.weight, x)

        def record(gradient: torch.Tensor) -> None:
            squares = gradient.float().reshape(len(reach), -1).square()
            if layer.is_of_experts:
                squares *= noises[layer].view(-1, squares.shape[1])[args[1].flatten()]
            harm = squares @ noises[layer] if is_linear else squares.sum(dim=1)
            found[layer] += float(harm @ reach)

        return record

    chosen = examples[:: -(-len(examples) // _MOST_EXAMPLES)]
    with sampling_gradients(model, layers, watch, run, generator) as sample:
        for example in steps(chosen, "Measuring sensitivity", "example"):
            if not sample(example):
                raise ValueError("size_mb needs a model whose outputs have gradients")
    return found


def _gain(y: torch.Tensor, weight: Any, ids: torch.Tensor) -> torch.Tensor:
    plain = embedding(ids, weight).square().sum()
    return (y.detach().float().square().sum() / plain).nan_to_num(1, 1, 1)


def _row_noise(layer: Layer) -> torch.Tensor:
    """Each row's mean squared step, which its rounding error is in proportion to."""
    weight = layer.weight
    squares = weight.scales.float().square().mean(dim=1).flatten()[: weight.out_features]
    return squares * 4.0**weight.bits


def _uncompensated_power(x: torch.Tensor) -> torch.Tensor:
    """Each row's squared length, less what compensation takes care of: its strongest directions."""
    rank = min(x.shape) // 16
    if rank == 0:
        return x.square().sum(dim=1)
    basis = x[:: len(x) // rank][:rank].T
    for _ in range(2):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    return (x - x @ basis @ basis.T).square().sum(dim=1)
