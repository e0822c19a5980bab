"""A BPE tokenizer as the tables that src/text/tokenizer.cpp reads, in this order."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from opkiln._text.compile.patterns import Patterns
from opkiln._text.compile.steps import byte_characters, composes, composition_tables, steps_of
from opkiln._text.compile.tables import Table, pack_tables

_ABSENT = -1
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def tokenizer_tables(definition: str) -> torch.Tensor:
    """Raises ValueError for a tokenizer that opkiln-run could not follow exactly."""
    parts, tokenizer = json.loads(definition), Tokenizer.from_str(definition)
    patterns = Patterns()
    normalizer = list(steps_of(parts["normalizer"], patterns))
    splitter = list(steps_of(parts["pre_tokenizer"], patterns))
    composition = composition_tables() if composes(normalizer) else ([], [], [])
    of_rows: list[Any] = [patterns.classes, *composition, normalizer, splitter]
    return pack_tables(
        [
            *map(_rows, of_rows),
            *_model_tables(parts["model"], tokenizer),
            *_added_tables(parts, tokenizer),
            *_text_tables(parts, tokenizer),
        ]
    )


def _rows(rows: Iterable[Sequence[int]]) -> Table:
    """Each row is its length, then its numbers."""
    return [number for row in rows for number in (len(row), *row)]


def _model_tables(model: dict[str, Any], tokenizer: Any) -> list[Table]:
    if model["type"] != "BPE":
        raise ValueError(f"it is {model['type']}, not BPE")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise ValueError(f"its {setting} is not supported")
    ids = model["vocab"]
    merges = {
        (ids[left], ids[right]): (rank, ids[left + right])
        for rank, (left, right) in enumerate(model["merges"])
    }
    byte_tokens = [ids.get(f"<0x{byte:02X}>", _ABSENT) for byte in range(256)]
    return [
        [ids.get(model["unk_token"], _ABSENT), model["fuse_unk"]],
        byte_tokens if model["byte_fallback"] else [_ABSENT] * 256,
        sorted((ord(spelling), token) for spelling, token in ids.items() if len(spelling) == 1),
        sorted(pair + result for pair, result in merges.items()),
        _rows(_whole_words(ids, tokenizer.model) if model["ignore_merges"] else []),
    ]


def _whole_words(ids: dict[str, int], model: Any) -> list[list[int]]:
    """The tokens that a word gets by being in the vocabulary, and would not get from merges."""
    model.ignore_merges = False
    return [
        [token, *map(ord, spelling)]
        for spelling, token in ids.items()
        if [part.id for part in model.tokenize(spelling)] != [token]
    ]


def _added_tables(parts: dict[str, Any], tokenizer: Any) -> list[Table]:
    """Those found before normalizing, those found after, and what replaces each special one."""
    found: dict[bool, list[list[int]]] = {False: [], True: []}
    replacements = []
    for added in parts["added_tokens"]:
        text, token = added["content"], added["id"]
        if added["single_word"] and not added["special"]:
            raise ValueError(f"its single-word token {text!r} is not supported")
        if added["special"] and text != parts["model"]["unk_token"]:
            letters = [part.id for letter in text for part in tokenizer.model.tokenize(letter)]
            replacements.append([token, *letters])
        if added["normalized"] and tokenizer.normalizer:
            text = tokenizer.normalizer.normalize_str(text)
        head = [_ABSENT if added["special"] else token, added["lstrip"], added["rstrip"]]
        found[added["normalized"]].append([*head, *map(ord, text)])
    return [_rows(found[False]), _rows(found[True]), _rows(replacements)]


def _text_tables(parts: dict[str, Any], tokenizer: Any) -> list[Table]:
    """Where each token's text starts, and all the texts. A special token has none."""
    spellings = {token: spelling for spelling, token in parts["model"]["vocab"].items()}
    for added in parts["added_tokens"]:
        spellings[added["id"]] = "" if added["special"] else tokenizer.id_to_token(added["id"])
    text_of = _decoder(parts["decoder"])
    texts = [text_of(spellings.get(token, "").encode()) for token in range(max(spellings) + 1)]
    return [[0, *itertools.accumulate(map(len, texts))], b"".join(texts)]


def _decoder(part: dict[str, Any] | None) -> Callable[[bytes], bytes]:
    """What a token in the middle of a text decodes to."""
    match part:
        case {"decoders": parts}:
            # Once tokens are fused, only the ends of the whole text are stripped.
            fused = next((i for i, it in enumerate(parts) if it["type"] == "Fuse"), len(parts))
            kept = parts[:fused] + [it for it in parts[fused + 1 :] if it["type"] != "Strip"]
            return _in_turn([_decoder(inner) for inner in kept])
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return lambda text: text.replace(old.encode(), new.encode())
        case {"type": "Metaspace", "replacement": space}:
            return lambda text: text.replace(space.encode(), b" ")
        case {"type": "ByteFallback"}:
            return _from_byte_token
        case {"type": "ByteLevel"}:
            return _from_byte_characters()
        case _:
            raise ValueError(f"its decoder, {part and part['type']}, is not supported")


def _in_turn(decoders: list[Callable[[bytes], bytes]]) -> Callable[[bytes], bytes]:
    def decode(text: bytes) -> bytes:
        for decoder in decoders:
            text = decoder(text)
        return text

    return decode


def _from_byte_token(text: bytes) -> bytes:
    found = _BYTE_TOKEN.fullmatch(text.decode(errors="replace"))
    return bytes.fromhex(found[1]) if found else text


def _from_byte_characters() -> Callable[[bytes], bytes]:
    byte_of = {chr(code): byte for byte, code in enumerate(byte_characters())}

    def decode(text: bytes) -> bytes:
        try:
            return bytes([byte_of[character] for character in text.decode()])
        except KeyError:  # An added token is spelled as it reads.
            return text

    return decode
