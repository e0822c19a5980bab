"""Markers: the tokens that give a conversation its form, which a user's text must not spell.

They are the special tokens, and the other added tokens that the chat template uses. Before text
goes into the template, the characters with which a marker starts or ends are swapped for
surrogates, which no valid text holds. Any marker in the result is then the template's own.
"""

import enum
import functools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from opkiln._text.compile.tables import pack_tables, rows_table

# Unicode's White_Space. Python's str.strip also takes ASCII's four separators.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_FIRST_STAND_IN = 0xD810  # Those below it are the slots of compile/pieces.py.


class Start(enum.Enum):
    """What comes before a stretch of text, which decides whether SentencePiece adds a space."""

    NOTHING = enum.auto()
    MARKER = enum.auto()
    JOINED_MARKER = enum.auto()  # One that the tokenizer would find after adding that space.


class Stretch(NamedTuple):
    """Plain text between markers."""

    text: str
    start: Start


Part = int | Stretch


class Markers:
    def __init__(
        self, tokenizer: Tokenizer, template: str = "", turns: str = "", ends: Collection[str] = ()
    ) -> None:
        """
        Args:
            template: the chat template's source, and what it renders.
            turns: a plain conversation as it renders it.
            ends: the spellings of the tokens that start and end a text.
        """
        self._added = {
            token: added
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if added.special or (added.content.strip() and added.content in template)
        }
        self.tokens = set(self._added)
        special = {it.content: token for token, it in self._added.items() if it.special}
        # These an assistant's turn can't hold. It keeps the others, which the model may write.
        self._of_turns = [it for it in special if it.strip() and (it in turns or it in ends)]
        # Reasoning and tool calls must show in an answer, so that it can be passed back.
        self.silent = {
            token
            for spelling, token in special.items()
            if spelling in self._of_turns or not (spelling in template or _is_thought(spelling))
        }

        normalizer = tokenizer.normalizer
        adds_space = normalizer is not None and len(normalizer.normalize_str("a")) > 1
        self._joined = {token for token, it in self._added.items() if it.normalized and adds_space}
        self._by_spelling = {f" {self._added[token].content}": token for token in self._joined}
        self._by_spelling |= {added.content: token for token, added in self._added.items()}

        spellings = filter(None, (added.content.strip() for added in self._added.values()))
        edges = sorted({spelling[at] for spelling in spellings for at in (0, -1)})
        self._stand_ins = {edge: chr(_FIRST_STAND_IN + at) for at, edge in enumerate(edges)}

    def hide(self, text: str, role: str) -> str:
        """Makes ``text`` unable to spell a marker that a message of this role may not hold."""
        if role == "assistant":
            for spelling in self._of_turns:
                edge = spelling.lstrip()[0]
                text = text.replace(spelling, spelling.replace(edge, self._stand_ins[edge], 1))
            return text
        for edge, stand_in in self._stand_ins.items():
            text = text.replace(edge, stand_in)
        return text

    def reveal(self, text: str) -> str:
        for edge, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, edge)
        return text

    def are_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def split(self, text: str) -> Iterator[Part]:
        """The markers in ``text``, and between them the rest, with what was hidden revealed."""
        done, start, strips_start = 0, Start.NOTHING, False

        def stretch(end: int | None, strips_end: bool) -> list[Stretch]:
            rest = text[done:end].lstrip(_WHITE_SPACE * strips_start)
            rest = rest.rstrip(_WHITE_SPACE * strips_end)
            return [Stretch(self.reveal(rest), start)] if rest else []

        for found in self._pattern.finditer(text):
            token = self._by_spelling[found[0]]
            yield from stretch(found.start(), self._added[token].lstrip)
            yield token
            done, strips_start = found.end(), self._added[token].rstrip
            start = Start.JOINED_MARKER if token in self._joined else Start.MARKER
        yield from stretch(None, strips_end=False)

    def pack(self) -> torch.Tensor:
        """For src/text/markers.cpp."""
        spellings = (
            [token, self._added[token].lstrip, self._added[token].rstrip, *map(ord, spelling)]
            for spelling, token in self._by_spelling.items()
        )
        of_turns = ([*map(ord, spelling)] for spelling in self._of_turns)
        return pack_tables([rows_table(spellings), sorted(self._joined), rows_table(of_turns)])

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(filter(None, self._by_spelling), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _is_thought(spelling: str) -> bool:
    return "think" in spelling.lower()
