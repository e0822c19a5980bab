"""Well-known models' shapes with random weights, since speed doesn't depend on the values."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from opkiln._base.shapes import SHAPES
from opkiln._quant.convert import convert_layer, matrix_shape
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.experts import is_experts, matrix_names, open_experts
from opkiln._quant.layers import WeightStore
from opkiln._quant.levels import Levels
from opkiln._quant.weight import TILE_ROWS, PackedWeight, ceil_div, quantize_weight


def named_config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(SHAPES[name]))


def random_model(
    config: Any,
    bits: int = 4,
    group_size: int | None = 32,
    activations: str = "int8",
    symmetric: bool = True,
    device: torch.device | str = "cpu",
    levels: Levels | None = None,
) -> Any:
    """A model with every layer at one width. No float matrix is ever made."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    random = torch.Generator(device).manual_seed(0)
    plain = (it for it in model.modules() if isinstance(it, nn.Linear | nn.Embedding))
    layers: list[tuple[nn.Module, torch.Tensor]] = [(it, it.weight) for it in plain]
    stacks = [
        getattr(it, name) for it in model.modules() if is_experts(it) for name in matrix_names(it)
    ]
    _initialize_all_but(model, {id(it) for it in (*dict(layers).values(), *stacks)}, device)
    open_experts(model)
    layers += [(it, it.weight) for it in model.modules() if isinstance(it, ExpertLinear)]
    stores: dict[int, WeightStore] = {}
    for layer, weight in layers:
        if id(weight) not in stores:
            packed = _random_weight(
                matrix_shape(layer), random, bits, group_size, symmetric, levels
            )
            stores[id(weight)] = WeightStore(packed)
        convert_layer(layer, stores[id(weight)], activations)
    model.requires_grad_(False)
    return model.eval()


def _initialize_all_but(model: Any, matrices: set[int], device: torch.device | str) -> None:
    """Gives the norms, RoPE's frequencies and so on the values of a new model."""
    for module in model.modules():
        for name, held in (
            *module.named_parameters(recurse=False),
            *module.named_buffers("", False),
        ):
            if id(held) not in matrices:
                zeros = torch.zeros_like(held, device=device)
                setattr(
                    module, name, nn.Parameter(zeros) if isinstance(held, nn.Parameter) else zeros
                )
    model.initialize_weights()


def _random_weight(shape: tuple[int, ...], random: torch.Generator, *scheme: Any) -> PackedWeight:
    """Any bits are valid codes. Scales are shuffled, or a .pte would store equal ones once."""
    rows, columns = shape
    values = torch.randn(4 * TILE_ROWS, columns, generator=random, device=random.device)
    sample = quantize_weight(values / columns**0.5, *scheme)
    tiles = ceil_div(rows, TILE_ROWS)
    picks = torch.randint(4, (tiles,), generator=random, device=random.device)
    codes = sample.codes.new_empty(tiles, *sample.codes.shape[1:])
    codes.view(torch.int64).random_(-(2**63), None, generator=random)
    offsets = None if sample.offsets is None else sample.offsets[picks]
    return dataclasses.replace(
        sample, out_features=rows, codes=codes, scales=sample.scales[picks], offsets=offsets
    )
