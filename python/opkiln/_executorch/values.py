"""A method's inputs and outputs as the words of src/runtimes/executorch/program/python.cpp."""

import array
import ctypes
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import torch

_NONE, _TENSOR, _INT, _FLOAT, _BOOL, _TEXT = range(6)

# ExecuTorch's numbers for its dtypes.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}


def write_value(value: Any, words: "array.array[int]") -> Any:
    """Appends ``value`` to ``words``, and returns the object that they point into.

    An error's text follows the value's name.
    """
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise ValueError(f"must be on the CPU, got {value.device}")
        if value.dtype not in _NUMBERS or value.layout != torch.strided:
            raise TypeError(f"can't be a {value.layout} tensor of {value.dtype}")
        if value.is_conj() or value.is_neg():
            value = value.resolve_conj().resolve_neg()
        value = value.contiguous()
        if not (address := value.data_ptr()) and value.numel():
            raise TypeError(f"must hold its own data, which a {type(value).__name__} does not")
        words.extend((_TENSOR, _NUMBERS[value.dtype], address, value.dim(), *value.shape))
    elif value is None:
        words.append(_NONE)
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        words.extend((_BOOL if isinstance(value, bool) else _INT, value))
    elif isinstance(value, float):
        words.frombytes(struct.pack("qd", _FLOAT, value))
    elif isinstance(value, str):
        value = ctypes.create_string_buffer(value.encode())
        words.extend((_TEXT, ctypes.addressof(value), len(value) - 1))
    else:
        raise TypeError(f"must be a tensor or a number, got {type(value).__name__}")
    return value


def read_values(address: int, count: int, device: str = "cpu") -> list[Any]:
    """Copies the values out of ``count`` words. On the ``"meta"`` device, tensors have no data."""
    words = iter(memoryview(ctypes.string_at(address, 8 * count)).cast("q"))
    return [_read_value(kind, words, device) for kind in words]


def _read_value(kind: int, words: Iterator[int], device: str) -> Any:
    if kind == _NONE:
        return None
    first = next(words)
    if kind == _TENSOR:
        address, shape = next(words), tuple(itertools.islice(words, next(words)))
        if first not in _DTYPES:
            raise RuntimeError(f"an output has ExecuTorch's dtype {first}, which opkiln lacks")
        tensor = torch.empty(shape, dtype=_DTYPES[first], device=device)
        if device == "cpu":
            ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
        return tensor
    if kind == _TEXT:
        return ctypes.string_at(first, next(words)).decode(errors="surrogateescape")
    if kind == _FLOAT:
        return struct.unpack("d", struct.pack("q", first))[0]
    return bool(first) if kind == _BOOL else first
