"""The safetensors files of a model folder, read a few rows at a time."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln._checkpoints.names import ADAPTER_WEIGHTS, INDEX, WEIGHTS, is_inside, numbered_parts
from opkiln._checkpoints.settings import MAX_JSON_BYTES, CheckpointError, Settings
from opkiln._checkpoints.snapshot import OpenFile, Snapshot

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# Only an importer that asks for it reads this, since a weight of this type needs its scale.
_FLOAT8 = "F8_E4M3"


class StoredTensor(NamedTuple):
    file: OpenFile
    name: str
    shape: tuple[int, ...]
    type_name: str
    start: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _DTYPES:
            raise CheckpointError(self.path, f"{self.name} is {self.type_name}: not supported")
        return _DTYPES[self.type_name]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        span = range(self.shape[0] if self.shape else 1)[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self.file.read_tensor(self.start + span.start * row_bytes, len(span) * row_bytes)
        shape = (len(span), *self.shape[1:]) if self.shape else ()
        return (
            data.view(self.dtype).view(shape) if len(data) else data.new_empty(shape).to(self.dtype)
        )


def _read_header(file: OpenFile) -> tuple[list[StoredTensor], dict[str, Any]]:
    """The library can only map a file by its name, and a save may give that name to another."""
    length = int.from_bytes(file.read(0, min(file.size, 8)), "little")
    if length > min(file.size - 8, MAX_JSON_BYTES):
        raise ValueError(f"its header calls for {8 + length} bytes, but it has {file.size}")
    header = dict(json.loads(file.read(8, length)))
    metadata = dict(header.pop("__metadata__", None) or {})
    tensors, end = [], 8 + length
    for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        (first, last), shape, kind = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
        if not all(type(size) is int and 0 <= size < 2**48 for size in (first, last, *shape)):
            raise ValueError(f"the sizes of {name} make no sense")
        dtype = torch.uint8 if kind == _FLOAT8 else _DTYPES.get(kind)
        size = last - first if dtype is None else math.prod(shape) * dtype.itemsize
        if 8 + length + first != end or last - first != size or size < 0:
            raise ValueError(f"the offsets of {name} contradict its shape or its neighbours")
        tensors.append(StoredTensor(file, name, shape, kind, end))
        end += size
    if end != file.size:
        raise ValueError(f"its header calls for {end} bytes, but it has {file.size}")
    return tensors, metadata


class Shards:
    """Importers take their tensors out of ``tensors``; the plain ones are left."""

    def __init__(self, files: Sequence[OpenFile], path: Path) -> None:
        self.path = path
        self.tensors: dict[str, StoredTensor] = {}
        self.metadata: dict[str, str] = {}
        for file in files:
            try:
                tensors, metadata = _read_header(file)
            except CheckpointError:
                raise
            except (KeyError, RecursionError, TypeError, ValueError) as error:
                raise CheckpointError(file.path, f"it is truncated or damaged: {error}") from None
            self.metadata |= metadata
            for tensor in tensors:
                if (first := self.tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise CheckpointError(file.path, f"{tensor.name} is in {first.path} too")

    @classmethod
    def in_folder(cls, folder: Snapshot, config: Settings) -> "Shards":
        if (named := config.raw("transformers_weights")) is not None:
            if not is_inside(named):
                raise config.error(f"transformers_weights must be inside the folder, got {named!r}")
            file = folder.open(named)
            is_index = named.endswith(".json")
            return cls._indexed(folder, file.settings()) if is_index else cls([file], file.path)
        if single := folder.find(WEIGHTS):
            return cls([single], single.path)
        indexes = (
            name for name in folder.names if name.lower().endswith(".safetensors.index.json")
        )
        if index := folder.find(INDEX) or next(map(folder.open, indexes), None):
            return cls._indexed(folder, index.settings())
        names = [name for name in folder.names if name.lower().endswith(".safetensors")]
        files = [folder.open(name) for name in _with_other_parts(names)]
        if not files:
            raise CheckpointError(
                folder.path,
                "it holds no .safetensors file (pickled weights, such as .bin, are never opened)",
            )
        return cls(files, files[0].path if len(files) == 1 else folder.path)

    @classmethod
    def _indexed(cls, folder: Snapshot, index: Settings) -> "Shards":
        files = index.get("weight_map", dict)
        for name, file in files.items():
            if not is_inside(file):
                raise index.error(f"the shard of {name} must be inside the folder, got {file!r}")
        shards = cls([folder.open(file) for file in sorted(set(files.values()))], index.path)
        for name, file in files.items():
            if name not in shards.tensors:
                cause = f"{name} is missing, but the index lists it"
                raise CheckpointError(folder.path / file, cause)
        return shards

    def layers_with(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def take_float8(self, name: str, shape: Sequence[int | None]) -> StoredTensor:
        """A tensor of E4M3, which then reads as its bytes."""
        if (tensor := self.tensors.get(name)) is not None:
            if tensor.type_name != _FLOAT8:
                raise CheckpointError(
                    tensor.path, f"{name} must be {_FLOAT8}, got {tensor.type_name}"
                )
            self.tensors[name] = tensor._replace(type_name="U8")
        return self.take(name, (torch.uint8,), shape)

    def take(
        self, name: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None]
    ) -> StoredTensor:
        """``None`` in ``shape`` is any size but zero."""
        if name not in self.tensors:
            raise CheckpointError(self.path, f"{name} is missing")
        tensor = self.tensors.pop(name)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise CheckpointError(tensor.path, f"{name} must be {wanted}, got {tensor.dtype}")
        if len(shape) != len(tensor.shape) or not all(
            size > 0 if expected is None else size == expected
            for size, expected in zip(tensor.shape, shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                tensor.path,
                f"{name} has shape {list(tensor.shape)}, but the config and the layer's other "
                f"tensors call for [{wanted}]",
            )
        return tensor


def _with_other_parts(names: Sequence[str]) -> list[str]:
    """The weights' files. Without an index, only their names can show that a shard is missing."""
    parts: set[str] = set()
    for name in names:
        if name not in parts and name.lower() != ADAPTER_WEIGHTS:
            parts.update(numbered_parts(name))
    return sorted(parts)
