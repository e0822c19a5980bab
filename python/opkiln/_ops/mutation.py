"""Keeps autograd honest about ops that write to an argument."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opkiln._ops import torch_internals
from opkiln._ops.autograd import redispatch, refuse_forward_mode
from opkiln._ops.declaration import Declaration
from opkiln._ops.shapes import tensor_inputs


def _forward(ctx: Any, name: str, compute: Callable[[Any], Any], *_inputs: Any) -> Any:
    ctx.name_of_op = name
    return compute(ctx)


def _backward(ctx: Any, *_grads: torch.Tensor) -> None:
    raise RuntimeError(
        f"{ctx.name_of_op} writes to an argument, so it has no gradient; "
        "detach its inputs or call it under torch.no_grad()"
    )


# Gives results a history that raises, so that no gradient is silently lost.
_without_gradient = torch_internals.kernel_function("WithoutGradient", _forward, _backward)


def register_mutation(op: Declaration, handle: torch.library.Library) -> None:
    overload = op.packet.default
    written = [index for index, arg in enumerate(op.inputs) if arg.role == "mutated"]
    record = functools.partial(_without_gradient, op.full_name)

    def bump_versions(keys: Any, *args: Any) -> Any:
        for index in written:
            if not args[index].is_inference():
                torch.autograd.graph.increment_version(args[index])
        return overload.redispatch(torch_internals.keys_after_version_counter(keys), *args)

    def record_history(keys: Any, *args: Any) -> Any:
        def compute(_ctx: Any) -> Any:
            with torch_internals.outer_levels_recording():
                return redispatch(overload, keys, args)

        refuse_forward_mode(op, args)
        if not (torch.is_grad_enabled() and torch_internals.any_requires_grad(*args)):
            return redispatch(overload, keys, args)
        tensors = [tensor for _, tensor in tensor_inputs(op, op.bind(args))]
        # One at a time, since a function that writes to a view may return nothing else.
        for tensor in (args[index] for index in written):
            record(_marking(tensor), tensor, *(other for other in tensors if other is not tensor))
        return record(compute, *tensors)

    handle.impl(op.name, bump_versions, "ADInplaceOrView", with_keyset=True)
    handle.impl(op.name, record_history, "Autograd", with_keyset=True)


def _marking(tensor: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    def mark(ctx: Any) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    return mark
