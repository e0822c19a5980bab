"""A chat template, rendered by transformers, with the messages' text kept apart from its own."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from opkiln._text.markers import Markers

Messages = Sequence[Mapping[str, Any]]

# It hides transformers' function of that name. Jinja drops the newline.
_DATES_FROM_TABLE = "{% macro strftime_now(format) %}{{ '' + dates[format] }}{% endmacro %}\n"


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self.source, self._named_tokens = source, named_tokens
        turns = self._samples(["system", "user"], ["user", "assistant", "user"], prompts=False)
        # A template may put a marker together from a role's name.
        others = self._samples(["user"], ["user", "assistant", "tool"], prompts=True)
        ends = [named_tokens.get(name, "") for name in ("bos_token", "eos_token")]
        self.markers = Markers(tokenizer, source + turns + others, turns, ends)

    def render(self, messages: Messages, dates: Mapping[str, str] | None = None) -> str:
        """The text for ``Markers.split``, up to where the answer starts.

        Args:
            dates: the text for each format of a date, in place of today's.
        """
        hidden = [{**self._hide(it, it["role"]), "role": it["role"]} for it in messages]
        text = self._render(hidden, dates)
        if hidden == messages or any(
            self.markers.are_in(str(given)) and given != kept
            for given, kept in zip(messages, hidden, strict=True)
        ):
            return text
        # The template may look for something that was hidden, and is no marker.
        plain = self._render(messages, dates)
        return text if self.markers.reveal(text) == plain else plain

    def _hide(self, value: Any, role: str) -> Any:
        """Reaches each text of a message, such as those in its tool calls."""
        if isinstance(value, Mapping):
            return {self._hide_key(key, role): self._hide(it, role) for key, it in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(it, role) for it in value]
        return self.markers.hide(value, role) if isinstance(value, str) else value

    def _hide_key(self, key: Any, role: str) -> Any:
        """Templates print the names of a tool's arguments, and look other keys up."""
        is_marked = isinstance(key, str) and self.markers.are_in(key)
        return self.markers.hide(key, role) if is_marked else key

    def _render(
        self, messages: Messages, dates: Mapping[str, str] | None, prompts: bool = True
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = {**self._named_tokens, **({"dates": dates} if dates else {})}
        try:
            (text,), _ = render_jinja_template(
                [[dict(message) for message in messages]],
                chat_template=_DATES_FROM_TABLE * bool(dates) + self.source,
                add_generation_prompt=prompts,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template fails on this conversation: {error}") from error
        return str(text)

    def _samples(self, *conversations: list[str], prompts: bool) -> str:
        """The text of those that it accepts, each given by its roles."""
        text = ""
        for roles in conversations:
            with contextlib.suppress(ValueError):
                text += self._render([{"role": it, "content": "0"} for it in roles], None, prompts)
        return text
