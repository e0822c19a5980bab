"""The quick way to call an op from Python."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import is_grad_enabled, is_inference_mode_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from opkiln._ops.torch_internals import (
    any_requires_grad,
    below_autograd,
    call_boxed,
    handle_of,
    may_be_transformed,
)

_Result = TypeVar("_Result")


def call(op: Callable[..., _Result], *args: Any) -> _Result:
    """Calls an op, around its Python autograd kernel unless a derivative may be needed.

    That kernel costs several microseconds, even under ``no_grad``. No argument may be a list of
    tensors, since their ``__torch_function__`` would be missed.
    """
    if is_dynamo_compiling() or has_torch_function(args):
        return op(*args)
    keeps_autograd = (
        is_inference_mode_enabled()
        or may_be_transformed()
        or (is_grad_enabled() and any_requires_grad(*args))
    )
    guard = None if keeps_autograd else below_autograd()
    try:
        return call_boxed(handle_of(op), *args)
    finally:
        del guard
