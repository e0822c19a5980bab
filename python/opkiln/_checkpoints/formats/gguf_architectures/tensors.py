"""A GGUF's tensors in another order or form. Nothing is read until the model is built."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import torch

from opkiln._checkpoints.dense import Computed
from opkiln._checkpoints.formats.gguf_file import FLOAT_TYPES, GgufTensor
from opkiln._checkpoints.settings import CheckpointError

Tensor = GgufTensor | Computed


def zeros(path: Path, shape: tuple[int, ...]) -> Computed:
    return Computed(path, shape, torch.zeros(shape, device="cpu").__getitem__)


def computed(
    tensor: GgufTensor,
    change: Callable[[torch.Tensor], torch.Tensor],
    shape: tuple[int, ...] | None = None,
) -> Computed:
    """Any function of a small tensor's values, such as a shift of a norm's gains."""
    if tensor.type_name not in FLOAT_TYPES:
        cause = (
            f"a tensor of shape {list(tensor.shape)} is {tensor.type_name}, and must be in float"
        )
        raise CheckpointError(tensor.path, cause)
    size = shape or tensor.shape
    return Computed(tensor.path, size, lambda rows: change(tensor.read().float()).view(size)[rows])


def with_rows(tensor: GgufTensor, rows: torch.Tensor) -> GgufTensor:
    """``tensor[rows]``, of any type: a part of it, or all of it in another order."""
    if len(rows) == 0 or int(rows.max()) >= tensor.shape[0]:
        cause = f"a tensor of shape {list(tensor.shape)} doesn't fit the file's keys"
        raise CheckpointError(tensor.path, cause)
    order = rows if tensor.row_order is None else tensor.row_order[rows]
    return dataclasses.replace(tensor, shape=(len(rows), *tensor.shape[1:]), row_order=order)


def as_matrix(tensor: GgufTensor) -> GgufTensor:
    """A stack of matrices, such as a layer's experts, as one tall one."""
    rows = math.prod(tensor.shape[:-1])
    row_bytes = tensor.row_bytes * tensor.shape[0] // rows
    return dataclasses.replace(tensor, shape=(rows, tensor.shape[-1]), row_bytes=row_bytes)


def in_halves(tensor: GgufTensor, head_size: int) -> GgufTensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    if head_size <= 0 or head_size % 2 != 0 or tensor.shape[0] % head_size != 0:
        cause = f"heads of {head_size} don't fit a tensor of {tensor.shape[0]} rows"
        raise CheckpointError(tensor.path, cause)
    order = torch.arange(tensor.shape[0]).view(-1, head_size // 2, 2).transpose(1, 2)
    return with_rows(tensor, order.flatten())
