"""Fixed tokens around one text: a raw prompt's BOS, or the chat template of text format 1."""

import dataclasses
from typing import Self

import torch
from tokenizers import Tokenizer

from opkiln._text.compile.tables import numbers_of, pack_tables, unpack_tables
from opkiln._text.markers import Part, Start, Stretch


@dataclasses.dataclass(frozen=True)
class Frame:
    ids_before: list[int]
    ids_after: list[int]
    # The text next to the prompt stays text, since it can merge with the prompt's own.
    text_before: str = ""
    text_after: str = ""
    starts_text: bool = True
    trims_start: bool = False
    trims_end: bool = False

    @classmethod
    def of_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        """What it adds to any text."""
        empty = tokenizer.encode("", add_special_tokens=False)
        empty.pad(1, pad_id=tokenizer.get_vocab_size())  # Stands for the text.
        ids = tokenizer.post_process(empty).ids
        at = ids.index(empty.ids[0])
        return cls(ids[:at], ids[at + 1 :])

    def around(self, prompt: str) -> list[Part]:
        prompt = prompt.lstrip() if self.trims_start else prompt
        prompt = prompt.rstrip() if self.trims_end else prompt
        start = Start.NOTHING if self.starts_text else Start.MARKER
        text = Stretch(self.text_before + prompt + self.text_after, start)
        return [*self.ids_before, text, *self.ids_after]

    def pack(self) -> torch.Tensor:
        texts = (self.text_before.encode(), self.text_after.encode())
        flags = (self.starts_text, self.trims_start, self.trims_end)
        return pack_tables([self.ids_before, self.ids_after, *texts, flags])

    @classmethod
    def unpack(cls, packed: torch.Tensor) -> Self:
        ids_before, ids_after, text_before, text_after, flags = unpack_tables(packed)
        starts_text, trims_start, trims_end = map(bool, numbers_of(flags))
        ids = numbers_of(ids_before), numbers_of(ids_after)
        texts = text_before.decode(), text_after.decode()
        return cls(*ids, *texts, starts_text, trims_start, trims_end)
