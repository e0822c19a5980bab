"""Turns a prompt into tokens, and tokens into a stream of text."""

import secrets
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from opkiln._text import methods
from opkiln._text.compile.tables import pack_tables
from opkiln._text.compile.vocabulary import tokenizer_tables
from opkiln._text.template import Template

MAX_PROMPT_BYTES = 2**24


def tokenizer_json(tokenizer: Any) -> str:
    """The definition of a transformers tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    return tokenizer.backend_tokenizer.to_str()


class Encoder:
    def __init__(self, definition: str) -> None:
        try:
            self._tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # The library has no exception type of its own.
            raise ValueError(f"can't read the tokenizer: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # They are then read as plain text.
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token for token, spelling in added.items() if spelling.special}
        if unknown := getattr(self._tokenizer.model, "unk_token", None):
            self._special.discard(self._tokenizer.token_to_id(unknown))
        # Stands in for a special token that comes before the text.
        self._separator = f"\0{secrets.token_hex(16)}"
        self._tokenizer.add_tokens([AddedToken(self._separator, normalized=False)])
        self._separator_id = self._tokenizer.token_to_id(self._separator)
        self._anchor = self.encode("a")
        self._anchor_length = len(self._tokenizer.decode(self._anchor))

    def encode(self, text: str, starts_text: bool = True) -> list[int]:
        """No text gives a special token, except the one for unknown characters."""
        lead = "" if starts_text else self._separator
        ids = self._tokenizer.encode(lead + text, add_special_tokens=False).ids[bool(lead) :]
        return [part for token in ids for part in self._as_plain(token)]

    def encode_prompt(self, prompt: str, template: Template) -> list[int]:
        try:
            size = len(prompt.encode())
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        if size > MAX_PROMPT_BYTES:
            raise ValueError(f"the prompt must be at most {MAX_PROMPT_BYTES} bytes")
        ids = self.encode(template.text_around(prompt), template.starts_text)
        return template.ids_before + ids + template.ids_after

    def decode(self, tokens: list[int]) -> str:
        """As a continuation: a leading space, which SentencePiece would drop, is kept."""
        known = [token for token in tokens if token != self._separator_id]
        return self._tokenizer.decode(self._anchor + known)[self._anchor_length :]

    def _as_plain(self, token: int) -> list[int]:
        """A vocabulary's own merges can spell a special token. Its characters replace it."""
        if token not in self._special:
            return [token]
        spelling, model = self._tokenizer.id_to_token(token) or "", self._tokenizer.model
        return [part.id for character in spelling for part in model.tokenize(character)]


class TextStream:
    """Gives out text as tokens come, but never part of a character."""

    def __init__(self, codec: Encoder) -> None:
        self._codec = codec
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._codec.decode(self._held)
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._held.clear()
        return text

    def finish(self) -> str:
        held, self._held = self._held, []
        return self._codec.decode(held)


class Codec:
    """A model's way from text to ids and back. ``opkiln._text.codecs`` makes them."""

    def __init__(
        self, definition: str, raw: Template, chat: Template | None, stop_tokens: list[int]
    ) -> None:
        self._definition, self._encoder = definition, Encoder(definition)
        self._raw, self._chat = raw, chat
        self.has_chat_template = chat is not None
        self.stop_tokens = stop_tokens

    def encode_raw(self, text: str, special: bool = False, limit: int | None = None) -> list[int]:
        return self._encoder.encode_prompt(text, self._raw)

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], limit: int | None = None
    ) -> list[int]:
        if self._chat is None or [message["role"] for message in messages] != ["user"]:
            raise ValueError("the chat template serves only one message, the user's")
        return self._encoder.encode_prompt(messages[0]["content"], self._chat)

    def stream(self) -> TextStream:
        return TextStream(self._encoder)

    def constants(self) -> dict[str, Any]:
        """The constant methods of a .pte. Says on stderr what C++ can't serve."""
        constants = {
            methods.TOKENIZER_JSON: pack_tables([zlib.compress(self._definition.encode())]),
            methods.RAW_TEMPLATE: self._raw.pack(),
        }
        if self._chat:
            constants[methods.CHAT_TEMPLATE] = self._chat.pack()
        try:
            constants[methods.TOKENIZER_TABLES] = tokenizer_tables(self._definition)
        except ValueError as error:
            print(
                f"opkiln: opkiln-run will take only ids, as it can't run the tokenizer: {error}",
                file=sys.stderr,
            )
        return constants
