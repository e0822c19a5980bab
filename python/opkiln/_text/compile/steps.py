"""A tokenizer's normalizer and pre-tokenizer, as the steps of src/text/steps.cpp."""

import enum
import functools
import unicodedata
from collections.abc import Iterator
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from opkiln._text.compile.patterns import CharacterClass, Patterns, all_characters, class_of
from opkiln._text.stream import BYTE_CHARACTERS

Step = list[int]

_BEHAVIORS = ("Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous")
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Later planes hold only ideographs, tags and private use.
_SCRIPTS_END = 0x20000
_IDEOGRAPHS_END = 0x30000
_LAST_MARK = "\N{COMBINING GREEK YPOGEGRAMMENI}"  # The one mark that sorts after all others.


class _Op(enum.IntEnum):
    COMPOSE = 0
    PREPEND = 1  # The text.
    ENSURE_PREFIX = 2  # A character, and whether only the very start of the text gets it.
    REPLACE = 3  # The length of the old text, the old text, the new one.
    SPLIT = 4  # A behavior, whether matches and the rest swap roles, a pattern.
    TO_BYTES = 5  # The character that stands for each byte.


def steps_of(part: dict[str, Any] | None, patterns: Patterns) -> Iterator[Step]:
    """``part`` is the normalizer or the pre-tokenizer of a tokenizer.json."""
    match part:
        case None:
            return
        case {"normalizers": parts} | {"pretokenizers": parts}:
            for inner in parts:
                yield from steps_of(inner, patterns)
        case {"type": "NFC"}:
            yield [_Op.COMPOSE]
        case {"type": "Prepend", "prepend": text}:
            yield [_Op.PREPEND, *map(ord, text)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            yield [_Op.REPLACE, len(old), *map(ord, old + new)]
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
            yield [_Op.REPLACE, 1, ord(" "), ord(space)]
            if scheme != "never":
                yield [_Op.ENSURE_PREFIX, ord(space), scheme == "first"]
            if part["split"]:
                yield _split(patterns.literal(space), "MergedWithNext")
        case {"type": "ByteLevel"}:
            if part.get("add_prefix_space"):
                yield [_Op.ENSURE_PREFIX, ord(" "), False]
            if part.get("use_regex"):
                yield _split(patterns.regex(_GPT2_WORDS), "Isolated")
            yield [_Op.TO_BYTES, *BYTE_CHARACTERS]
        case {"type": "Split", "pattern": {"Regex": source}}:
            yield _split(patterns.regex(source), part["behavior"], part["invert"])
        case {"type": "Split", "pattern": {"String": text}} if text:
            yield _split(patterns.literal(text), part["behavior"], part["invert"])
        case {"type": "Digits", "individual_digits": are_apart}:
            digit = patterns.sequence([_runs_found_by(pre_tokenizers.Digits(False))])
            yield _split(digit, "Isolated" if are_apart else "Contiguous")
        case {"type": "Punctuation", "behavior": behavior}:
            marks = _runs_found_by(pre_tokenizers.Punctuation("contiguous"))
            yield _split(patterns.sequence([marks]), behavior)
        case _:
            raise ValueError(f"its {part['type']} step is not supported")


def _split(program: list[int], behavior: str, inverts: bool = False) -> Step:
    return [_Op.SPLIT, _BEHAVIORS.index(behavior), inverts, *program]


def _runs_found_by(splitter: Any) -> CharacterClass:
    pieces = splitter.pre_tokenize_str(all_characters(_SCRIPTS_END))
    return class_of("".join(text for text, _ in pieces[1::2]))


def composes(steps: list[Step]) -> bool:
    return [_Op.COMPOSE] in steps


@functools.cache
def composition_tables() -> tuple[list[list[int]], ...]:
    """Each mark's rank, each character's parts, and the pairs that compose, all but Hangul's.

    ``tokenizers`` knows an older Unicode than Python does, so each entry is checked against it.
    """
    decompose, compose = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    ranks, parts, pairs = [], [], []
    for character in all_characters(_IDEOGRAPHS_END):
        rank = unicodedata.combining(character)
        if rank and decompose(_LAST_MARK + character).endswith(_LAST_MARK):
            ranks.append([ord(character), rank])
        spelled = unicodedata.decomposition(character)
        if not spelled or spelled.startswith("<") or decompose(character) == character:
            continue
        parts.append([ord(character), *map(ord, decompose(character))])
        pair = [int(code, 16) for code in spelled.split()]
        if len(pair) == 2 and compose(character) == character:
            pairs.append([*pair, ord(character)])
    return ranks, parts, pairs
