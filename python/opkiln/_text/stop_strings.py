"""Ends a stream of text at the first of some strings, which is not given out."""

from collections.abc import Iterable
from typing import Any

_MAX_COUNT = 256
_MAX_LENGTH = 1024


def check_stop_strings(name: str, value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name} must be a string or a list of them, got {value!r:.80}")
    if len(strings) > _MAX_COUNT or not all(0 < len(it) <= _MAX_LENGTH for it in strings):
        raise ValueError(
            f"{name} must be at most {_MAX_COUNT} strings, each of 1 to {_MAX_LENGTH} characters"
        )
    return strings


class StopStrings:
    def __init__(self, strings: list[str]) -> None:
        self.is_found = False
        self._strings = strings
        self._held = ""

    def push(self, piece: str, is_last: bool = False) -> str:
        """Gives the text that is now known to come before any stop string."""
        text = self._held + piece
        if self.is_found or not self._strings:
            return "" if self.is_found else text
        if starts := [at for string in self._strings if (at := text.find(string)) >= 0]:
            self.is_found = True
            return text[: min(starts)]
        end = len(text) if is_last else self._first_possible_start(text)
        self._held = text[end:]
        return text[:end]

    def _first_possible_start(self, text: str) -> int:
        ends = ((at, text[at:]) for at in range(len(text)))
        starts = (at for at, end in ends if any(it.startswith(end) for it in self._strings))
        return next(starts, len(text))
