"""Compiles a chat template into the pieces that src/text/chat.cpp joins, since C++ has no Jinja.

A piece is the text that comes before a message, and the way in which its content is trimmed. The
pieces are read off sample conversations, and then checked against Jinja on others. One that fails
is dropped, so C++ refuses the conversations that would need it.
"""

import contextlib
import dataclasses
import datetime
import enum
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import jinja2
import torch

from opkiln._text.compile.tables import pack_tables, rows_table
from opkiln._text.markers import Part
from opkiln._text.template import ChatTemplate, Messages

_ROLES = ("system", "user", "assistant")
_EDGE = len(_ROLES)  # In place of a role: the conversation's start, or its end.
_SYSTEM_SLOT = "\ud800"  # Templates put a leading system message in all kinds of places.
_DATE_SLOT = "\ud801"  # One on each side of a format of strftime.
_BLANK = ""  # Among a role's refusals, it stands for content that is only white space.
_CONTENT = "Content{}x"
_PADDINGS = ("{}", "\n\n{}\n\n", " \n\t{}\t\n ", '\n {} "a" <b> & \\ [\xe9]\r\n\n  {} \n')
_LONGEST_SWITCH = 32  # Templates print longer texts, and don't look for them in a message.
# They differ in every field, so a template that computes with the date is found out.
_DAYS = (datetime.datetime(2025, 3, 1, 4, 5, 6), datetime.datetime(2047, 11, 28, 19, 47, 58))


class _Trim(enum.IntEnum):
    NOTHING = 0
    NEWLINES = 1
    SPACE = 2

    @property
    def characters(self) -> str | None:
        return ("", "\n", None)[self]


class _Place(NamedTuple):
    has_system: bool
    previous: int
    role: int
    is_last: bool


class _Rule(NamedTuple):
    start: _Trim
    end: _Trim
    # In their place, for what is left of an assistant's content once its thought is cut off.
    answer_start: _Trim
    answer_end: _Trim


@dataclasses.dataclass
class _Pieces:
    """Renders as src/text/chat.cpp does."""

    template: ChatTemplate
    thought_end: str = ""  # An assistant's content loses all up to the last of these.
    places: dict[_Place, tuple[str, _Rule]] = dataclasses.field(default_factory=dict)
    # By role, texts that the template reacts to.
    refusals: tuple[list[str], ...] = dataclasses.field(default_factory=lambda: ([], [], []))

    def content(self, text: str, role: str, rule: _Rule) -> str:
        start, end = rule[:2]
        if role == "assistant" and self.thought_end and self.thought_end in text:
            text, (start, end) = text.rpartition(self.thought_end)[2], rule[2:]
        return text.lstrip(start.characters).rstrip(end.characters)

    def render(self, messages: Messages, dates: dict[str, str]) -> str:
        pieces = [self.places[place] for place in _places_of([it["role"] for it in messages])]
        contents = [
            self.template.markers.hide(self.content(it["content"], it["role"], rule), it["role"])
            for it, (_, rule) in zip(messages, pieces, strict=False)
        ]
        system = ""
        if messages[0]["role"] == "system":
            system, contents[0] = contents[0], ""
        text = "".join(piece + it for (piece, _), it in zip(pieces, [*contents, ""], strict=True))
        text = re.sub(f"(?s){_DATE_SLOT}(.*?){_DATE_SLOT}", lambda it: dates.get(it[1], ""), text)
        return text.replace(_SYSTEM_SLOT, system)


def _places_of(roles: list[str]) -> list[_Place]:
    """One for each message, and one for the text after the last."""
    numbers = [_EDGE, *map(_ROLES.index, roles), _EDGE]
    return [
        _Place(roles[0] == "system", *pair, is_last=at == len(roles) - 1)
        for at, pair in enumerate(itertools.pairwise(numbers))
    ]


def _conversation(roles: list[str], forms: dict[str, str] | None = None) -> list[dict[str, str]]:
    """``forms`` has by role a text in which ``{}`` stands for what tells the messages apart."""
    return [
        {"role": role, "content": (forms or {}).get(role, "{}").replace("{}", _CONTENT.format(at))}
        for at, role in enumerate(roles)
    ]


def _usual(turns: int, has_system: bool = False) -> list[str]:
    return ["system"] * has_system + ["user", "assistant"] * (turns - 1) + ["user"]


def _samples() -> Iterator[list[str]]:
    """Roles of conversations, the usual ones first."""
    for turns, has_system in itertools.product((1, 2, 3, 12), (False, True)):
        yield _usual(turns, has_system)
    for length, system in itertools.product((1, 2, 3), ([], ["system"])):
        for roles in itertools.product(_ROLES, repeat=length):
            yield [*system, *roles, "user"]
    for turns, has_system in itertools.product((1, 2), (False, True)):
        yield [*_usual(turns, has_system), "assistant"]


class _Compiler:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self.pieces = template, _Pieces(template)
        literals = _literals(template.source)
        self._literals = [it for it in literals if len(it) <= _LONGEST_SWITCH]
        formats = [it for it in literals if "%" in it]
        self._dates, self._later_dates = ({it: day.strftime(it) for it in formats} for day in _DAYS)
        self.pieces.thought_end = next(filter(self._ends_thought, self._literals), "")
        for roles in _samples():
            self._learn(roles)
        for padding in _PADDINGS:
            self._keep_if_right(dict.fromkeys(_ROLES, padding))
        self._keep_if_right({}, self._later_dates)
        served = {role: self._find_refusals(role) for role in _ROLES}
        self._keep_if_right(served)

    def serves(self, roles: list[str]) -> bool:
        return all(place in self.pieces.places for place in _places_of(roles))

    def jinja(self, messages: Messages, dates: dict[str, str] | None = None) -> str | None:
        with contextlib.suppress(ValueError):
            return self._template.render(messages, dates or self._dates)
        return None

    def _parts(self, text: str | None) -> list[Part] | None:
        return None if text is None else list(self._template.markers.split(text))

    def _agrees(self, messages: Messages, dates: dict[str, str] | None = None) -> bool:
        ours = self.pieces.render(messages, dates or self._dates)
        return self._parts(ours) == self._parts(self.jinja(messages, dates))

    def _keep_if_right(self, forms: dict[str, str], dates: dict[str, str] | None = None) -> None:
        """Drops a piece of each sample that comes out wrong with these forms of content."""
        for roles in _samples():
            if self.serves(roles) and not self._agrees(_conversation(roles, forms), dates):
                # The piece that was learned last is the one that the fewest conversations need.
                order = list(self.pieces.places)
                del self.pieces.places[max(_places_of(roles), key=order.index)]

    def _ends_thought(self, literal: str) -> bool:
        messages = _conversation(_usual(2))
        messages[1]["content"] = f"Thought0x{literal}Answer0x"
        text = self.jinja(messages) or ""
        return "Answer0x" in text and "Thought0x" not in text

    def _learn(self, roles: list[str]) -> None:
        """Adds the places of this conversation that are new, if the template accepts it."""
        if self.serves(roles):
            return
        messages = _conversation(roles)
        text = self.jinja(messages, {it: _DATE_SLOT + it + _DATE_SLOT for it in self._dates})
        if text is None:
            return
        texts = []
        for at, message in enumerate(messages):
            content = self._template.markers.hide(message["content"], message["role"])
            text = text.replace(message["content"], content)
            if at == 0 and message["role"] == "system":
                before, text = "", text.replace(content, _SYSTEM_SLOT)
            else:
                before, is_shown, text = text.partition(content)
                if not is_shown:
                    return
            texts.append(before)
        for at, (place, before) in enumerate(zip(_places_of(roles), [*texts, text], strict=True)):
            if place not in self.pieces.places:
                self.pieces.places[place] = (
                    self._template.markers.reveal(before),
                    self._rule(roles, at),
                )

    def _rule(self, roles: list[str], at: int) -> _Rule:
        """The first that fits what the template does with the content of message ``at``."""
        rules = [_Rule(*trims) for trims in itertools.product(_Trim, repeat=4)]
        if at == len(roles):
            return rules[0]
        messages, content = _conversation(roles), _CONTENT.format(at)
        reveal = self._template.markers.reveal
        usual = reveal(self.jinja(messages) or "")
        probes = [padding.format(content) for padding in _PADDINGS[1:3]]
        if roles[at] == "assistant" and self.pieces.thought_end:
            probes += [f"a{self.pieces.thought_end}{probe}" for probe in probes]
        for probe in probes:
            messages[at]["content"] = probe
            found = reveal(self.jinja(messages) or "")
            rules = [
                rule
                for rule in rules
                if usual.replace(content, self.pieces.content(probe, roles[at], rule)) == found
            ] or rules
        return rules[0]

    def _find_refusals(self, role: str) -> str:
        """Records the texts that change the template's course in a message of this role.

        Returns a content that holds all the others.
        """
        refusals = self.pieces.refusals[_ROLES.index(role)]
        shapes = [_usual(turns, has_system) for turns in (1, 3) for has_system in (False, True)]
        shapes = [roles for roles in shapes if role in roles and self.serves(roles)]

        def is_served(content: str) -> bool:
            return all(
                self._agrees(
                    [it | {"content": content} if it["role"] == role else it for it in messages]
                )
                for messages in map(_conversation, shapes)
            )

        end = self.pieces.thought_end * (role == "assistant")
        if not all(map(is_served, ("", " \n", f"a{end}\n"))):
            refusals.append(_BLANK)
        served = "a"  # Some templates look for two texts together.
        for literal in sorted(self._literals, key=lambda it: (it == end, it)):
            contents = (literal, f"{literal}\na\n{literal}\nb", f"{served} {literal} b")
            if all(map(is_served, contents[literal == end :])):
                served += f" {literal}"
            else:
                refusals.append(literal)
        return f"{served} b"


def _literals(source: str) -> list[str]:
    """The texts in a template's expressions, the shortest first."""
    try:
        tokens = list(jinja2.Environment().lexer.tokenize(source))
    except jinja2.TemplateError:
        return []
    texts = {token.value for token in tokens if token.type == "string"}
    return sorted(filter(str.strip, texts), key=lambda it: (len(it), it))


def compile_template(template: ChatTemplate) -> tuple[torch.Tensor, list[str]]:
    """The packed pieces, and in words what the template accepts and they can't serve."""
    compiler = _Compiler(template)
    pieces = compiler.pieces
    gaps = [
        words
        for words, shapes in {
            "a user's message by itself": [_usual(1)],
            "a system message": [_usual(1, True)],
            "a conversation of several turns": [_usual(12), _usual(12, True)],
        }.items()
        if any(compiler.jinja(_conversation(it)) and not compiler.serves(it) for it in shapes)
    ]
    for role, texts in zip(_ROLES, pieces.refusals, strict=True):
        if shown := ", ".join(map(repr, filter(None, texts))):
            gaps.append(f"{role} messages that hold {shown}")
    places = ([*place, *rule, *map(ord, text)] for place, (text, rule) in pieces.places.items())
    refusals = (
        [role, *map(ord, text)] for role, texts in enumerate(pieces.refusals) for text in texts
    )
    thought_end = [*map(ord, pieces.thought_end)]
    return pack_tables([thought_end, rows_table(places), rows_table(refusals)]), gaps
