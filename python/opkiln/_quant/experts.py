"""transformers' stacked experts, which hold each matrix as one parameter of three dimensions.

Opened, each of those is a layer, which is planned, loaded and quantized like any other. Closing
puts back the parameters of the layers that are still in float.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from opkiln._base import checks
from opkiln._quant.expert_linear import ExpertLinear, float_product
from opkiln._quant.layers import rebind_forward
from opkiln._quant.weight import TILE_ROWS


def is_experts(module: nn.Module | None) -> bool:
    """Whether this follows transformers' interface for experts, whatever its model."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def matrix_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


class QuantizedExperts(nn.Module):
    """Mixed into the model's own class, whose gate it keeps."""

    _float_class: type[nn.Module]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        own: Any = self
        first, second = matrix_names(self)
        x = self._multiply(first, hidden_states, top_k_index).flatten(0, 1)
        x = own._apply_gate(x) if first == "gate_up_proj" else own.act_fn(x)
        outputs = self._multiply(second, x.unflatten(0, top_k_index.shape), top_k_index)
        return (outputs * top_k_weights.float().unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _multiply(self, name: str, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        held, bias = getattr(self, name), self._parameters.get(f"{name}_bias")
        if isinstance(held, nn.Module):
            return held(x, experts.long(), bias)
        return float_product(held.mT if self.is_transposed else held, x, experts, bias)


@functools.cache
def _quantized_class(kind: Any) -> Any:
    def reduce(experts: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return blank_experts, (kind,), experts.__getstate__()

    members = {"_float_class": kind, "__reduce_ex__": reduce, "__module__": "opkiln"}
    return type(f"Quantized{kind.__name__}", (QuantizedExperts, kind), members)


def blank_experts(kind: Any) -> nn.Module:
    """Starts the unpickling of quantized experts, whose class has no name to import."""
    return object.__new__(_quantized_class(kind))


def obstacle_to_experts(experts: Any) -> str | None:
    """Why these experts can't be opened, if they can't."""
    kind = getattr(experts, "_float_class", type(experts))
    is_patched = "forward" in vars(experts) and not hasattr(experts, "_hf_hook")
    is_standard = kind.__module__.startswith("transformers.models.") and not is_patched
    if not is_standard or getattr(experts, "has_post_expert_norm", False):
        return "its experts have a forward of their own"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are split between processes"
    for weight in (getattr(experts, name, None) for name in matrix_names(experts)):
        if isinstance(weight, ExpertLinear):
            continue
        if type(weight) is not nn.Parameter or weight.dim() != 3:
            return "its weight is computed, lazy or a tensor subclass"
        if weight.dtype not in checks.FLOATS:
            return f"the kernels don't take {weight.dtype}"
        if (rows := weight.shape[2 if experts.is_transposed else 1]) % TILE_ROWS != 0:
            return f"each expert's {rows} rows are no multiple of {TILE_ROWS}"
    return None


def open_experts(model: nn.Module) -> None:
    experts: Any
    for experts in list(filter(is_experts, model.modules())):
        if obstacle_to_experts(experts):
            continue
        for name in matrix_names(experts):
            if name in experts._parameters:
                layer = ExpertLinear(experts._parameters.pop(name), experts.is_transposed)
                experts.add_module(name, layer.train(experts.training))
        if not isinstance(experts, QuantizedExperts):
            experts.__class__ = _quantized_class(experts.__class__)
            rebind_forward(experts)


def close_experts(model: nn.Module) -> None:
    for experts in [it for it in model.modules() if isinstance(it, QuantizedExperts)]:
        for name, layer in list(experts.named_children()):
            if type(layer) is ExpertLinear:
                delattr(experts, name)
                experts.register_parameter(name, layer.weight)
        if all(name in experts._parameters for name in matrix_names(experts)):
            experts.__class__ = experts._float_class  # type: ignore[assignment]
            rebind_forward(experts)


@contextlib.contextmanager
def opened_experts(model: nn.Module) -> Iterator[None]:
    open_experts(model)
    try:
        yield
    finally:
        close_experts(model)


def parameter_name(key: str, module: nn.Module | None) -> str:
    """transformers' name for the tensor ``key`` of ``module``, which may be of opened experts."""
    return key.removesuffix(".weight") if isinstance(module, ExpertLinear) else key


def routers_in(block: nn.Module) -> list[nn.Module]:
    """The layers beside experts that choose among them, or weigh a shared one."""
    children: list[Any] = list(block.children())
    counts = [getattr(it, "num_experts", None) for it in children if is_experts(it)]
    children += [it.proj for it in children if hasattr(it, "per_expert_scale")]  # Gemma 4's.
    weights = ((it, it._parameters.get("weight")) for it in children if counts)
    return [it for it, w in weights if w is not None and w.dim() == 2 and len(w) in (1, *counts)]


blank_experts.__module__ = "opkiln._modules"  # Pickles name it by this path, which never moves.
