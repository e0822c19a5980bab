"""Makes the codec of a checkpoint, a model or a program. Each gives None for no tokenizer."""

import zlib
from collections.abc import Callable
from typing import Any

from opkiln._base.files import PathLike
from opkiln._checkpoints.contents import Contents
from opkiln._checkpoints.tokenizer import find_tokenizer
from opkiln._text import methods
from opkiln._text.codec import Codec, tokenizer_json
from opkiln._text.compile.tables import unpack_tables
from opkiln._text.template import Template, chat_template, raw_template

_MAX_TOKENIZER_BYTES = 2**28


def codec_of_checkpoint(contents: Contents) -> Codec | None:
    return _codec_of(find_tokenizer(contents.source or contents.path))


def codec_of_model(model: Any, tokenizer: Any = None) -> Codec | None:
    """That of a transformers ``tokenizer``, or of the checkpoint that the model came from."""
    if tokenizer is None and model.name_or_path:
        tokenizer = find_tokenizer(model.name_or_path)
    return _codec_of(tokenizer)


def codec_of_program(read_constant: Callable[[str], Any], path: PathLike) -> Codec | None:
    """``read_constant`` gives the value of a constant method, or None if there is none."""

    def unpack(method: str, read: Callable[[Any], Any]) -> Any:
        packed = read_constant(method)
        try:
            return None if packed is None else read(packed)
        except (ValueError, zlib.error) as error:
            raise ValueError(f"{path}: {method} is damaged: {error}") from None

    if (definition := unpack(methods.TOKENIZER_JSON, _definition_of)) is None:
        return None
    raw = unpack(methods.RAW_TEMPLATE, Template.unpack)
    return Codec(definition, raw, unpack(methods.CHAT_TEMPLATE, Template.unpack), [])


def _definition_of(packed: Any) -> str:
    (compressed,) = unpack_tables(packed)
    return zlib.decompressobj().decompress(compressed, _MAX_TOKENIZER_BYTES).decode()


def _codec_of(tokenizer: Any) -> Codec | None:
    if tokenizer is None:
        return None
    stops = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    templates = raw_template(tokenizer), chat_template(tokenizer)
    return Codec(tokenizer_json(tokenizer), *templates, stops)
