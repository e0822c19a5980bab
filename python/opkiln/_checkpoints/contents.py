"""What every importer hands to the code that builds a model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from tqdm.auto import tqdm

from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.weight import PackedWeight


class Dense(Protocol):
    """A tensor that is still on disk."""

    @property
    def path(self) -> Path: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def read(self, rows: slice = ...) -> torch.Tensor: ...


class Packed(NamedTuple):
    weight: PackedWeight
    activations: str = "float"
    permutations: torch.Tensor | None = None  # Of experts: a row for each.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)


class Aqlm(NamedTuple):
    codes: torch.Tensor
    codebooks: torch.Tensor
    scales: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        *_, out_group, in_group = self.codebooks.shape
        return (self.codes.shape[0] * out_group, self.codes.shape[1] * in_group)


Layer = Packed | Aqlm
Stored = Layer | Dense


class Adapter(NamedTuple):
    """A LoRA adapter, as PEFT saves it."""

    settings: Settings
    shards: Shards

    @property
    def folder(self) -> Path:
        return self.shards.path.parent

    def is_same(self, other: "Adapter") -> bool:
        return self.shards.path.samefile(other.shards.path)


@dataclasses.dataclass
class Contents:
    path: Path  # The file to blame for a missing tensor.
    config: Settings
    layers: Mapping[str, Layer]  # By module name.
    dense: Mapping[str, Dense]  # By tensor name.
    dtype: torch.dtype | None = None
    generation: Settings | None = None
    source: Path | None = None
    # By lower-case name: a folder's, read with its weights, or those made from a GGUF's keys.
    tokenizer_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    adapters: Sequence[Adapter] = ()


def progress(names: Sequence[str]) -> Iterator[str]:
    return iter(tqdm(names, desc="Loading", unit="layer", delay=1, leave=False, disable=None))


def import_each(path: Path, names: Sequence[str], read: Callable[[str], Layer]) -> dict[str, Layer]:
    layers = {}
    for name in progress(names):
        try:
            layers[name] = read(name)
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise CheckpointError(path, f"{name}: {error}") from None
    return layers
