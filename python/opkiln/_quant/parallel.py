"""Splits a model's linear layers between the processes of ``torch.distributed``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from opkiln._quant.layers import QuantizedLinear, WeightStore
from opkiln._quant.rules import matches
from opkiln._quant.weight import TILE_COLUMNS, TILE_ROWS

# transformers' names for the dimension of the weight that is split, and for whether the layer
# meets layers that are not: then it gathers its output, or picks its part of the input.
_STYLES = {
    "colwise": (0, False),
    "colwise_gather_output": (0, True),
    "rowwise": (1, False),
    "rowwise_split_input": (1, True),
}
# These leave the result as it is when every process runs the whole layer.
_MAY_STAY_WHOLE = (
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "replicated_with_grad_allreduce",
)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, part: torch.Tensor, adds: bool, group: Any) -> torch.Tensor:
        if adds:
            total = part.to(torch.float32, copy=True)
            dist.all_reduce(total, group=group)
            return total.to(part.dtype)
        parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, part.contiguous(), group=group)
        return torch.cat(parts, dim=-1)

    @staticmethod
    def backward(_ctx: Any, *_grads: torch.Tensor) -> None:
        raise RuntimeError("a model that tensor_parallel_ has split gives no gradients")


def _split(layer: Any, style: str, group: Any) -> None:
    dim, meets_whole = _STYLES[style]
    rank = dist.get_rank(group)
    length = layer.weight.shape[dim] // dist.get_world_size(group)
    own = slice(rank * length, (rank + 1) * length)
    inputs: Any = own if dim == 1 and meets_whole else None
    gathers_input = False
    if isinstance(layer, QuantizedLinear):
        weight = layer.packed.weight()
        if dim == 1 and weight.permutation is not None:
            # A run of stored columns multiplies inputs from every process.
            inputs, gathers_input = weight.permutation[own].long(), not meets_whole
            weight = dataclasses.replace(weight, permutation=None)
        layer.packed = WeightStore(weight.narrow(dim, own.start, length))
    else:
        layer.weight = nn.Parameter(layer.weight.detach().narrow(dim, own.start, length).clone())
    layer.out_features, layer.in_features = layer.weight.shape
    if layer.bias is not None and dim == 0:
        layer.bias = nn.Parameter(layer.bias.detach()[own].clone())
    elif rank != 0:
        layer.bias = None
    layer._holds_one_shard = True

    def pick_inputs(_layer: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        whole = _Combine.apply(*arguments, False, group) if gathers_input else arguments[0]
        return whole[..., inputs]

    if inputs is not None:
        layer.register_forward_pre_hook(pick_inputs)
    if dim == 1 or meets_whole:
        layer.register_forward_hook(lambda _layer, _x, y: _Combine.apply(y, dim == 1, group))


def _obstacle(layer: Any, style: str, processes: int) -> str | None:
    if style not in _STYLES:
        return f"its style is {style!r}, and opkiln knows {', '.join(_STYLES)}"
    if type(layer) not in (nn.Linear, QuantizedLinear):
        return f"it is a {type(layer).__name__}"
    dim = _STYLES[style][0]
    unit = (TILE_ROWS, TILE_COLUMNS)[dim] if isinstance(layer, QuantizedLinear) else 1
    if (size := layer.weight.shape[dim]) % (processes * unit) != 0:
        return f"its {size} {('rows', 'columns')[dim]} are no multiple of {processes} x {unit}"
    return None


def _own_plan(model: Any, processes: int) -> dict[str, str]:
    plan = dict(getattr(model, "tp_plan", None) or {})
    if not plan:
        raise ValueError(f"plan must be given: {type(model).__name__} has no tp_plan of its own")
    config = model.config.get_text_config()
    if any(matches(pattern, "q_proj") and style == "colwise" for pattern, style in plan.items()):
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(config, key, None) or 0) % processes != 0:
                raise ValueError(
                    f"{key} is {heads}, which {processes} processes can't share evenly"
                )
    return plan


def tensor_parallel_(
    model: nn.Module, plan: Mapping[str, str] | None = None, group: Any = None
) -> list[str]:
    """Leaves this process only its share of each planned layer. For inference.

    Every process of ``group`` calls it on the same model, then runs the model on the same input
    and gets the whole output. If a layer is refused, none has changed.

    Args:
        plan: maps patterns, as in the rules of :func:`quantize_`, to transformers' styles:
            ``"colwise"`` splits the outputs and ``"rowwise"`` the inputs, and they come in pairs;
            ``"colwise_gather_output"`` and ``"rowwise_split_input"`` stand alone. By default, a
            transformers model's own ``tp_plan``.
        group: by default, all processes.

    Returns:
        The names of the layers that were split.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("tensor_parallel_ needs torch.distributed.init_process_group() first")
    processes = dist.get_world_size(group)
    modules = dict(model.named_modules())
    if any(hasattr(module, "_holds_one_shard") for module in modules.values()):
        raise ValueError("model is already split")
    for pattern in plan or ():
        if not any(matches(name, pattern) for name in modules):
            raise ValueError(f"plan: {pattern!r} matches no layer of the model")
    styles = _own_plan(model, processes) if plan is None else plan
    chosen = {}
    for name, layer in modules.items():
        style = next((style for pattern, style in styles.items() if matches(name, pattern)), None)
        if style is None:
            continue
        if (obstacle := _obstacle(layer, style, processes)) is None:
            chosen[name] = style
        elif plan is not None or style not in _MAY_STAY_WHOLE:
            raise ValueError(f"{name} can't be split: {obstacle}")
    for name, style in chosen.items():
        _split(modules[name], style, group)
    return list(chosen)
