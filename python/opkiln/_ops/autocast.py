"""``torch.autocast`` for any declared op, from the dtypes that its inputs may have.

An input declared ``autocast()`` goes to the lower precision. Any other is cast only if the op would
refuse it, as it may once autocast has lowered what an earlier op gave.
"""

import functools
from typing import Any

import torch

from opkiln._ops import torch_internals
from opkiln._ops.declaration import Argument, Declaration, dtype_name, map_tensors, tensors_in

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS"}
_CAST = (torch.float32, torch.float16, torch.bfloat16)  # Autocast leaves float64 alone.


def register_autocast(op: Declaration, handle: torch.library.Library) -> None:
    groups: dict[str, list[Argument]] = {}  # Inputs that share a dtype, by the name of the first.
    by_name = {arg.name: arg for arg in op.inputs}
    for arg in op.inputs:
        first = arg
        while first.dtype_source is not None:
            first = by_name[first.dtype_source]
        groups.setdefault(first.name, []).append(arg)
    tied = [group for group in groups.values() if any(arg.is_tensor for arg in group)]
    for device, key in _KEYS.items():
        handle.impl(op.name, functools.partial(_run, op, tied, device), key)


def _run(op: Declaration, groups: list[list[Argument]], device: str, *args: Any) -> Any:
    values = op.bind(args)
    lower = torch.get_autocast_dtype(device)
    with torch_internals.without_autocast(device, _KEYS[device]):
        for group in groups:
            dtype = _choose_dtype(group, values, lower)
            for arg in group if dtype is not None else ():
                if arg.role == "input" and arg.is_tensor:
                    values[arg.name] = map_tensors(values[arg.name], lambda it: it.to(dtype))  # noqa: B023
        return op.packet.default(*values.values())


def _choose_dtype(
    group: list[Argument], values: dict[str, Any], lower: torch.dtype
) -> torch.dtype | None:
    """None where there is nothing to cast."""
    first = group[0]
    found = {it.dtype for arg in group if arg.is_tensor for it in tensors_in(values[arg.name])}
    if not found or not found.issubset(_CAST):
        return None
    if not first.is_tensor:
        return values[first.name]
    for arg in group:
        if arg.role == "mutated":  # A write to a cast copy would be lost.
            return values[arg.name].dtype
    choices = [functools.reduce(torch.promote_types, found), torch.float32]
    if any(arg.autocast for arg in group):
        choices.insert(0, lower)
    return next((dtype for dtype in choices if dtype_name(dtype) in first.dtypes), None)
