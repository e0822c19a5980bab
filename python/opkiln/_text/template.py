"""What surrounds a prompt, rendered once so that a program needs no Jinja."""

import dataclasses
from typing import Any, Self

import torch

from opkiln._text.compile.tables import numbers_of, pack_tables, unpack_tables

_PLACEHOLDER = "OpkilnPromptPlaceholder"


@dataclasses.dataclass(frozen=True)
class Template:
    """A prompt's tokens are ``ids_before``, those of its text in context, and ``ids_after``.

    The text next to the prompt stays text, because it can merge with the prompt's first and last
    characters. Special tokens come only from the ids.
    """

    ids_before: list[int]
    ids_after: list[int]
    text_before: str = ""
    text_after: str = ""
    # SentencePiece puts a space before the very start of a text, but not after a special token.
    starts_text: bool = True
    trims_start: bool = False
    trims_end: bool = False

    def text_around(self, prompt: str) -> str:
        prompt = prompt.lstrip() if self.trims_start else prompt
        prompt = prompt.rstrip() if self.trims_end else prompt
        return self.text_before + prompt + self.text_after

    def pack(self) -> torch.Tensor:
        texts = (self.text_before.encode(), self.text_after.encode())
        flags = (self.starts_text, self.trims_start, self.trims_end)
        return pack_tables([self.ids_before, self.ids_after, *texts, flags])

    @classmethod
    def unpack(cls, packed: torch.Tensor) -> Self:
        ids_before, ids_after, text_before, text_after, flags = unpack_tables(packed)
        return cls(
            numbers_of(ids_before),
            numbers_of(ids_after),
            text_before.decode(),
            text_after.decode(),
            *map(bool, numbers_of(flags)),
        )


def raw_template(tokenizer: Any) -> Template:
    """Only what the tokenizer adds to any text, such as a first token."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    of_text = [index for index, owner in enumerate(encoding.sequence_ids) if owner is not None]
    if not of_text:
        return Template(encoding.ids, [])
    return Template(encoding.ids[: of_text[0]], encoding.ids[of_text[-1] + 1 :])


def chat_template(tokenizer: Any) -> Template | None:
    """One turn of the user's, up to where the answer starts. None if the model has no template."""
    if not tokenizer.chat_template:
        return None
    before, after = _render(tokenizer, _PLACEHOLDER)
    padded_before, padded_after = _render(tokenizer, f" {_PLACEHOLDER} ")

    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    whole = before + _PLACEHOLDER + after
    encoding = tokenizer.backend_tokenizer.encode(whole, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    marks = [i for i, token in enumerate(ids) if token in added and added[token].special]
    last = max((i for i in marks if offsets[i][1] <= len(before)), default=None)
    first = min((i for i in marks if offsets[i][0] >= len(whole) - len(after)), default=None)

    # An added token may swallow the white space beside it.
    swallows_start = last is not None and added[ids[last]].rstrip
    swallows_end = first is not None and added[ids[first]].lstrip
    text_before = before[0 if last is None else offsets[last][1] :]
    text_after = whole[len(whole) - len(after) : None if first is None else offsets[first][0]]
    text_before = text_before.lstrip() if swallows_start else text_before
    text_after = text_after.rstrip() if swallows_end else text_after
    return Template(
        ids_before=[] if last is None else ids[: last + 1],
        ids_after=[] if first is None else ids[first:],
        text_before=text_before,
        text_after=text_after,
        starts_text=last is None,
        trims_start=padded_before == before or (swallows_start and not text_before),
        trims_end=padded_after == after or (swallows_end and not text_after),
    )


def _render(tokenizer: Any, content: str) -> tuple[str, str]:
    """The text before the placeholder, and after it."""
    from jinja2 import TemplateError

    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
    except TemplateError as error:
        raise ValueError(f"the chat template fails on one message: {error}") from error
    if text.count(_PLACEHOLDER) != 1:
        raise ValueError("the chat template does not show the user's message exactly once")
    before, _, after = text.partition(_PLACEHOLDER)
    return before, after
