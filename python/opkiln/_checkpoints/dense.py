"""Reading and comparing stored tensors a block of rows at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from opkiln._checkpoints.contents import Dense, Layer, Packed, Stored
from opkiln._quant.weight import fits_exactly, row_blocks


@dataclasses.dataclass(frozen=True)
class Computed:
    """A weight that is worked out when it is read."""

    path: Path
    shape: tuple[int, ...]
    compute: Callable[[slice], torch.Tensor]
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, tensor: torch.Tensor, path: Path) -> "Computed":
        return cls(path, tuple(tensor.shape), tensor.detach().__getitem__, tensor.dtype)

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return self.compute(rows)


def _blocks(tensor: Dense) -> list[slice]:
    return row_blocks(tensor.shape[0], math.prod(tensor.shape[1:]))


def read_as(tensor: Dense, dtype: torch.dtype) -> torch.Tensor:
    """Casts a matrix as it is read, so that it is never held twice."""
    if len(tensor.shape) < 2 or not tensor.dtype.is_floating_point:
        return tensor.read()
    result = torch.empty(tensor.shape, dtype=dtype)
    for rows in _blocks(tensor):
        result[rows] = tensor.read(rows)
    return result


def choose_dtype(tensors: Iterable[Dense], small: Iterable[Dense] = ()) -> torch.dtype:
    """float32, unless that would double the size of matrices that are stored in 16 bits.

    The size of the ``small`` ones doesn't count, but they must keep their values too.
    """
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
    dtypes = {tensor.dtype for tensor in floats if _holds_matrices(tensor)}
    if len(dtypes) != 1 or (narrow := dtypes.pop()).itemsize != 2:
        return torch.float32
    others = (tensor.read() for tensor in (*floats, *small) if tensor.dtype != narrow)
    return narrow if all(fits_exactly(tensor, narrow) for tensor in others) else torch.float32


def _holds_matrices(tensor: Dense) -> bool:
    """A stack of experts does. A depthwise convolution's ``[channels, 1, taps]`` is only small."""
    return len(tensor.shape) == 2 or (len(tensor.shape) == 3 and tensor.shape[1] > 1)


def same_values(first: Stored, second: Stored) -> bool:
    if isinstance(first, Packed) and isinstance(second, Packed):
        return first.weight._equals(second.weight)
    if isinstance(first, Layer) or isinstance(second, Layer):
        return False
    return first.shape == second.shape and all(
        torch.equal(first.read(rows), second.read(rows)) for rows in _blocks(first)
    )
