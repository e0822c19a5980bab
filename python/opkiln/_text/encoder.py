"""Turns plain text into ids, with the tokenizers library."""

import secrets
from collections.abc import Collection, Iterable

from tokenizers import AddedToken, Tokenizer

from opkiln._text.markers import Part, Start, Stretch

# A long text is first counted a chunk at a time, so that one that can't fit is refused early.
# src/text/codec.cpp does the same.
_CHUNK = 2**14
_LONG_TOKEN = 8  # Characters. Text that fits seldom averages more.
# Cuts between chunks add a few tokens. Past this margin a prompt surely does not fit.
_MARGIN = 2**12


def check_fits(count: int, limit: int | None) -> None:
    """``count`` is about how many tokens a prompt has so far."""
    if limit is not None and count > limit + _MARGIN:
        raise ValueError(f"the prompt has over {limit} tokens, but the context limit is {limit}")


class Encoder:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[int]) -> None:
        """Changes ``tokenizer``, so that no text gives one of ``markers``."""
        self._tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # They are then read as plain text.
        added = tokenizer.get_added_tokens_decoder()
        tokenizer.add_special_tokens(
            [
                AddedToken(added[token].content, normalized=added[token].normalized, special=True)
                for token in markers
                if not added[token].special
            ]
        )
        self._markers = set(markers)
        if unknown := getattr(tokenizer.model, "unk_token", None):
            self._markers.discard(tokenizer.token_to_id(unknown))
        # These stand in for a marker that comes before a text.
        marker, joined = (f"{secrets.token_hex(16)}z" for _ in range(2))
        tokenizer.add_tokens(
            [AddedToken(marker, normalized=False), AddedToken(joined, normalized=True)]
        )
        self._leads = {Start.NOTHING: "", Start.MARKER: marker, Start.JOINED_MARKER: joined}

    def encode(self, parts: Iterable[Part], limit: int | None = None) -> list[int]:
        ids: list[int] = []
        for part in parts:
            check_fits(len(ids), limit)
            if isinstance(part, int):
                ids.append(part)
                continue
            if limit is not None and len(part.text) > max(_CHUNK, _LONG_TOKEN * limit):
                count = len(ids)
                for at in range(0, len(part.text), _CHUNK):
                    count += len(self._encode(Stretch(part.text[at : at + _CHUNK], Start.NOTHING)))
                    check_fits(count, limit)
            ids += [plain for token in self._encode(part) for plain in self._as_plain(token)]
        return ids

    def _encode(self, stretch: Stretch) -> list[int]:
        lead = self._leads[stretch.start]
        try:
            (encoding,) = self._tokenizer.encode_batch_fast(
                [lead + stretch.text], add_special_tokens=False
            )
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A Rust panic, as on ten million spaces, is no Exception.
            raise ValueError(f"the tokenizer fails on this text: {error}") from None
        return list(encoding.ids[bool(lead) :])

    def _as_plain(self, token: int) -> list[int]:
        """A vocabulary's own merges can spell a marker. Its characters replace it."""
        if token not in self._markers:
            return [token]
        spelling, model = self._tokenizer.id_to_token(token) or "", self._tokenizer.model
        return [part.id for character in spelling for part in model.tokenize(character)]
