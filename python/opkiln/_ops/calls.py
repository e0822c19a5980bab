from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import is_grad_enabled, is_inference_mode_enabled
from torch._C import (
    _any_requires_grad,
    _AutoDispatchBelowAutograd,
    _dispatch_call_boxed,
    _has_torch_function,
)
from torch.compiler import is_dynamo_compiling

_Result = TypeVar("_Result")


def dispatcher_of(op: Callable[..., _Result]) -> Callable[..., _Result]:
    """``op`` without its slow search for ``__torch_function__``, which the caller rules out."""
    return MethodType(_dispatch_call_boxed, op._handle)  # type: ignore[attr-defined]


def call(op: Callable[..., _Result], *args: Any) -> _Result:
    """Calls an op, around its Python autograd wrapper unless a gradient is needed.

    The wrapper costs several microseconds, even under ``no_grad``.
    """
    if is_dynamo_compiling() or _has_torch_function(args):
        return op(*args)
    direct = dispatcher_of(op)
    if is_inference_mode_enabled() or (is_grad_enabled() and _any_requires_grad(*args)):
        return direct(*args)
    with _AutoDispatchBelowAutograd():
        return direct(*args)
