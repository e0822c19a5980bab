"""The ``.out`` overload in PyTorch. It exists for export, so a copy costs nobody."""

import functools
from typing import Any

import torch

from opkiln._ops import torch_internals
from opkiln._ops.autograd import redispatch, refuse_forward_mode
from opkiln._ops.declaration import Declaration, as_outputs, as_result


def register_out_variant(op: Declaration, handle: torch.library.Library) -> None:
    name = f"{op.name}.out"
    handle.impl(name, functools.partial(_run, op), "CompositeExplicitAutograd")
    handle.impl(name, functools.partial(_refuse_gradients, op), "Autograd", with_keyset=True)


def _refuse_gradients(op: Declaration, keys: Any, *args: Any, **outs: torch.Tensor) -> Any:
    refuse_forward_mode(op, args)
    if torch.is_grad_enabled() and torch_internals.any_requires_grad(*args, *outs.values()):
        raise RuntimeError(
            f"{op.full_name} has no gradient with out=, but an argument requires one; "
            "call it without out=, or under torch.no_grad()"
        )
    return redispatch(op.packet.out, keys, args, **outs)


def _run(op: Declaration, *args: Any, **outs: torch.Tensor) -> Any:
    results = as_outputs(op.packet.default(*args))
    names = ["out"] if len(results) == 1 else [arg.name for arg in op.outputs]
    for name, result in zip(names, results, strict=True):
        if (outs[name].dtype, outs[name].device) != (result.dtype, result.device):
            raise RuntimeError(
                f"{op.full_name}: {name} must be {result.dtype} on {result.device}, "
                f"got {outs[name].dtype} on {outs[name].device}"
            )
    for name, result in zip(names, results, strict=True):
        if outs[name].shape != result.shape:
            outs[name].resize_(result.shape)
        outs[name].copy_(result)
    return as_result([outs[name] for name in names])
