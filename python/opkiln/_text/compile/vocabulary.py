"""A BPE tokenizer as the tables that src/text/tokenizer.cpp reads, in this order."""

import itertools
import json
from typing import Any

import torch
from tokenizers import Tokenizer

from opkiln._text.compile.patterns import Patterns
from opkiln._text.compile.steps import composes, composition_tables, steps_of
from opkiln._text.compile.tables import Table, pack_tables, rows_table
from opkiln._text.markers import Markers
from opkiln._text.stream import TokenTexts

_ABSENT = -1


def tokenizer_tables(definition: str, markers: Markers) -> torch.Tensor:
    """Raises ValueError for a tokenizer that opkiln-run could not follow exactly."""
    parts, tokenizer = json.loads(definition), Tokenizer.from_str(definition)
    patterns = Patterns()
    normalizer = list(steps_of(parts["normalizer"], patterns))
    splitter = list(steps_of(parts["pre_tokenizer"], patterns))
    composition = composition_tables() if composes(normalizer) else ([], [], [])
    text_of = TokenTexts(tokenizer, markers.silent)
    if not text_of.is_exact:
        raise ValueError("its decoder is not supported")
    texts = [text_of[token] for token in range(text_of.count)]
    of_rows: list[Any] = [patterns.classes, *composition, normalizer, splitter]
    return pack_tables(
        [
            *map(rows_table, of_rows),
            *_model_tables(parts["model"], tokenizer),
            *_added_tables(parts, tokenizer, markers.tokens),
            [0, *itertools.accumulate(map(len, texts))],
            b"".join(texts),
        ]
    )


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
        rows_table(_whole_words(ids, tokenizer.model) if model["ignore_merges"] else []),
    ]


def _whole_words(ids: dict[str, int], model: Any) -> list[list[int]]:
    """The tokens that a word gets by being in the vocabulary, and would not get from merges."""
    model.ignore_merges = False
    return [
        [token, *map(ord, spelling)]
        for spelling, token in ids.items()
        if [part.id for part in model.tokenize(spelling)] != [token]
    ]


def _added_tables(parts: dict[str, Any], tokenizer: Any, markers: set[int]) -> list[Table]:
    """Those found before normalizing, those found after, and what replaces each marker."""
    found: dict[bool, list[list[int]]] = {False: [], True: []}
    replacements = []
    for added in parts["added_tokens"]:
        text, token = added["content"], added["id"]
        if added["single_word"] and token not in markers:
            raise ValueError(f"its single-word token {text!r} is not supported")
        if token in markers and text != parts["model"]["unk_token"]:
            letters = [part.id for letter in text for part in tokenizer.model.tokenize(letter)]
            replacements.append([token, *letters])
        if added["normalized"] and tokenizer.normalizer:
            text = tokenizer.normalizer.normalize_str(text)
        head = [_ABSENT if token in markers else token, added["lstrip"], added["rstrip"]]
        found[added["normalized"]].append([*head, *map(ord, text)])
    return [rows_table(found[False]), rows_table(found[True]), rows_table(replacements)]
