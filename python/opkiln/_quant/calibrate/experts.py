"""Calibrates each expert of a mixture on the tokens that were routed to it."""

from typing import Any

import torch

from opkiln._quant.calibrate.examples import Example
from opkiln._quant.calibrate.gptq import solve_alone
from opkiln._quant.calibrate.hessian import Moments
from opkiln._quant.calibrate.layer import Layer
from opkiln._quant.weight import join_rows

# An example, the layer's input, and each token's experts.
Routed = tuple[Example, torch.Tensor, torch.Tensor]


def _rows_for(expert: int, example: Example, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    picked = chosen == expert
    mask = example.kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.numel() == len(x):
        picked &= mask.to(x.device).reshape(-1, 1) != 0
    return x[picked if x.dim() == 3 else picked.any(dim=1)].float()


def solve_experts(layer: Layer, inputs: list[Routed], shrinkage: float, damping: float) -> None:
    """One expert's moments and float weight are in memory at a time."""
    module: Any = layer.modules[0]
    parts, unused = [], 0
    for expert in range(module.count):
        plain, moments = module.weight_of(expert), Moments(layer.name)
        if inputs:
            moments.add(torch.cat([_rows_for(expert, *routed) for routed in inputs]))
        if moments.rows == 0:
            parts.append(plain)
            unused += 1
            continue
        hessian = moments.take_hessian(shrinkage, damping)
        w = layer.read(slice(expert * plain.out_features, (expert + 1) * plain.out_features))
        parts.append(solve_alone(w.__getitem__, hessian, layer.scheme, plain))
    layer.hold(join_rows(parts))
    rest = f" but for {unused} of {module.count} experts, which no example reached"
    layer.notes.append("calibrated" + (rest if unused else ""))
