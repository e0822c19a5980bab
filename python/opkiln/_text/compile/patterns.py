"""Compiles a tokenizer's regular expressions for src/text/pattern.cpp.

Only the structure is parsed here. What a character class holds is asked of ``tokenizers`` itself,
so the two agree whatever version of Unicode it knows.
"""

import enum
import functools
import re
import sys

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, decoders

# The code points at which a class starts, stops, starts again...
CharacterClass = tuple[int, ...]
Instruction = tuple[int, int, int, int]

_UNBOUNDED = 2**31 - 1
_ESCAPE = r"\\[pP]\{[^}]*\}|\\x\{\w+\}|\\x\w\w|\\u\w{4}|\\[sSdDwWhHrntfv\W]"
_SIMPLE_CLASS = r"\[\^?(?:\\.|[^][\\])+\]"
_ATOM = re.compile(rf"{_ESCAPE}|\[\^?(?:\\.|{_SIMPLE_CLASS}|[^][\\])+\]|[^][\\(){{|?*+^$]", re.S)
_GROUP = re.compile(r"\((?:\?(i:|[:=!])|(?!\?))")
_REPEAT = re.compile(r"([?*+])(\+?)|\{(\d+)(,?)(\d*)\}")
_COUNTS = {"?": (0, 1), "*": (0, _UNBOUNDED), "+": (1, _UNBOUNDED)}


class _Op(enum.IntEnum):
    """Jumps only go forward, and count from the instruction after their own."""

    MATCH = 0
    RUN = 1  # A class, and the least and most of its characters to take.
    POSSESSIVE_RUN = 2
    TRY = 3  # Where to go if what follows fails.
    JUMP = 4
    LOOK_AHEAD = 5  # The length of its pattern, which follows, and whether that must match.


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def all_characters(end: int = sys.maxunicode + 1) -> str:
    return np.r_[:0xD800, 0xE000:end].astype("<u4").tobytes().decode("utf-32-le")


def class_of(characters: str, negated: bool = False) -> CharacterClass:
    members = np.full(sys.maxunicode + 1, negated)
    members[code_points(characters)] = not negated
    return tuple(np.flatnonzero(np.diff(members, prepend=False)).tolist())


@functools.cache
def _evaluate(atom: str) -> CharacterClass:
    if len(atom) == 1 and atom != ".":
        return (ord(atom), ord(atom) + 1)
    others = decoders.Replace(Regex(f"(?:{atom}){{1,256}}"), "").decode([all_characters()])
    return class_of(others, negated=True)


class Patterns:
    """Programs that share one list of classes. What they can't express is a ValueError."""

    def __init__(self) -> None:
        self.classes: list[CharacterClass] = []
        self._source, self._at = "", 0

    def sequence(self, classes: list[CharacterClass]) -> list[int]:
        """One character of each class in turn."""
        return _finished([self._run(members, 1, 1) for members in classes])

    def literal(self, text: str) -> list[int]:
        return self.sequence([(ord(character), ord(character) + 1) for character in text])

    def regex(self, source: str) -> list[int]:
        self._source, self._at = source, 0
        code, can_be_empty = self._alternatives(ignores_case=False)
        if can_be_empty or self._at < len(source):
            raise self._unsupported()
        return _finished(code)

    def _alternatives(self, ignores_case: bool) -> tuple[list[Instruction], bool]:
        """Also says whether they can match no characters at all."""
        code: list[Instruction] = []
        can_be_empty = True
        while self._source[self._at : self._at + 1] not in ("", "|", ")"):
            item, is_optional = self._item(ignores_case)
            code += item
            can_be_empty &= is_optional
        if not self._skip("|"):
            return code, can_be_empty
        rest, rest_can_be_empty = self._alternatives(ignores_case)
        choice = [(_Op.TRY, len(code) + 1, 0, 0), *code, (_Op.JUMP, len(rest), 0, 0), *rest]
        return choice, can_be_empty or rest_can_be_empty

    def _item(self, ignores_case: bool) -> tuple[list[Instruction], bool]:
        if self._skip("$"):
            return _look_ahead([self._run(class_of("\n", negated=True), 1, 1)], False), True
        if group := self._take(_GROUP):
            code, can_be_empty = self._alternatives(ignores_case or group[1] == "i:")
            if not self._skip(")"):
                raise self._unsupported()
            if group[1] in ("=", "!"):
                return _look_ahead(code, group[1] == "="), True
            if self._skip("?"):
                return [(_Op.TRY, len(code), 0, 0), *code], True
            return code, can_be_empty
        atom = self._take(_ATOM)
        if atom is None:
            raise self._unsupported()
        members = _evaluate(f"(?i:{atom[0]})" if ignores_case else atom[0])
        repeat = self._take(_REPEAT)
        if repeat is None:
            least = most = 1
        elif repeat[1]:
            least, most = _COUNTS[repeat[1]]
        else:
            least = int(repeat[3])
            most = int(repeat[5] or _UNBOUNDED) if repeat[4] else least
        return [self._run(members, least, most, bool(repeat and repeat[2]))], least == 0

    def _run(
        self, members: CharacterClass, least: int, most: int, is_possessive: bool = False
    ) -> Instruction:
        if members not in self.classes:
            self.classes.append(members)
        op = _Op.POSSESSIVE_RUN if is_possessive else _Op.RUN
        return (op, self.classes.index(members), least, most)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _skip(self, character: str) -> bool:
        is_next = self._source.startswith(character, self._at)
        self._at += is_next
        return is_next

    def _unsupported(self) -> ValueError:
        return ValueError(f"its pattern {self._source!r} is not supported at offset {self._at}")


def _look_ahead(code: list[Instruction], must_match: bool) -> list[Instruction]:
    return [(_Op.LOOK_AHEAD, len(code) + 1, must_match, 0), *code, (_Op.MATCH, 0, 0, 0)]


def _finished(code: list[Instruction]) -> list[int]:
    return [number for instruction in [*code, (_Op.MATCH, 0, 0, 0)] for number in instruction]
