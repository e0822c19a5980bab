"""A checkpoint's tokenizer, whether it lies beside the weights or inside a GGUF."""

import codecs
import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

from opkiln._base.files import PathLike
from opkiln._checkpoints.settings import CheckpointError
from opkiln._checkpoints.source import locate, read_config

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
)


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for path in folder.iterdir() if any(map(Path(path.name.lower()).match, patterns))]


def has_tokenizer(path: Path) -> bool:
    if path.is_dir():
        return bool(_files(path, _VOCABULARIES))
    from opkiln._checkpoints.formats.gguf_file import read_file

    return read_file(path)[0].get("tokenizer.ggml.model", str, "none") not in ("none", "no_vocab")


def find_tokenizer(path_or_hub_id: PathLike) -> Any:
    """None for a checkpoint that holds none, where transformers would make up an empty one."""
    from transformers import AutoTokenizer

    from opkiln._checkpoints.build import make_config

    path = locate(path_or_hub_id, weights=False)
    if not has_tokenizer(path):
        return None
    try:
        if not path.is_dir():
            from opkiln._checkpoints.formats.gguf_file import parts_of

            return AutoTokenizer.from_pretrained(path.parent, gguf_file=parts_of(path.name)[0])
        with tempfile.TemporaryDirectory() as clean:
            copy_tokenizer(path, Path(clean))
            config = make_config(read_config(path))
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
    except CheckpointError:
        raise
    except Exception as error:  # The tokenizers package raises plain Exception.
        raise CheckpointError(path, f"its tokenizer can't be loaded: {error}") from error
    tokenizer.name_or_path = str(path)
    return tokenizer


def copy_tokenizer(source: Path, folder: Path) -> None:
    """Text files arrive as transformers needs them: in lower case and with no byte-order mark."""
    if not source.is_dir():
        if (tokenizer := find_tokenizer(source)) is not None:
            tokenizer.save_pretrained(folder)
        return
    for path in _files(source, TOKENIZER_FILES):
        target = folder / path.name.lower()
        if target.suffix in (".json", ".jinja", ".txt"):
            target.write_text(read_text(path), encoding="utf-8")
        else:
            shutil.copyfile(path, target)


def read_text(path: Path, most_characters: int | None = None) -> str:
    """UTF-8, or what its byte-order mark says, with any line endings."""
    try:
        with path.open("rb") as file:  # Only once, since it may be a pipe.
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, encoding="utf-16" if is_wide else "utf-8-sig")
            return text.read(most_characters)
    except UnicodeDecodeError as error:
        raise CheckpointError(path, f"it is not UTF-8 text: {error}") from None
