"""Decides which files a write may replace: the old model's own, and never its source's."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from opkiln._base.files import check_not_input, check_replaceable, target_of
from opkiln._checkpoints import names
from opkiln._checkpoints.lone_tokenizer import lone_tokenizer
from opkiln._checkpoints.replacement import under_way
from opkiln._checkpoints.settings import CheckpointError, Settings, find_file

_USUAL_WEIGHTS = (names.WEIGHTS, names.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# What our commands write, which may lie in a model's folder without being a part of it.
_OUTPUT_SUFFIXES = (".pte", ".png", ".svg", ".pdf")


def _read_if_valid(path: Path | None) -> Settings:
    if path is not None and path.is_file():
        with contextlib.suppress(CheckpointError):
            return Settings.read(path)
    return Settings({}, path or Path())


def _shards_of(index: Path) -> list[Path]:
    files = _read_if_valid(index).values.get("weight_map")
    listed = filter(names.is_inside, files.values() if isinstance(files, dict) else ())
    return [index.parent / name for name in set(listed)]


def _holds_model(folder: Path) -> bool:
    config = _read_if_valid(find_file(folder, names.CONFIG))
    has_other_weights = "transformers_version" in config and any(folder.glob("*.safetensors"))
    return "model_type" in config and bool(find_file(folder, *_USUAL_WEIGHTS) or has_other_weights)


def _is_word_list(path: Path) -> bool:
    """Whether this is a vocab.txt that the tokenizer beside it has no use for."""
    tokenizer = find_file(path.parent, "tokenizer.json") if path.name == "vocab.txt" else None
    return tokenizer is not None and b'"WordPiece"' not in tokenizer.read_bytes()


def old_model_files(folder: Path) -> list[Path]:
    """The files of the model in ``folder``. Refuses a user's file that a loader takes for one."""
    found = [path for path in sorted(folder.iterdir()) if path.name.lower() in names.MODEL_FILES]
    found += folder.glob(f"{names.TEMPLATES}/*.jinja")
    for path in found:
        check_replaceable(path)
    if lone := lone_tokenizer(folder):
        found = [path for path in found if path not in lone]
    if found and not _holds_model(folder):
        raise not_of_a_model(found[0])
    if adapter := find_file(folder, *names.ADAPTER_FILES):
        raise FileExistsError(f"can't write a model beside {adapter}: that adapter would change it")
    if index := find_file(folder, names.INDEX):
        found += [path for path in _shards_of(index) if path.suffix == ".safetensors"]
    return [path for path in found if not _is_word_list(path)]


def not_of_a_model(path: Path) -> FileExistsError:
    return FileExistsError(
        f"can't write a model to {path.parent}: its {path.name} is not part of a model there. "
        "Move that file, or choose another folder"
    )


def check_destination(folder: Path, sources: Iterable[Path] = ()) -> None:
    """Refuses a bad folder for a model, before the long work that would fill it."""
    folder = folder if folder.exists() else target_of(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"can't write {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"can't write {folder}: {nearest} is read-only")
    if not folder.exists():
        return
    sources = list(sources)
    check_not_input(folder, sources)
    if stopped := under_way(folder):
        replaced = [folder / name for name in stopped.new + stopped.stale]
    else:
        replaced = old_model_files(folder)
    inputs = {_identity(path): path for source in sources for path in _source_files(source)}
    for path in replaced:
        if path.exists() and (same := inputs.get(_identity(path))):
            check_not_input(path, [same])


def check_spares_sources(output: Path, sources: Iterable[Path]) -> None:
    """Refuses to write a file that is, or would become, part of one of these checkpoints."""
    target = target_of(output)
    for source in sources:
        check_not_input(output, _source_files(source))
        if target.name.lower() in (*names.MODEL_FILES, *names.ADAPTER_FILES):
            check_not_input(target.parent, [source])


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _source_files(source: Path) -> list[Path]:
    """All of a checkpoint's files, whether or not opkiln reads them."""
    if source.is_dir():
        files = [path for path in source.iterdir() if path.suffix.lower() not in _OUTPUT_SUFFIXES]
        indexes = [path for path in files if path.name.lower().endswith(".index.json")]
        files += [shard for index in indexes for shard in _shards_of(index)]
        files += source.glob(f"{names.TEMPLATES}/*")
    else:
        files = [source.with_name(name) for name in names.numbered_parts(source.name)]
    return [path for path in files if path.is_file()]
