"""Turns tokens into text, as src/text does: each token is some bytes, whatever its neighbours."""

import codecs
import functools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

from tokenizers import Tokenizer

_SPARE = iter(range(256, 512))
# GPT-2's: a printable byte stands for itself, and the others take the codes from 256.
BYTE_CHARACTERS = [
    b if chr(b).isprintable() and b != ord(" ") else next(_SPARE) for b in range(256)
]
_BYTE_OF = {chr(code): byte for byte, code in enumerate(BYTE_CHARACTERS)}
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-Fa-f]{2})>")


class TokenTexts(dict[int, bytes]):
    """Each token's bytes in the middle of a text, worked out when first asked for."""

    def __init__(self, tokenizer: Tokenizer, silent: Collection[int]) -> None:
        super().__init__(dict.fromkeys(silent, b""))
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        # Models often have more rows than their tokenizer has tokens.
        self.count = max([tokenizer.get_vocab_size(False), *(token + 1 for token in self._added)])
        decoder = tokenizer.decoder and json.loads(tokenizer.decoder.__getstate__())
        try:
            self._steps: list[Callable[[bytes], bytes]] | None = _steps_of(decoder)
        except ValueError:
            self._steps = None
        self.is_exact = self._steps is not None

    def __missing__(self, token: int) -> bytes:
        self[token] = text = self._decode(token) if 0 <= token < self.count else b""
        return text

    def name_of(self, token: int) -> str:
        """Its spelling in the vocabulary, which even a silent one has."""
        return self._tokenizer.id_to_token(token) or ""

    def _decode(self, token: int) -> bytes:
        if self._steps is None:  # Such as WordPiece, which puts a space before all but the first.
            once, twice = (self._tokenizer.decode([token] * n, False) for n in (1, 2))
            return str(twice[len(once) :]).encode()
        spelling = self.name_of(token)
        text = functools.reduce(lambda text, step: step(text), self._steps, spelling.encode())
        # An added token is spelled as it reads, even if each of its letters can stand for a byte.
        is_word = token in self._added and len(spelling) > 1
        is_broken = is_word and text.decode(errors="ignore").encode() != text
        return spelling.encode() if is_broken else text


def _steps_of(part: dict[str, Any] | None) -> list[Callable[[bytes], bytes]]:
    """``part`` is the decoder of a tokenizer.json."""
    match part:
        case {"decoders": parts}:
            # Once tokens are fused, only the ends of the whole text are stripped.
            fused = next((i for i, it in enumerate(parts) if it["type"] == "Fuse"), len(parts))
            kept = parts[:fused] + [it for it in parts[fused + 1 :] if it["type"] != "Strip"]
            return [step for inner in kept for step in _steps_of(inner)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return [lambda text: text.replace(old.encode(), new.encode())]
        case {"type": "Metaspace", "replacement": space}:
            return [lambda text: text.replace(space.encode(), b" ")]
        case {"type": "ByteFallback"}:
            return [_from_byte_token]
        case {"type": "ByteLevel"}:
            return [_from_byte_characters]
        case {"type": "Fuse"}:
            return []
        case _:
            raise ValueError("the decoder is not supported")


def _from_byte_token(text: bytes) -> bytes:
    found = _BYTE_TOKEN.fullmatch(text)
    return bytes([int(found[1], 16)]) if found else text


def _from_byte_characters(text: bytes) -> bytes:
    try:
        return bytes([_BYTE_OF[character] for character in text.decode()])
    except (KeyError, UnicodeDecodeError):
        return text


class TextStream:
    """Gives out text as tokens come, but never part of a character. Bad bytes become U+FFFD."""

    def __init__(self, texts: TokenTexts) -> None:
        self._texts = texts
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def push(self, token: int) -> str:
        return self._decode(self._texts[token])

    def finish(self) -> str:
        return self._decode(b"", True)
