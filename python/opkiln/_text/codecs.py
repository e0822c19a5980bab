"""Makes the codec of a checkpoint, a model or a program. Each gives None for no tokenizer."""

import contextlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from opkiln._base.files import PathLike
from opkiln._checkpoints.contents import Contents
from opkiln._checkpoints.origin import tokenizer_files_of
from opkiln._checkpoints.settings import CheckpointError
from opkiln._checkpoints.source import locate
from opkiln._checkpoints.tokenizer import TokenizerSpec, read_tokenizer, spec_of
from opkiln._text import methods
from opkiln._text.codec import Codec
from opkiln._text.compile.tables import unpack_tables
from opkiln._text.frame import Frame

_MAX_TOKENIZER_BYTES = 2**28


def codec_of_checkpoint(contents: Contents) -> Codec | None:
    source = contents.source or contents.path
    spec = read_tokenizer(contents.tokenizer_files, source, contents.config.values)
    return Codec(spec) if spec else None


def codec_of_model(model: Any, tokenizer: Any = None) -> Codec | None:
    """That of a transformers ``tokenizer``, or of the checkpoint that the model came from."""
    if tokenizer is not None:
        return Codec(spec_of(tokenizer))
    if not model.name_or_path:
        return None
    source = None
    with contextlib.suppress(FileNotFoundError, CheckpointError):  # It may have gone since.
        source = locate(model.name_or_path, weights=False)
    files = tokenizer_files_of(model, source)
    spec = read_tokenizer(files, source or Path(model.name_or_path), model.config.to_dict())
    return Codec(spec) if spec else None


def codec_of_program(read_constant: Callable[[str], Any], path: PathLike) -> Codec | None:
    """``read_constant`` gives the value of a constant method, or None if there is none."""

    def unpack(method: str, read: Callable[[Any], Any]) -> Any:
        packed = read_constant(method)
        try:
            return None if packed is None else read(packed)
        except Exception as error:  # The tokenizers package raises plain Exception.
            raise ValueError(f"{path}: {method} is damaged: {error}") from None

    tokenizer = unpack(methods.TOKENIZER_JSON, lambda it: Tokenizer.from_str(_text_of(it)))
    if tokenizer is None:
        return None
    spec = unpack(
        methods.TOKENIZER_CONFIG, lambda it: TokenizerSpec(tokenizer, **json.loads(_text_of(it)))
    )
    one_message = unpack(methods.CHAT_TEMPLATE, Frame.unpack)
    return Codec(spec or TokenizerSpec(tokenizer, {}, None), one_message)


def _text_of(packed: Any) -> str:
    (compressed,) = unpack_tables(packed)
    return zlib.decompressobj().decompress(compressed, _MAX_TOKENIZER_BYTES).decode()
