"""The GGUF container: its metadata, and its tensors a few rows at a time."""

import dataclasses
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from opkiln._checkpoints.formats.ggml_blocks import BLOCK_TYPES
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._quant.weight import PackedWeight, join_rows, row_blocks

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Real files have under 100 keys, 2,000 tensors and a million merges.
_MAX_ENTRIES = 2**16
_MAX_ARRAY = 2**24


class _Reader(gguf.GGUFReader):
    """The package's reader trusts every count, and takes seconds and gigabytes for a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + np.dtype(dtype).itemsize * int(count)
        if not 0 <= offset <= end <= len(self.data):
            raise ValueError(f"its header calls for {end} bytes, but it has {len(self.data)}")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        if (most := int(self._get(8, np.uint64, 2).max())) > _MAX_ENTRIES:
            raise ValueError(f"its header claims {most} entries; the limit is {_MAX_ENTRIES}")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        if count > _MAX_ARRAY:
            raise ValueError(f"its header claims an array of {count}; the limit is {_MAX_ARRAY}")
        # No model's config needs an array's items, so they are stepped over.
        end = orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            data = self.data.data
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY, kind]


@dataclasses.dataclass(frozen=True)
class GgufTensor:
    path: Path
    start: int
    row_bytes: int
    shape: tuple[int, ...]
    type_name: str
    row_order: torch.Tensor | None = None  # For each row that is read, the file's row.

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_TYPES[self.type_name]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        return self._bytes(rows).view(self.dtype).view(-1, *self.shape[1:])

    def pack(self) -> PackedWeight:
        if len(self.shape) != 2:
            raise ValueError(f"only matrices can be quantized, got shape {list(self.shape)}")
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type_name]]
        pack = BLOCK_TYPES[self.type_name].pack
        blocks = row_blocks(*self.shape)
        return join_rows([pack(self._bytes(rows).unflatten(1, (-1, size))) for rows in blocks])

    def _bytes(self, rows: slice) -> torch.Tensor:
        # A copy from a fresh map, whose pages leave memory at once.
        mapped = np.memmap(self.path, np.uint8, "r", self.start, (self.shape[0], self.row_bytes))
        chosen = rows if self.row_order is None else self.row_order[rows].numpy()
        return torch.from_numpy(np.array(mapped[chosen]))


def _read_one(path: Path) -> tuple[Settings, dict[str, GgufTensor]]:
    if not path.is_file():
        raise CheckpointError(path, "this file of the checkpoint is missing")
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        scalars = (f for f in reader.fields.values() if f.types[0] != gguf.GGUFValueType.ARRAY)
        metadata = {field.name: field.contents() for field in scalars}
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(path, f"it is truncated or not a GGUF file: {error}") from None
    tensors = {}
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        shape = tuple(reversed(tensor.shape.tolist()))
        if kind not in FLOAT_TYPES and kind not in BLOCK_TYPES:
            known = ", ".join([*BLOCK_TYPES, *FLOAT_TYPES])
            raise CheckpointError(
                path, f"{tensor.name} is {kind}, which opkiln can't import (it reads: {known})"
            )
        if not shape or 0 in shape:
            raise CheckpointError(path, f"{tensor.name} is empty")
        row_bytes = tensor.n_bytes // shape[0]
        tensors[tensor.name] = GgufTensor(path, tensor.data_offset, row_bytes, shape, kind)
    return Settings(metadata, path), tensors


def parts_of(name: str) -> list[str]:
    """The names of all the files of a split model, given any one."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", name, re.IGNORECASE)
    if match is None:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_file(path: Path) -> tuple[Settings, dict[str, GgufTensor]]:
    first, *others = (path.with_name(name) for name in parts_of(path.name))
    metadata, tensors = _read_one(first)
    if (count := metadata.get("split.count", int, 0)) > len(others) + 1:
        raise metadata.error(f"it is one of {count} parts, which must keep their numbered names")
    for other in others:
        tensors |= _read_one(other)[1]
    return metadata, tensors
