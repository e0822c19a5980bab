"""What a program carries, beside the model, to generate text by itself."""

import sys
import zlib
from typing import Any

from opkiln._text import methods
from opkiln._text.codec import tokenizer_json
from opkiln._text.compile.tables import pack_tables
from opkiln._text.compile.vocabulary import tokenizer_tables
from opkiln._text.template import chat_template, raw_template


def stop_tokens(model: Any, tokenizer: Any = None) -> list[int]:
    """Checkpoints name them in up to three places, which often disagree."""
    sources = (getattr(model, "generation_config", None), model.config, tokenizer)
    found: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return sorted(found)


def text_constants(model: Any, tokenizer: Any = None) -> dict[str, Any]:
    """The ``constants`` of ``export_decoder``. Says on stderr what had to be left out."""
    constants: dict[str, Any] = {}
    if stops := stop_tokens(model, tokenizer):
        constants[methods.STOP_TOKENS] = stops
    if tokenizer is None:
        return constants
    definition = tokenizer_json(tokenizer)
    constants[methods.TOKENIZER_JSON] = pack_tables([zlib.compress(definition.encode())])
    constants[methods.RAW_TEMPLATE] = raw_template(tokenizer).pack()
    try:
        constants[methods.TOKENIZER_TABLES] = tokenizer_tables(definition)
    except ValueError as error:
        print(
            f"opkiln: opkiln-run will take only ids, as it can't run the tokenizer: {error}",
            file=sys.stderr,
        )
    try:
        if template := chat_template(tokenizer):
            constants[methods.CHAT_TEMPLATE] = template.pack()
    except ValueError as error:
        print(f"opkiln: prompts will go to the model as they are: {error}", file=sys.stderr)
    return constants
