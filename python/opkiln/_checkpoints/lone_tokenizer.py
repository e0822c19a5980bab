"""A tokenizer that was saved into a folder before its model, and so belongs to no old one."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from opkiln._checkpoints import names
from opkiln._checkpoints.settings import CheckpointError, Settings, find_file

_WEIGHTS_SUFFIXES = (".safetensors", ".gguf", ".onnx")


def lone_tokenizer(folder: Path) -> list[Path]:
    """Its files, or none if the folder has no tokenizer, or a model whose tokenizer it may be."""
    if not folder.is_dir() or find_file(folder, names.CONFIG, "pytorch_model.bin"):
        return []
    paths = [*sorted(folder.iterdir()), *folder.glob(f"{names.TEMPLATES}/*.jinja")]
    if any(path.suffix.lower() in _WEIGHTS_SUFFIXES for path in paths):
        return []
    if not find_file(folder, "tokenizer.json") and not _has_older_tokenizer(folder):
        return []
    return [it for it in paths if it.name.lower() in names.TOKENIZER_FILES or it.parent != folder]


def _has_older_tokenizer(folder: Path) -> bool:
    """A vocab.txt alone may be any list of words."""
    config = find_file(folder, "tokenizer_config.json")
    if config is not None and config.is_file() and find_file(folder, *names.VOCABULARIES):
        with contextlib.suppress(CheckpointError):
            return "tokenizer_class" in Settings.read(config)
    return False


def check_serves(folder: Path, own: Mapping[str, bytes], vocabulary_size: int | None) -> None:
    """Refuses the folder's tokenizer if it is evidently another model's.

    ``own`` has the files of the model's tokenizer. The folder's may have added tokens to that.
    """
    from opkiln._checkpoints.tokenizer import read_tokenizer, tokenizer_files

    files = tokenizer_files(folder)
    found, wanted = (
        read_tokenizer(it, folder, {}) if "tokenizer.json" in it else None for it in (files, own)
    )
    if found and wanted:
        fits = wanted.tokenizer.get_vocab().items() <= found.tokenizer.get_vocab().items()
    elif found and vocabulary_size:
        fits = found.tokenizer.get_vocab_size(with_added_tokens=False) <= vocabulary_size
    else:
        fits = True
    if not fits:
        raise other_tokenizer(folder)


def other_tokenizer(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"can't write a model to {folder}: the tokenizer there is not this model's. "
        "Move its files, or choose another folder"
    )
