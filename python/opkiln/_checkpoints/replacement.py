"""Replaces a folder's model, which is several files, in what a reader sees as one step.

The new files are written to a hidden subfolder. The one step puts a note that lists them in place
of config.json. From then on our reader follows the note, and any other finds no valid config. The
files move out one by one, and the new config.json comes last and ends the note.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from opkiln._base.files import copy_permissions, flush
from opkiln._checkpoints.names import CONFIG, is_inside
from opkiln._checkpoints.settings import CheckpointError

_NOTE = (
    b"opkiln has not finished replacing the model in this folder. opkiln.load_model opens the new "
    b"model, and the next save here tidies up.\n"
)
_STAGE = re.compile(r"\.opkiln-[0-9a-f]{16}\.partial")


@dataclasses.dataclass
class Replacement:
    stage: str
    new: list[str]
    stale: list[str]  # The old model's files that no new one replaces.

    @classmethod
    def parse(cls, config: bytes, path: Path) -> Self | None:
        """The replacement that is under way, if ``config`` is its note."""
        if not config.startswith(_NOTE):
            return None
        with contextlib.suppress(TypeError, ValueError):
            found = cls(**json.loads(config.removeprefix(_NOTE)))
            if _STAGE.fullmatch(found.stage) and all(map(is_inside, found.new + found.stale)):
                return found
        raise CheckpointError(path, "this note of an unfinished save is damaged")

    def commit(self, folder: Path) -> None:
        stage = folder / self.stage
        note = stage / ".note"
        note.write_bytes(_NOTE + json.dumps(dataclasses.asdict(self)).encode())
        for path in (note, *(stage / name for name in self.new), stage):
            flush(path)
        copy_permissions(stage / CONFIG, note)
        copy_permissions(folder, stage)  # Whoever may read the model must now read these.
        note.replace(folder / CONFIG)
        flush(folder)

    def finish(self, folder: Path) -> None:
        """Moves the new files in. It can start again wherever it was stopped."""
        stage = folder / self.stage
        waiting = [name for name in self.new if (stage / name).exists()]
        # Only before any move: where case doesn't count, a stale name may be a new file's.
        if waiting == self.new:
            for path in (folder / name for name in self.stale if name.lower() != CONFIG):
                if path.parent.resolve().is_relative_to(folder.resolve()):
                    path.unlink(missing_ok=True)
        for name in waiting:
            if name != CONFIG:
                (folder / name).parent.mkdir(exist_ok=True)
                (stage / name).replace(folder / name)
        flush(folder)
        (stage / CONFIG).replace(folder / CONFIG)
        for path in (folder / name for name in self.stale if name.lower() == CONFIG):
            if path.exists() and not path.samefile(folder / CONFIG):
                path.unlink()
        flush(folder)


def under_way(folder: Path) -> Replacement | None:
    config = folder / CONFIG
    return Replacement.parse(config.read_bytes(), config) if config.is_file() else None


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty subfolder for the new files. If it was committed, they move in on the way out."""
    stage = folder / f".opkiln-{secrets.token_hex(8)}.partial"
    with _locked(folder) as is_alone:
        if stopped := under_way(folder):
            stopped.finish(folder)
        for path in folder.iterdir():
            if is_alone and _STAGE.fullmatch(path.name):  # That of a save that was killed.
                shutil.rmtree(path, ignore_errors=True)
        try:
            stage.mkdir(0o700)
            yield stage
            _tidy(folder, stage)
        except BaseException:  # It may have interrupted the moves, which must then go on.
            _tidy(folder, stage)
            raise


def _tidy(folder: Path, stage: Path) -> None:
    if (committed := under_way(folder)) and committed.stage == stage.name:
        committed.finish(folder)
    shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Makes saves to one folder take turns. Gives False where the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
