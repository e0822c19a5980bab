"""Reads a folder's files as they were at one moment, even while a save replaces them."""

import os
import stat
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from opkiln._checkpoints.names import CONFIG, TEMPLATES, TOKENIZER_FILES
from opkiln._checkpoints.replacement import Replacement
from opkiln._checkpoints.settings import (
    MAX_JSON_BYTES,
    CheckpointError,
    Settings,
    find_file,
    fold_case,
)

_Result = TypeVar("_Result")
_ATTEMPTS = 5
_MAX_TOKENIZER_BYTES = 2**28


def _version(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class OpenFile:
    """A file that stays open while anything refers to it, whatever becomes of its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait.
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(path, "this file of the checkpoint is missing") from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(path, "it is not a plain file")
        self.size, self._version = status.st_size, _version(status)

    def _read_into(self, buffer: Any, start: int) -> None:
        rest = memoryview(buffer)
        while rest and (count := os.preadv(self._descriptor, [rest[: 2**30]], start)):
            rest, start = rest[count:], start + count
        if rest or _version(os.fstat(self._descriptor)) != self._version:
            raise CheckpointError(self.path, "it changed while it was being read")

    def read(self, start: int, size: int) -> bytes:
        self._read_into(data := bytearray(size), start)
        return bytes(data)

    def read_tensor(self, start: int, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._read_into(data.numpy(), start)
        return data

    def stream(self) -> BinaryIO:
        """For one pass from the start of the file."""
        return os.fdopen(self._descriptor, "rb", closefd=False)

    def read_all(self, limit: int = MAX_JSON_BYTES) -> bytes:
        if self.size > limit:
            raise CheckpointError(self.path, f"it is over the limit of {limit >> 20} MiB")
        return self.read(0, self.size)

    def settings(self) -> Settings:
        return Settings.parse(self.read_all(), self.path)

    def is_current(self) -> bool:
        """Whether its name still leads to this file, unchanged."""
        return self.path.exists() and _version(self.path.stat()) == self._version


class Snapshot:
    """Opens each file of a folder once. Use it through :func:`read_folder`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: dict[str, OpenFile] = {}
        # First, since each save of ours replaces it before any other file.
        found = find_file(path, CONFIG)
        self._config = OpenFile(found) if found else None
        self._replacement = None
        if self._config is not None:
            self._replacement = Replacement.parse(self._config.read_all(), self._config.path)
        if self._replacement is not None:
            self.names = sorted(self._replacement.new)
            return
        if self._config is not None:
            self._opened[self._config.path.name] = self._config
        listed = (*path.iterdir(), *path.glob(f"{TEMPLATES}/*.jinja"))
        self.names = sorted(file.relative_to(path).as_posix() for file in listed)

    def open(self, name: str) -> OpenFile:
        if name not in self._opened:
            path = self.path / name
            if self._replacement is not None:
                staged = self.path / self._replacement.stage / name
                path = staged if name == CONFIG or staged.exists() else path
            self._opened[name] = OpenFile(path)
        return self._opened[name]

    def find(self, name: str) -> OpenFile | None:
        """The file of this name in any letter case."""
        spelled = fold_case({own: own for own in self.names}).get(name)
        return None if spelled is None else self.open(spelled)

    def tokenizer_files(self) -> dict[str, bytes]:
        files = {name: self.find(name) for name in TOKENIZER_FILES}
        files |= {name: self.open(name) for name in self.names if name.startswith(f"{TEMPLATES}/")}
        return {name: file.read_all(_MAX_TOKENIZER_BYTES) for name, file in files.items() if file}

    def is_current(self) -> bool:
        if find_file(self.path, CONFIG) != (self._config and self._config.path):
            return False
        return all(file.is_current() for file in (self._config, *self._opened.values()) if file)


def read_folder(path: Path, read: Callable[[Snapshot], _Result]) -> _Result:
    """The result of ``read``, which must open all that it needs. It runs again if a save met it."""
    for attempt in range(_ATTEMPTS):
        time.sleep(0.01 * attempt)
        snapshot = Snapshot(path)
        try:
            result = read(snapshot)
        except CheckpointError:
            if snapshot.is_current():
                raise
        else:
            if snapshot.is_current():
                return result
    raise CheckpointError(path, "its files keep changing while they are being read")
