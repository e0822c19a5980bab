"""JSON settings as people save them, with errors that name the file and the key."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 100 * 2**20  # The shard index of the largest public models is a fifth of this.
_REQUIRED: Any = object()


class CheckpointError(ValueError):
    """Its message already names the file."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def fold_case(values: Mapping[str, Any], spellings: Iterable[str] | None = None) -> dict[str, Any]:
    """``values`` with keys in lower case, or respelled as in ``spellings`` if that is given.

    A key that is spelled so already wins over its other spellings.
    """
    exact = set(spellings or ())
    known = {name.lower(): name for name in sorted(exact)}
    folded: dict[str, Any] = {}
    for key, value in values.items():
        other = key.lower() if spellings is None else key
        name = key if key in exact else known.get(key.lower(), other)
        if name == key or name not in values:
            folded[name] = value
    return folded


def find_file(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that ``folder`` holds, in any letter case."""
    files = fold_case({path.name: path for path in sorted(folder.iterdir())})
    return next((files[name] for name in names if name in files), None)


class Settings:
    """A JSON object. Keys and string values count in any letter case, and null as absent."""

    def __init__(self, values: Mapping[str, Any], path: Path) -> None:
        self.values = dict(values)
        self.path = path
        self._folded = fold_case({key: it for key, it in values.items() if it is not None})

    @classmethod
    def read(cls, path: Path) -> "Settings":
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(path, f"it is over the limit of {MAX_JSON_BYTES >> 20} MiB")
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Settings":
        try:
            values = json.loads(data)  # Given bytes, it heeds a byte-order mark.
        except (ValueError, RecursionError) as error:
            raise CheckpointError(path, f"it is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(path, "it must hold a JSON object")
        return cls(values, path)

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._folded

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(self.path, cause)

    def raw(self, key: str, default: Any = None) -> Any:
        """The value as it is written, of any type."""
        return self._folded.get(key.lower(), default)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.raw(key, default)
        if value is _REQUIRED:
            raise self.error(f"{key} is missing")
        if value is not default and type(value) is not kind:
            raise self.error(f"{key} must be of type {kind.__name__}, got {value!r:.80}")
        return value.strip().lower() if isinstance(value, str) else value

    def choice(self, key: str, allowed: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, type(next(iter(allowed))), default)
        if value not in allowed:
            known = ", ".join(map(str, allowed))
            raise self.error(f"{key} is {value!r}, which opkiln can't import (it reads: {known})")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self.path)

    def refuse(self, *keys: str) -> None:
        """For features that change what the weights mean."""
        for key in keys:
            if self.raw(key):
                raise self.error(f"{key} is set, and opkiln can't import that")

    def overlaid_on(self, other: "Settings") -> "Settings":
        return Settings(other._folded | self._folded, self.path)
