"""The checkpoint that a model came from."""

import contextlib
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opkiln._checkpoints.contents import Contents
from opkiln._checkpoints.names import CONFIG
from opkiln._checkpoints.tokenizer import tokenizer_files

# Read with the weights, since the folder may hold another model by the time they are wanted.
_tokenizers: weakref.WeakKeyDictionary[Any, Mapping[str, bytes]] = weakref.WeakKeyDictionary()


def record_origin(model: Any, contents: Contents) -> None:
    model.name_or_path = model.config.name_or_path = str(contents.source)
    _tokenizers[model] = contents.tokenizer_files


def source_of(model: Any) -> Path | None:
    """The folder or GGUF that the model was loaded from, if that is on this machine."""
    return local_copy_of(model.name_or_path)


def local_copy_of(name: str) -> Path | None:
    import huggingface_hub

    if name and Path(name).exists():
        return Path(name).absolute()
    with contextlib.suppress(ValueError):  # It is no hub id either.
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, CONFIG), str):
            return Path(cached).parent
    return None


def tokenizer_files_of(model: Any, source: Path | None = None) -> Mapping[str, bytes]:
    if model in _tokenizers:
        return _tokenizers[model]
    source = source or source_of(model)
    return {} if source is None else tokenizer_files(source)
