"""What a program carries, beside the model, to generate text by itself."""

from typing import Any

from opkiln._text import methods
from opkiln._text.codec import Codec


def stop_tokens(model: Any, codec: Codec | None = None) -> list[int]:
    """The model's and its tokenizer's, since the places that name them often disagree."""
    found = set(codec.stop_tokens if codec else ())
    for source in (getattr(model, "generation_config", None), model.config):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return sorted(found)


def text_constants(model: Any, codec: Codec | None = None) -> dict[str, Any]:
    """The ``constants`` of ``export_decoder``. Says on stderr what had to be left out."""
    constants = codec.constants() if codec else {}
    if stops := stop_tokens(model, codec):
        constants[methods.STOP_TOKENS] = stops
    return constants
