"""Autograd for any declared op, from the names of its backward ops' arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opkiln._ops import torch_internals
from opkiln._ops.declaration import Argument, Declaration, as_outputs, tensors_in
from opkiln._ops.shapes import Sizes, tensor_inputs

_GRAD = "grad_"


def is_differentiable(arg: Argument) -> bool:
    is_float = arg.dtype_source is not None or any("float" in name for name in arg.dtypes)
    return is_float and not arg.constant


def refuse_forward_mode(op: Declaration, args: Sequence[Any]) -> None:
    """Raises if an input has a tangent that a result would need. Autograd would just drop it."""
    if not torch_internals.may_be_transformed():
        return
    if not any(map(is_differentiable, op.outputs + op.mutated)):
        return
    for arg, tensor in tensor_inputs(op, op.bind(args)):
        if not arg.constant and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"{op.full_name} has no forward-mode derivative for {arg.name}; use reverse mode "
                "(backward, torch.func.grad, vjp or jacrev), or detach it"
            )


def redispatch(overload: Any, keys: Any, args: Sequence[Any], **outs: Any) -> Any:
    """Goes on from an autograd kernel to the next one."""
    guard = torch_internals.below_autograd()
    try:
        return overload.redispatch(torch_internals.keys_after_autograd(keys), *args, **outs)
    finally:
        del guard


def autograd_kernel(op: Declaration, backward_ops: list[Declaration]) -> Callable[..., Any]:
    overload, gradients = op.packet.default, _Gradients(op, backward_ops)

    # The tensors are passed again, one by one, since autograd doesn't look inside containers.
    def forward(ctx: Any, call: tuple[Any, ...], *_tensors: torch.Tensor) -> Any:
        keys, args, values = call
        with torch_internals.outer_levels_recording():
            result = redispatch(overload, keys, args)
        gradients.save(ctx, values, result)
        return result

    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients.backward(ctx, ctx.needs_input_grad[1:], grads)

    record = torch_internals.kernel_function(f"{op.library}_{op.name}", forward, backward)

    def kernel(keys: Any, *args: Any) -> Any:
        refuse_forward_mode(op, args)
        if not (torch.is_grad_enabled() and torch_internals.any_requires_grad(*args)):
            return redispatch(overload, keys, args)
        values = op.bind(args)
        tensors = (tensor for _, tensor in tensor_inputs(op, values))
        return record((keys, args, values), *tensors)

    return kernel


class _Gradients:
    def __init__(self, op: Declaration, backward_ops: list[Declaration]) -> None:
        self._op = op
        self._backward_ops = backward_ops
        self._wanted = {arg.name for backward in backward_ops for arg in backward.inputs}
        self._tensor_args = {arg.name: arg for arg in op.args if arg.is_tensor}

    def save(self, ctx: Any, values: dict[str, Any], result: Any) -> None:
        """Keeps only what the backward ops name, so other inputs can be freed."""
        op = self._op
        outputs = dict(zip((arg.name for arg in op.outputs), as_outputs(result), strict=True))
        known = Sizes(op, values).names | values | outputs
        kept = {name: value for name, value in known.items() if name in self._wanted}
        saved = [(name, it) for name in self._tensor_args for it in tensors_in(kept.get(name))]
        ctx.save_for_backward(*(tensor for _, tensor in saved))
        ctx.saved_names = [name for name, _ in saved]
        ctx.scalars = {name: value for name, value in kept.items() if name not in ctx.saved_names}
        ctx.inputs = [(arg, it.shape, it.dtype) for arg, it in tensor_inputs(op, values)]
        ctx.mark_non_differentiable(*(outputs[arg.name] for arg in op.outputs if arg.constant))
        # Or autograd fills a gradient with zeros for each constant output, such as an argmax.
        ctx.set_materialize_grads(sum(not arg.constant for arg in op.outputs) > 1)

    def backward(
        self, ctx: Any, needs_grad: Sequence[bool], grads: Sequence[Any]
    ) -> list[torch.Tensor | None]:
        """A gradient, or None, for each tensor among the inputs."""
        op = self._op
        given = [(arg, needs) for (arg, *_), needs in zip(ctx.inputs, needs_grad, strict=True)]
        if all(grad is None for grad in grads):
            return [None] * len(given)
        needed = {arg.name for arg, needs in given if needs and not arg.constant}
        known = self._restore(ctx)
        known |= {_GRAD + arg.name: grad for arg, grad in zip(op.outputs, grads, strict=True)}

        found: dict[str, torch.Tensor] = {}
        for backward in self._backward_ops:
            names = [arg.name.removeprefix(_GRAD) for arg in backward.outputs]
            if needed.intersection(names):
                result = backward.packet.default(*(known[arg.name] for arg in backward.inputs))
                found |= zip(names, as_outputs(result), strict=True)
        for arg, shape, dtype in ctx.inputs:
            if arg.added_to is not None and arg.name in needed:
                grad = known[_GRAD + arg.added_to]
                wide = grad.to(torch.promote_types(grad.dtype, dtype))
                found[arg.name] = wide.sum_to_size(shape).to(dtype)
        if missing := needed - found.keys():
            raise RuntimeError(
                f"{op.full_name} has no gradient for {', '.join(sorted(missing))}; detach it first"
            )
        parts = {name: iter(self._split(ctx, name, found[name])) for name in needed}
        return [next(parts[arg.name]) if arg.name in needed else None for arg, _ in given]

    def _restore(self, ctx: Any) -> dict[str, Any]:
        known = dict(ctx.scalars)
        for name, tensor in zip(ctx.saved_names, ctx.saved_tensors, strict=True):
            if self._tensor_args[name].is_tensor_list:
                known.setdefault(name, []).append(tensor)
            else:
                known[name] = tensor
        return known

    def _split(self, ctx: Any, name: str, grad: torch.Tensor) -> Sequence[torch.Tensor]:
        """A list's gradients come concatenated along its ``*`` size, or else stacked."""
        arg = self._tensor_args[name]
        if not arg.is_tensor_list:
            return [grad]
        shapes = [shape for owner, shape, _ in ctx.inputs if owner is arg]
        for dim, rule in zip(arg.dims, arg.sizes, strict=True):
            if rule.is_sum:
                return grad.split([shape[dim] for shape in shapes], dim)
        return grad.unbind()
