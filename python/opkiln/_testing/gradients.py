"""Checks an op's backward ops against its forward one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opkiln._ops import native, registry
from opkiln._ops.autograd import is_differentiable
from opkiln._testing.call import REFERENCE, Call, Kernel, Results
from opkiln._testing.compare import errors_naming
from opkiln._testing.kernels import Inapplicable, Subject

# Rounding spoils a small step, and curvature or a kink a large one, so the best of them counts.
_STEPS = (2**-5, 2**-8, 2**-11, 2**-17)
_DIRECTIONS = 3
_DIFFERENCE_TOLERANCE = 0.02


def differentiable_inputs(call: Call) -> dict[str, int]:
    """For each tensor that takes a gradient, its name and its index in ``call.tensors``."""
    names, tensors, found = registry.differentiable_inputs(call.op), call.tensors, {}
    for index, (arg, tensor) in enumerate(tensors):
        if arg.name in names and tensor.is_floating_point():
            position = sum(other is arg for other, _ in tensors[:index])
            found[f"{arg.name}[{position}]" if arg.is_tensor_list else arg.name] = index
    return found


def requiring_grad(call: Call, values: dict[str, Any]) -> list[torch.Tensor]:
    """Turns on ``requires_grad`` for those of ``values``, and returns them."""
    tensors = Call(call.op, values).tensors
    return [tensors[index][1].requires_grad_() for index in differentiable_inputs(call).values()]


def noise(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Values that every float holds exactly. The caller's random stream is left alone."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-64, 65, tensor.shape, generator=generator) / 64).to(tensor)


def output_gradients(call: Call, results: Results) -> Results:
    """A gradient for each output that takes one."""
    return {
        arg.name: noise(results[arg.name], seed)
        for seed, arg in enumerate(call.op.outputs)
        if is_differentiable(arg) and results[arg.name].is_floating_point()
    }


def gradients_of(call: Call, function: Callable[..., Any], kernel: Kernel) -> Results | None:
    """None if autograd can't see through the function."""
    values = call.copies(kernel.device)
    names = differentiable_inputs(call)
    inputs = requiring_grad(call, values)
    with native.limited_to(kernel.isa), torch.enable_grad():
        results = call.apply(function, values)
        weights = {
            it: w for it, w in output_gradients(call, results).items() if results[it].requires_grad
        }
        if not weights:
            return None
        outputs = [results[name] for name in weights]
        found = torch.autograd.grad(outputs, inputs, [*weights.values()], materialize_grads=True)
    return {f"grad_{name}": gradient for name, gradient in zip(names, found, strict=True)}


def _slope(call: Call, index: int, direction: torch.Tensor, weights: Results, step: float) -> float:
    x = call.tensors[index][1]
    try:
        ahead, behind = (call.with_tensor(index, x + it * direction).run() for it in (step, -step))
    except RuntimeError:
        return torch.nan  # The step left the op's domain.
    if any(not ahead[it].shape == behind[it].shape == weights[it].shape for it in weights):
        return torch.nan
    rise = sum(((ahead[it].double() - behind[it]) * weights[it]).sum() for it in weights)
    return float(rise) / (2 * step)


def _check_by_differences(given: Call) -> None:
    call = given.cast(torch.float32).cast(torch.float64)
    gradients = gradients_of(call, call.op.packet.default, REFERENCE) or {}
    weights = output_gradients(call, call.run())
    for name, index in differentiable_inputs(call).items():
        x = call.tensors[index][1]
        size = float(x.abs().mean()) if x.any() else 1.0
        for seed in range(_DIRECTIONS):
            direction = noise(x, 100 + seed) * size
            terms = gradients[f"grad_{name}"].double() * direction
            claimed, allowed = float(terms.sum()), _DIFFERENCE_TOLERANCE * float(terms.norm())
            slopes = [*map(functools.partial(_slope, call, index, direction, weights), _STEPS)]
            if not any(abs(slope - claimed) <= allowed for slope in slopes):
                raise AssertionError(
                    f"along a random direction, grad_{name} gives a slope of {claimed:.5g}, but "
                    f"finite differences give {', '.join(f'{it:.5g}' for it in slopes)}; "
                    "if the op is not smooth here, pass a differentiable reference"
                )


def check_gradients(subject: Subject) -> str:
    call = subject.call
    names = differentiable_inputs(call)
    ours = gradients_of(call, call.op.packet.default, REFERENCE) if names else None
    if ours is None:
        raise Inapplicable("the op declares none")
    try:
        expected = subject.reference and gradients_of(call, subject.reference, REFERENCE)
    except RuntimeError:
        expected = None  # As when it goes through NumPy.
    if expected is None:
        _check_by_differences(call)
    else:
        subject.tolerance.check(ours, expected)
    for kernel in subject.kernels_for(call):
        with errors_naming(kernel):
            subject.tolerance.check(gradients_of(call, call.op.packet.default, kernel) or {}, ours)
    method = "finite differences" if expected is None else "the reference's"
    return f"{', '.join(names)}, against {method}"
