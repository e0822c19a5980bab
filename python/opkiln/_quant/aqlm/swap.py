"""Turns the ``aqlm`` package's layers into ours, without importing that package."""

import inspect
from typing import Any

import torch
from torch import nn

from opkiln._quant.aqlm.layer import AqlmLinear, check_layer
from opkiln._quant.layers import rebind_forward

# Where the package's layer keeps the kernels that it chose on its first call.
_CHOSEN_KERNELS = ("gemv_op", "gemm_op", "use_gemv_rule")


def swap_aqlm_(model: nn.Module) -> list[str]:
    """Makes each ``aqlm.QuantizedLinear`` in ``model`` an :class:`AqlmLinear`, in place.

    Parameters, hooks and ties stay as they are. If a layer is refused, none has changed.

    Returns:
        The names of the layers that changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers: dict[str, Any] = {
        name: module for name, module in model.named_modules() if _is_aqlm_layer(module)
    }
    restored = {}  # By parameter, which layers may share.
    for name, layer in layers.items():
        codes = layer.codes
        if _has_swapped_axes(layer):
            codes = restored[layer.codes] = codes.data.transpose(0, 1)
        try:
            check_layer(codes, layer.codebooks, layer.scales, layer.bias)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name or 'model'}: {error}") from None

    while restored:
        parameter, codes = restored.popitem()
        parameter.data = codes.contiguous()
    for layer in layers.values():
        layer.__class__ = AqlmLinear
        for attribute in _CHOSEN_KERNELS:
            vars(layer).pop(attribute, None)
        rebind_forward(layer)
    return list(layers)


def _is_aqlm_layer(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "QuantizedLinear" and kind.__module__.partition(".")[0] == "aqlm"


def _has_swapped_axes(layer: Any) -> bool:
    """A first call on the CPU leaves the codes of 8-bit codebooks as [K / g, N / o, C]."""
    codes: torch.Tensor = layer.codes
    rows = layer.out_features // layer.out_group_size
    columns = layer.in_features // layer.in_group_size
    if rows != columns:
        return codes.shape[:2] == (columns, rows)
    if getattr(layer, "gemv_op", None) is None or layer.codebook_size != 256:
        return False
    # Square codes look the same either way, and may have moved since, so ask which kernel ran.
    kernels = inspect.getclosurevars(layer.gemv_op.forward).nonlocals.values()
    ran_numba = any("numba" in getattr(kernel, "__name__", "") for kernel in kernels)
    return ran_numba or (layer.out_group_size > 1 and codes.is_cpu)
