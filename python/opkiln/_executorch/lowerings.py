"""The ops of PyTorch's that need more than their arguments passed on to become built-in ones.

Each function has the signature of the op that it replaces. Any other is named by ``stands_for``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln._executorch import found_rows
from opkiln._ops import ops

Tensor = torch.Tensor


def _searchsorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(sequence, values)
    if not isinstance(values, Tensor):
        values = torch.full((), values, dtype=dtype)
    if sorter is not None:
        sequence = sequence.gather(-1, sorter)
    rows = values.reshape(values.numel()) if sequence.dim() == 1 else values
    places = ops._searchsorted(sequence.to(dtype), rows.to(dtype), right or side == "right")
    return places.view(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _bucketize(values: Any, boundaries: Tensor, **options: bool) -> Tensor:
    return _searchsorted(boundaries, values, **options)  # type: ignore[arg-type]


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = x.shape
    x, index, src = (it.view(1) if it.dim() == 0 else it for it in (x, index, src))
    if index.dim() != x.dim():  # Only an empty one may be.
        return x.clone().view(shape)
    dim %= x.dim()
    reduce = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(reduce, reduce)
    for axis, size in enumerate(index.shape):
        src = src.narrow(axis, 0, size)
    outer, inner = math.prod(index.shape[:dim]), math.prod(index.shape[dim + 1 :])

    def scatter(part: Tensor, axis: int) -> Tensor:
        """``index`` may cover only a corner of ``x``, which this cuts out an axis at a time."""
        if axis == x.dim():
            flat = (it.reshape(outer, it.shape[dim], inner) for it in (part, index.long(), src))
            return ops._scatter_reduce(*flat, reduce, include_self).view(part.shape)
        size = index.shape[axis]
        if axis == dim or str(size) == str(part.shape[axis]):  # As text, which adds no guard.
            return scatter(part, axis + 1)
        return part.slice_scatter(scatter(part.narrow(axis, 0, size), axis + 1), axis, 0, size)

    return scatter(x, 0).view(shape)


def _max_pool3d(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    def windows(size: Any, kernel: int, step: int, pad: int, spacing: int) -> Any:
        room = size + 2 * pad - spacing * (kernel - 1) - 1
        if not ceil_mode:
            return room // step + 1
        # The last one must not start in the padding.
        return torch.sym_min(room + step - 1, size + pad - 1) // step + 1

    given = (kernel_size, stride or kernel_size, padding, dilation)
    geometry = [list(it) * (3 // len(it)) for it in given]
    return ops._max_pool3d(x, *geometry, list(map(windows, x.shape[-3:], *geometry)))


def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    stride, padding, dilation, use_mask = settings[:2], settings[2:4], settings[4:6], settings[-1]
    return ops.deform_conv2d(
        x,
        offset,
        weight,
        stride,
        padding,
        dilation,
        mask if use_mask else None,
        bias[:, None, None],
    )


def _nonzero(x: Tensor) -> Any:
    """PyTorch traces its result as transposed, and ExecuTorch's kernels can't read that."""
    if x.dim() == 0:
        return NotImplemented
    rest, columns = ops._nonzero(x.bool().flatten()), []
    for size in reversed(x.shape[1:]):
        columns.append(rest % size)
        rest = rest.div(size, rounding_mode="floor")
    return torch.stack([rest, *reversed(columns)], 1)


def _complex_abs(x: Tensor) -> Tensor:
    real, imaginary = torch.view_as_real(x).unbind(-1)
    return (real * real + imaginary * imaginary).sqrt()


def _complex_angle(x: Tensor) -> Tensor:
    real, imaginary = torch.view_as_real(x).unbind(-1)
    return imaginary.atan2(real)


# By name, so that torchvision need not be imported.
LOWERINGS: dict[str, Callable[..., Any]] = {
    "aten::bucketize.Scalar": _bucketize,
    "aten::bucketize.Tensor": _bucketize,
    "aten::max_pool3d_with_indices": _max_pool3d,
    "aten::nonzero": _nonzero,
    "aten::scatter_reduce.two": _scatter_reduce,
    "aten::searchsorted.Scalar": _searchsorted,
    "aten::searchsorted.Tensor": _searchsorted,
    "torchvision::deform_conv2d": _deform_conv2d,
}

# Ops that ExecuTorch has, but not for all arguments: a test for those, and the replacement.
PARTIAL_LOWERINGS: dict[str, tuple[Callable[..., bool], Callable[..., Any]]] = {
    "aten::abs": (torch.is_complex, _complex_abs),
    "aten::angle": (torch.is_complex, _complex_angle),
    "aten::index_select": (found_rows.has_them, found_rows.take),
    "aten::slice.Tensor": (found_rows.has_them, found_rows.cut),
    "aten::split_with_sizes": (found_rows.are_split, found_rows.split),
}
