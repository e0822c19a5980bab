"""Builds a transformers model from a checkpoint's contents, one layer at a time."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opkiln._checkpoints.config import make_generation_config
from opkiln._checkpoints.contents import Adapter, Aqlm, Contents, Dense, Layer, Packed, Stored
from opkiln._checkpoints.dense import Computed, choose_dtype, read_as
from opkiln._checkpoints.experts import gather_experts, is_beside_experts
from opkiln._checkpoints.install import (
    install_activation_scales,
    install_layers,
    is_activation_scales,
)
from opkiln._checkpoints.lora import apply_adapter
from opkiln._checkpoints.origin import record_origin
from opkiln._checkpoints.placing import place
from opkiln._checkpoints.skeleton import Skeleton
from opkiln._quant.adapted import attach_updates
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.calibrate.model import quantize_model
from opkiln._quant.convert import is_conv1d, is_matrix_layer, obstacle_to
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.experts import close_experts
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear, restore_float
from opkiln._quant.model import Report, plan_jobs
from opkiln._quant.rules import Policy, Scheme


def build(
    contents: Contents, dtype: torch.dtype | None, policy: Policy | None, merges: bool
) -> tuple[Any, Report | None]:
    skeleton = Skeleton(contents)
    gather_experts(contents, skeleton)
    generation = None
    if skeleton.model.can_generate():
        generation = make_generation_config(contents.generation, contents.config)
    dtype = dtype or contents.dtype or _default_dtype(contents, skeleton, policy)
    scales = {
        key: tensor
        for key, tensor in contents.dense.items()
        if contents.layers and is_activation_scales(key, skeleton.module_of(key))
    }
    tensors: dict[str, Stored] = {k: it for k, it in contents.dense.items() if k not in scales}
    tensors |= {f"{name}.weight": layer for name, layer in contents.layers.items()}

    model, weights = place(skeleton, tensors, dtype)
    for key, tensor in scales.items():
        install_activation_scales(model, skeleton.own_name(key), tensor, dtype)
    if generation is not None:
        model.generation_config = generation
    record_origin(model, contents)
    return model, _fill(model, weights, contents.path, contents.adapters, policy, merges)


def rebuild(model: Any, adapter: Adapter, policy: Policy | None) -> Report | None:
    """Gives a model on the CPU an adapter, as if both had been read from a checkpoint."""
    weights: dict[nn.Module, Stored] = {}
    shared: dict[Any, Any] = {}
    for layer in filter(is_matrix_layer, list(model.modules())):
        if isinstance(layer, AqlmLinear):
            weights[layer] = Aqlm(layer.codes, layer.codebooks, layer.scales)
        elif isinstance(layer, QuantizedLinear | QuantizedEmbedding):
            weight = shared.setdefault(layer.packed, layer.packed.weight())
            weights[layer] = Packed(weight, getattr(layer, "activations", "int8"))
            shape = weight.shape[::-1] if "_conv1d_class" in vars(layer) else weight.shape
            restore_float(layer, nn.Parameter(torch.zeros((), dtype=layer.dtype).expand(shape)))
        elif (values := layer._parameters.get("weight")) is not None:
            weights[layer] = shared.setdefault(values, Computed.of(values, adapter.shards.path))
    return _fill(model, weights, adapter.shards.path, [adapter], policy, merges=False)


def _fill(
    model: Any,
    weights: dict[nn.Module, Stored],
    path: Path,
    adapters: Sequence[Adapter],
    policy: Policy | None,
    merges: bool,
) -> Report | None:
    """Puts ``weights`` in place of the layers' placeholders."""
    updates = {}
    for adapter in adapters:  # Each must find the ones before it merged.
        updates = apply_adapter(adapter, model, weights, merges or adapter is not adapters[-1])
    install_layers(model, _quantized_layers(model, weights), path)
    report, complete = None, functools.partial(_fill_float_layers, model, weights)
    if policy is None:
        complete()
    else:
        readers = {module: it.read for module, it in weights.items() if not isinstance(it, Layer)}
        report = quantize_model(model, policy, readers.get, complete, may_smooth=not updates)
    close_experts(model)
    attach_updates(model, updates)
    return report


def _default_dtype(contents: Contents, skeleton: Skeleton, policy: Policy | None) -> torch.dtype:
    if contents.adapters and not contents.layers and policy is None:
        return torch.float32  # 16 bits would round much of an adapter's update away.
    jobs = [] if policy is None else plan_jobs(skeleton.model, policy, is_empty=True)
    leaving = {f"{n}.weight" for job in jobs if isinstance(job.plan, Scheme) for n in job.names}
    staying = {k: it for k, it in contents.dense.items() if skeleton.own_name(k) not in leaving}
    # These stay in float, and should not make the activations 16 bits.
    lesser = [staying.pop(key) for key in list(staying) if is_beside_experts(key, skeleton)]
    return choose_dtype(staying.values(), lesser)


def _quantized_layers(model: Any, weights: Mapping[nn.Module, Stored]) -> dict[str, Layer]:
    """Leaves out a layer with no quantized form, such as learned positions: it gets floats."""
    layers: dict[str, Layer] = {}
    for name, module in model.named_modules():
        stored = weights.get(module)
        is_new = isinstance(stored, Aqlm) and not isinstance(module, AqlmLinear)
        if isinstance(stored, Layer) and (is_new or not obstacle_to(module)):
            layers[name] = stored
    return layers


def _fill_float_layers(model: Any, weights: Mapping[nn.Module, Stored]) -> None:
    filled: dict[int, nn.Parameter] = {}
    for module in model.modules():
        stored = weights.get(module)
        if stored is None or isinstance(stored, Aqlm) or "weight" not in module._parameters:
            continue
        if id(stored) not in filled:
            filled[id(stored)] = nn.Parameter(_float_weight(stored, module, module.weight.dtype))
        module.weight = filled[id(stored)]


def _float_weight(stored: Packed | Dense, module: nn.Module, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(stored, Packed):
        values = read_as(stored, dtype)
        return module.stacked(values) if isinstance(module, ExpertLinear) else values
    values = stored.weight.dequantize().to(dtype)
    return values.T.contiguous() if is_conv1d(module) else values
