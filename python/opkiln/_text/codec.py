"""A model's way from text to ids and back. ``opkiln._text.codecs`` makes one."""

import json
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from opkiln._checkpoints.tokenizer import TokenizerSpec
from opkiln._text import methods
from opkiln._text.compile.pieces import compile_template
from opkiln._text.compile.tables import pack_tables
from opkiln._text.compile.vocabulary import tokenizer_tables
from opkiln._text.encoder import Encoder, check_fits
from opkiln._text.frame import Frame
from opkiln._text.markers import Markers, Start, Stretch
from opkiln._text.stream import TextStream, TokenTexts
from opkiln._text.template import ChatTemplate, Messages

MAX_PROMPT_BYTES = 2**24
# Past its first MiB, a prompt may have this many bytes for each token of the context. That is
# several times what any real text takes, and needs no tokenizing to check.
_FREE_BYTES, _BYTES_PER_TOKEN = 2**20, 32


class Codec:
    """Where a method takes ``limit``, the context, it refuses early a text that is far too long.

    The caller still checks the number of ids that it gets.
    """

    def __init__(self, spec: TokenizerSpec, one_message: Frame | None = None) -> None:
        """Takes over ``spec``. ``one_message`` is all that text format 1 keeps of a template."""
        tokenizer, source = spec.tokenizer, spec.chat_template
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.definition, self._named_tokens = tokenizer.to_str(), spec.named_tokens
        self._template = ChatTemplate(source, spec.named_tokens, tokenizer) if source else None
        self._one_message = one_message
        self._markers = self._template.markers if self._template else Markers(tokenizer)
        self._raw = Frame.of_tokenizer(tokenizer)
        self.texts = TokenTexts(tokenizer, self._markers.silent)
        self._encoder = Encoder(tokenizer, self._markers.tokens)

        self.has_chat_template = bool(source or one_message)
        self.start_tokens = self._raw.ids_before
        stop = tokenizer.token_to_id(spec.named_tokens.get("eos_token", ""))
        self.stop_tokens: list[int] = [] if stop is None else [stop]

    def encode_text(self, text: str) -> list[int]:
        """The ids of plain text of any length, with no BOS or EOS."""
        return self._encoder.encode([Stretch(text, Start.NOTHING)])

    def encode_raw(self, text: str, special: bool = False, limit: int | None = None) -> list[int]:
        """With BOS if the tokenizer adds it. Only with ``special`` can the text hold markers."""
        _check_texts([text], limit)
        if not special:
            return self._encoder.encode(self._raw.around(text), limit)
        ids, start = self._encoder.encode(self._markers.split(text), limit), self.start_tokens
        return start * (ids[: len(start)] != start) + ids + self._raw.ids_after

    def encode_chat(self, messages: Messages, limit: int | None = None) -> list[int]:
        """The ids of a conversation, up to where the model's answer starts."""
        check_fits(len(messages), limit)
        _check_messages(messages)
        _check_texts((message.get("content") or "" for message in messages), limit)
        if self._template:
            return self._encoder.encode(self._markers.split(self._template.render(messages)), limit)
        if not self._one_message:
            raise ValueError("the model has no chat template, so it can only continue a raw text")
        if [message["role"] for message in messages] != ["user"]:
            raise ValueError(
                "this program takes one user message; for a conversation, export the model again"
            )
        return self._encoder.encode(self._one_message.around(messages[0]["content"]), limit)

    def stream(self) -> TextStream:
        return TextStream(self.texts)

    def constants(self) -> dict[str, Any]:
        """The constant methods of a .pte. Says on stderr what C++ can't serve."""
        source = self._template and self._template.source
        config = json.dumps({"named_tokens": self._named_tokens, "chat_template": source})
        constants = {
            methods.TOKENIZER_JSON: pack_tables([zlib.compress(self.definition.encode())]),
            methods.TOKENIZER_CONFIG: pack_tables([zlib.compress(config.encode())]),
            methods.RAW_TEMPLATE: self._raw.pack(),
        }
        try:
            constants[methods.TOKENIZER_TABLES] = tokenizer_tables(self.definition, self._markers)
        except ValueError as error:
            _say(f"opkiln-run will take only ids, as it can't run the tokenizer: {error}")
            return constants
        constants[methods.MARKERS] = self._markers.pack()
        if self._template:
            constants[methods.CHAT_PIECES], gaps = compile_template(self._template)
            if gaps:
                _say(f"with this chat template, opkiln-run will refuse {'; '.join(gaps)}")
        return constants


def _say(message: str) -> None:
    print(f"opkiln: {message}", file=sys.stderr)


def _check_messages(messages: Messages) -> None:
    if not messages:
        raise ValueError("the conversation has no message")
    for at, message in enumerate(messages):
        fields = dict(message) if isinstance(message, Mapping) else {}
        if fields.get("tool_calls") and fields.get("content") is None:
            fields["content"] = ""
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise ValueError(f'message {at} must have a "role" and a "content" that are text')
        # Templates print it, so it must not be able to hold a marker.
        if not re.fullmatch(r"\w+", fields["role"], re.ASCII):
            raise ValueError(f"the role of message {at} must be a word, got {fields['role']!r:.80}")


def _check_texts(texts: Iterable[str], limit: int | None) -> None:
    try:
        size = sum(len(text[: MAX_PROMPT_BYTES + 1].encode()) for text in texts)
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if size > MAX_PROMPT_BYTES:
        raise ValueError(f"the prompt must be at most {MAX_PROMPT_BYTES} bytes")
    if limit is not None and size > _FREE_BYTES + _BYTES_PER_TOKEN * limit:
        raise ValueError(f"the prompt has {size} bytes, but the context limit is {limit} tokens")
