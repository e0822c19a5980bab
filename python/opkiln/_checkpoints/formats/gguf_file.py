"""The GGUF container: its metadata, and its tensors a few rows at a time.

The gguf package's reader trusts every count, and takes seconds and gigabytes for a vocabulary.
"""

import dataclasses
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import torch

from opkiln._checkpoints.formats.fp4 import with_float16_scales, with_row_factors
from opkiln._checkpoints.formats.ggml_blocks import BLOCK_TYPES
from opkiln._checkpoints.names import numbered_parts
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.snapshot import OpenFile
from opkiln._quant.weight import PackedWeight, join_rows, quantize_rows, row_blocks

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The gguf package decodes these, and no packed weight holds their values exactly.
REENCODED_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0"),
)

# Real files have under 100 keys, 2,000 tensors and a million merges.
_MAX_ENTRIES = 2**16
_MAX_ARRAY = 2**24
_MAX_STRING = 2**28
_MAX_DIMENSIONS = 4
# By gguf.GGUFValueType, struct's letter for each type of number.
_LETTERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))


class _Header:
    """Reads the values of a header in turn. A damaged one is a ValueError or a struct.error."""

    def __init__(self, file: BinaryIO) -> None:
        self._read = file.read

    def numbers(self, letter: str, count: int) -> list[Any]:
        layout = f"<{count}{letter}"
        return list(struct.unpack(layout, self._read(struct.calcsize(layout))))

    def count(self, most: int, letter: str = "Q") -> int:
        (count,) = self.numbers(letter, 1)
        if count > most:
            raise ValueError(f"its header has a count of {count}; the limit is {most}")
        return int(count)

    def strings(self, count: int) -> list[str]:
        strings, read, unpack = [], self._read, struct.Struct("<Q").unpack
        for _ in range(count):
            (size,) = unpack(read(8))
            if size > _MAX_STRING:
                raise ValueError(f"its header has a text of {size} bytes")
            strings.append(read(size).decode(errors="replace"))
        return strings

    def value(self) -> Any:
        (kind,) = self.numbers("I", 1)
        if kind != gguf.GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.numbers("I", 1)[0], self.count(_MAX_ARRAY))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == gguf.GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _LETTERS:
            raise ValueError(f"its header has a value of type {kind}")
        return self.numbers(_LETTERS[kind], count)


@dataclasses.dataclass(frozen=True)
class GgufTensor:
    file: OpenFile
    start: int
    row_bytes: int
    shape: tuple[int, ...]
    type_name: str
    row_order: torch.Tensor | None = None  # For each row that is read, the file's row.
    factors: torch.Tensor | None = None  # NVFP4's global scale, for each of the file's rows.

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_TYPES[self.type_name]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        data = self._bytes(rows)
        return data.view(self.dtype).view(len(data), *self.shape[1:])

    def pack(self) -> PackedWeight:
        if len(self.shape) != 2:
            raise ValueError(f"only matrices can be quantized, got shape {list(self.shape)}")
        if self.type_name in REENCODED_TYPES:
            return quantize_rows(self._dequantize, self.shape, 8, 32, True)
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type_name]]
        pack = BLOCK_TYPES[self.type_name].pack
        blocks = row_blocks(*self.shape)
        parts = [pack(self._bytes(rows).unflatten(1, (-1, size))) for rows in blocks]
        weight = with_float16_scales(join_rows(parts))
        if self.factors is None:
            return weight
        order = slice(None) if self.row_order is None else self.row_order
        return with_row_factors(weight, self.factors[order])

    def _dequantize(self, rows: slice) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType[self.type_name]
        return torch.from_numpy(gguf.dequantize(self._bytes(rows).numpy(), kind))

    def _bytes(self, rows: slice) -> torch.Tensor:
        # The builder may have made meta the default device.
        with torch.device("cpu"):
            order = torch.arange(self.shape[0]) if self.row_order is None else self.row_order
            first, last = map(int, order[rows].aminmax()) if len(order[rows]) else (0, -1)
            size = (last + 1 - first) * self.row_bytes
            span = self.file.read_tensor(self.start + first * self.row_bytes, size)
        span = span.view(last + 1 - first, self.row_bytes)
        return span if self.row_order is None else span[order[rows] - first]


def _read_header(file: OpenFile) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    header = _Header(stream := file.stream())
    if stream.read(4) != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if (version := header.numbers("I", 1)[0]) not in (2, 3):
        raise ValueError("it is big-endian" if version >> 24 else f"its version is {version}")
    tensor_count, key_count = header.count(_MAX_ENTRIES), header.count(_MAX_ENTRIES)
    metadata = {header.strings(1)[0]: header.value() for _ in range(key_count)}
    entries = {
        header.strings(1)[0]: (
            header.numbers("Q", header.count(_MAX_DIMENSIONS, "I"))[::-1],
            header.numbers("I", 1)[0],
            header.numbers("Q", 1)[0],
        )
        for _ in range(tensor_count)
    }
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise ValueError("its header has a name twice")
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.80}")
    data_start = -(-stream.tell() // alignment) * alignment
    tensors = {
        name: _tensor(file, name, tuple(shape), kind, data_start + offset)
        for name, (shape, kind, offset) in entries.items()
    }
    return metadata, tensors


def _tensor(
    file: OpenFile, name: str, shape: tuple[int, ...], number: int, start: int
) -> GgufTensor:
    kind = next((it.name for it in gguf.GGMLQuantizationType if it == number), f"type {number}")
    if kind not in (known := [*BLOCK_TYPES, *REENCODED_TYPES, *FLOAT_TYPES]):
        raise CheckpointError(
            file.path, f"{name} is {kind}, which opkiln can't import (it reads: {', '.join(known)})"
        )
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if not shape or 0 in shape or shape[-1] % block != 0:
        raise CheckpointError(file.path, f"{name} is {kind}, and can't have shape {list(shape)}")
    size = math.prod(shape) // block * block_bytes
    if start + size > file.size:
        raise ValueError(f"its header calls for {start + size} bytes, but it has {file.size}")
    return GgufTensor(file, start, size // shape[0], shape, kind)


def _read_one(path: Path) -> tuple[Settings, dict[str, GgufTensor]]:
    try:
        metadata, tensors = _read_header(OpenFile(path))
    except CheckpointError:
        raise
    except (ValueError, struct.error) as error:
        raise CheckpointError(path, f"it is truncated or not a GGUF file: {error}") from None
    return Settings(metadata, path), tensors


def read_file(path: Path) -> tuple[Settings, dict[str, GgufTensor]]:
    """The metadata and the tensors of a model, from all its parts if it is split."""
    parts = [_read_one(path.with_name(name)) for name in numbered_parts(path.name)]
    tensors: dict[str, GgufTensor] = {}
    for number, (keys, own) in enumerate(parts):
        count = keys.get("split.count", int, 0) or len(parts)
        if (keys.get("split.no", int, number), count) != (number, len(parts)):
            raise keys.error(f"it is one of {count} parts, which must keep their numbered names")
        if twice := own.keys() & tensors.keys():
            raise keys.error(f"it holds {min(twice)}, as an earlier part does")
        tensors |= own
    metadata = parts[0][0]
    if (count := metadata.get("split.tensors.count", int, 0)) not in (0, len(tensors)):
        raise metadata.error(f"its parts hold {len(tensors)} tensors, and should hold {count}")
    for name in [name for name, tensor in tensors.items() if tensor.type_name == "NVFP4"]:
        _attach_global_scale(name, tensors)
    return metadata, tensors


def _attach_global_scale(name: str, tensors: dict[str, GgufTensor]) -> None:
    """It is a tensor of its own, with a value for each expert. The converter leaves out ones."""
    stem, weight = name.removesuffix(".weight"), tensors[name]
    tensors.pop(f"{stem}.input_scale", None)  # For inputs in FP4, which no CPU has.
    count = math.prod(weight.shape[:-2])
    values = torch.ones(1, device="cpu").expand(count)
    if (scale := tensors.pop(f"{stem}.scale", None)) is not None:
        if (scale.type_name, scale.shape) != ("F32", (count,)):
            raise CheckpointError(scale.path, f"{stem}.scale must be F32 of shape [{count}]")
        values = scale.read()
    factors = values.repeat_interleave(math.prod(weight.shape[-2:-1]))
    tensors[name] = dataclasses.replace(weight, factors=factors)
