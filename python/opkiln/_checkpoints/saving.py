"""Saves a model so that a crash or a full disk leaves the old folder whole."""

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from opkiln._base.files import PathLike
from opkiln._checkpoints.names import TOKENIZER_FILES
from opkiln._checkpoints.tokenizer import tokenizer_files

_CONFIG = "config.json"
_MODEL_FILES = (_CONFIG, "generation_config.json", "model*.safetensors", "*.safetensors.index.json")


def save_model(model: Any, folder: PathLike, *, tokenizer: Any = None) -> None:
    """Writes a transformers model as a Hugging Face folder, which :func:`load_model` opens.

    A model that is already in ``folder`` is replaced in one step, and other files there are kept.

    Args:
        tokenizer: saved beside the model. By default, that of the checkpoint the model came from.
    """
    from transformers import PreTrainedModel

    from opkiln._checkpoints.build import quiet_transformers

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; "
            "save any other module through its state_dict()"
        )
    target = Path(folder).expanduser().resolve()
    check_destination(target)
    try:
        with _replacing_model(target) as staged, quiet_transformers():
            model.save_pretrained(staged, max_shard_size="5GB")
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
            elif (source := _source_of(model)) is not None:
                for name, data in tokenizer_files(source).items():
                    (staged / name).write_bytes(data)
    except safetensors.SafetensorError as error:
        raise OSError(f"can't write {folder}: {error}") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(folder)) from error


def check_destination(folder: Path) -> None:
    """Refuses a bad one before the long work that would fill it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"can't write {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"can't write {folder}: {nearest} is read-only")


def _source_of(model: Any) -> Path | None:
    """Where the model was loaded from, if that is on this machine."""
    import huggingface_hub

    name = model.name_or_path
    if name and Path(name).exists():
        return Path(name)
    with contextlib.suppress(ValueError):  # It is no hub id either.
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, _CONFIG), str):
            return Path(cached).parent
    return None


@contextlib.contextmanager
def _replacing_model(target: Path) -> Iterator[Path]:
    """An empty folder, whose files take the place of the model in ``target`` once all is well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Only a folder that holds a model must be swapped, which a mount point can't be.
    fills = target.exists() and not any(_matches(path, _MODEL_FILES) for path in target.iterdir())
    staged = (target if fills else target.parent) / f".{secrets.token_hex(8)}.partial"
    staged.mkdir()
    try:
        yield staged
        for path in (*staged.iterdir(), staged):
            _flush(path)
        if fills:
            # It is no model until it has a config.
            for path in sorted(staged.iterdir(), key=lambda path: path.name == _CONFIG):
                path.replace(target / path.name)
        elif target.exists():
            _link_other_files(target, staged)
            _swap(staged, target)
        else:
            staged.rename(target)
        _flush(staged.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(map(Path(path.name.lower()).match, patterns))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link_other_files(old: Path, new: Path) -> None:
    stale = _MODEL_FILES + (TOKENIZER_FILES if tokenizer_files(new) else ())
    replaced = [p.name for p in old.iterdir() if _matches(p, stale) or (new / p.name).exists()]

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _names: replaced if Path(folder) == old else [],
        copy_function=link,
        dirs_exist_ok=True,
    )


def _swap(staged: Path, target: Path) -> None:
    """Leaves the old folder at ``staged``."""
    here = Path.cwd()
    if not _exchange(os.fsencode(staged), os.fsencode(target)):
        # A crash between these steps leaves the old folder whole, under this name.
        aside = target.rename(target.with_name(f"{target.name}.{secrets.token_hex(4)}.old"))
        try:
            staged.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        aside.rename(staged)
    if here.is_relative_to(target):
        os.chdir(here)


def _exchange(first: bytes, second: bytes) -> bool:
    """Swaps two names in one step, where the system and the file system can."""
    libc = ctypes.CDLL(None)
    swap, working_directory = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD.
    if hasattr(libc, "renameat2"):
        return libc.renameat2(working_directory, first, working_directory, second, swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(first, second, swap) == 0
