"""The low-bit ops as functions."""

from types import MethodType

import torch
from torch import is_inference_mode_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._ops.torch_internals import call_boxed, handle_of
from opkiln._quant.view import as_packed
from opkiln._quant.weight import PackedWeight

_linear = ops.linear.default
_linear_directly = MethodType(call_boxed, handle_of(_linear))
_embedding = ops.embedding.default
_int4mv = ops.int4mv.default


def linear(
    x: torch.Tensor, qw: PackedWeight, bias: torch.Tensor | None = None, activations: str = "float"
) -> torch.Tensor:
    """``x @ qw.dequantize().T + bias``, in the dtype of ``x``, which is ``[..., K]``.

    ``activations`` says what may happen to ``x``:

    - ``"float"``: it is never rounded.
    - ``"int8"``: a kernel may round it to 8 bits, with a scale for each 32 values, and any
      ``levels`` too. The fastest.
    - ``"int8_per_token"``: it is rounded as by torchao's dynamic asymmetric scheme.

    Gradients flow to ``x`` and ``bias``, straight through any rounding.
    """
    if not isinstance(qw, PackedWeight):
        qw = as_packed(qw, "qw")
    # What call() would do, without two Python frames: they cost as much as a small product.
    if not is_dynamo_compiling() and is_inference_mode_enabled():
        args = (x, bias, activations, *qw._kept_arguments)
        if not has_torch_function(args):
            return _linear_directly(*args)
    return call(_linear, x, bias, activations, *qw._arguments())


def embedding(
    indices: torch.Tensor, qw: PackedWeight, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """``qw.dequantize()[indices]``. A bad index is an error on the CPU, and zeros on a GPU."""
    if not isinstance(qw, PackedWeight):
        qw = as_packed(qw, "qw")
    return call(_embedding, indices, dtype, *qw._arguments())


def int4mv(
    A: torch.Tensor, B: torch.Tensor, group_size: int, scales_and_zeros: torch.Tensor
) -> torch.Tensor:
    """``A @ w.T`` for plain 4-bit weights, ``w = scale * (code - 8) + zero``, with no packing step.

    Args:
        A: ``[M, K]``. It is not rounded.
        B: uint8 ``[N, K / 2]``, with even columns in the low nibble.
        group_size: 16 or a multiple of 32.
        scales_and_zeros: ``[ceil(K / group_size), N, 2]``.
    """
    return call(_int4mv, A, B, group_size, scales_and_zeros)
