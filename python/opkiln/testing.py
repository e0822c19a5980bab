"""Tests for any op that opkiln has loaded: your own, or a built-in one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from opkiln._ops import registry, torch_internals
from opkiln._testing import gradients, graphs, kernels, transforms
from opkiln._testing.call import Call, is_present, kernels_on
from opkiln._testing.compare import Tolerance

__all__ = ["check_op"]

_CHECKS: dict[str, Callable[[kernels.Subject], str]] = {
    "reference": kernels.check_reference,
    "kernels": kernels.check_kernels,
    "dtypes": kernels.check_dtypes,
    "strides": kernels.check_strides,
    "empty": kernels.check_empty,
    "repeatable": kernels.check_repeatable,
    "gradients": gradients.check_gradients,
    "vmap": transforms.check_vmap,
    "func_grad": transforms.check_func_grad,
    "forward_mode": transforms.check_forward_mode,
    "autocast": transforms.check_autocast,
    "opcheck": graphs.check_opcheck,
    "compile": graphs.check_compile,
    "executorch": graphs.check_executorch,
}


def check_op(
    op: Any,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    skip: Collection[str] = (),
) -> dict[str, str]:
    """Tests an op from one example call, on each of its kernels that this machine can run.

    Raises one AssertionError that lists each failed check. Otherwise it returns, for each check,
    "passed: ..." or "skipped: ...". The checks are named reference, kernels, dtypes, strides,
    empty, repeatable, gradients, vmap, func_grad, forward_mode, autocast, opcheck, compile and
    executorch. A device or instruction set that this machine lacks is listed as skipped. ``args``
    are left unchanged.

    Args:
        op: such as ``torch.ops.my_ops.scale``.
        args: the call's positional arguments, on any device.
        kwargs: its keyword arguments.
        reference: the same op in PyTorch. It gets every argument, in order and on the CPU.
        rtol: raises the relative tolerance, which is otherwise set by each result's dtype.
        atol: the absolute tolerance; by default, twice ``rtol`` of the result's median magnitude.
        skip: the names of checks to leave out.
    """
    overload = getattr(op, "default", op)
    if not torch_internals.is_overload(overload):
        raise TypeError(f"op must be one of torch.ops, as in torch.ops.my_ops.scale; got {op!r}")
    declaration = registry.find(overload.name().partition(".")[0])
    if isinstance(skip, str) or not set(skip) <= _CHECKS.keys():
        raise ValueError(f"skip must be a list of some of {list(_CHECKS)}, got {skip!r}")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function, got {type(reference).__name__}")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"{name} must be a number from 0, got {value!r}")

    call = Call.of(declaration, [args] if isinstance(args, torch.Tensor) else args, kwargs or {})
    call.run()  # If the op refuses the example, its own error says it best.
    present = [it for device in declaration.devices for it in kernels_on(declaration, device)]
    subject = kernels.Subject(call, present, Tolerance(rtol, atol), reference)
    report, errors = {}, {}
    for name, check in _CHECKS.items():
        try:
            report[name] = "skipped: as asked" if name in skip else f"passed: {check(subject)}"
        except kernels.Inapplicable as reason:
            report[name] = f"skipped: {reason}"
        except Exception as error:
            errors[name] = error
    if errors:
        lines = "".join(f"\n- {name}: {_describe(error)}" for name, error in errors.items())
        message = f"{declaration.full_name}({call}) failed these checks:{lines}"
        raise AssertionError(message) from next(iter(errors.values()))
    absent = [device for device in declaration.devices if not is_present(device)]
    report |= dict.fromkeys(
        declaration.absent_cpu_kernels, "skipped: it can't run on this processor"
    )
    return report | dict.fromkeys(absent, "skipped: there is no such device here")


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
