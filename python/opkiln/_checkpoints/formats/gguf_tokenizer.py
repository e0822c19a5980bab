"""A GGUF's vocabulary as the files of a Hugging Face tokenizer that gives llama.cpp's ids."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import TokenType

from opkiln._checkpoints.formats import gguf_splitting
from opkiln._checkpoints.settings import Settings

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_DEEPSEEK = "<\N{FULLWIDTH VERTICAL LINE}{}\N{FULLWIDTH VERTICAL LINE}>"

# llama.cpp also finds tokens by their spelling, and makes them control tokens whatever their type.
_STOP_SPELLINGS = {
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<turn|>", "[e~[", "<|ifm|im_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    _DEEPSEEK.format(f"end{_SPACE}of{_SPACE}sentence"),
}
# Those of fill-in-the-middle that end a text, where the file has no key for them.
_INFILL_STOPS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_INFILL_SPELLINGS = {
    *(
        form.format(part)
        for form in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")
        for part in ("prefix", "suffix", "middle")
    ),
    *(f"{space}<{part}>" for space in ("", _SPACE) for part in ("PRE", "SUF", "MID")),
    *(_DEEPSEEK.format(f"fim{_SPACE}{part}") for part in ("begin", "hole", "end")),
}
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED)


class _Vocabulary:
    def __init__(self, metadata: Settings) -> None:
        self.metadata = metadata
        self.kind = metadata.get(f"{_PREFIX}model", str, "none")
        self.tokens = self.array("tokens", str, [])
        self.ids = {spelling: token for token, spelling in enumerate(self.tokens) if spelling}
        if len(self.ids) < len(self.tokens):  # Each needs a spelling of its own.
            self.tokens = [
                spelling if self.ids.get(spelling) == token else f"[EMPTY_{token}]"
                for token, spelling in enumerate(self.tokens)
            ]
            self.ids = {spelling: token for token, spelling in enumerate(self.tokens)}

    def array(self, key: str, kinds: Any, default: list[Any]) -> list[Any]:
        """It is at least as long as ``default``."""
        values: list[Any] = self.metadata.get(_PREFIX + key, list, default)
        if len(values) < len(default) or (values and not isinstance(values[0], kinds)):
            raise self.metadata.error(f"{_PREFIX}{key} is too short, or of the wrong type")
        return values

    def named(self, name: str) -> int | None:
        """As in llama.cpp, an id outside the vocabulary counts as absent."""
        given = self.metadata.get(f"{_PREFIX}{name}_token_id", int, None)
        if not self.tokens:
            return given
        spelled = [self.ids.get(spelling) for spelling in _INFILL_STOPS.get(name, ())]
        choices = (given, _DEFAULT_IDS.get(self.kind, {}).get(name), *spelled)
        return next((it for it in choices if it is not None and 0 <= it < len(self.tokens)), None)

    def stops_by_spelling(self) -> set[int]:
        found = _STOP_SPELLINGS & self.ids.keys()
        if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
            found.discard("<|end|>")  # In OpenAI's Harmony format it ends only one message.
        if "<|tool_response>" in found:
            found.discard("</s>")  # In Gemma 4 it is an HTML tag.
        infill = {token for name in _INFILL_STOPS if (token := self.named(name)) is not None}
        return {self.ids[spelling] for spelling in found} | infill

    def types(self) -> list[int]:
        count = len(self.tokens)
        types = self.array("token_type", int, [TokenType.NORMAL] * count)[:count]
        infill = {self.ids[spelling] for spelling in _INFILL_SPELLINGS & self.ids.keys()}
        for token in self.stops_by_spelling() | infill:
            types[token] = TokenType.CONTROL
        return types


def token_ids(metadata: Settings) -> dict[str, Any]:
    """The ids for a transformers config, in which ``eos_token_id`` lists every stop token."""
    vocabulary = _Vocabulary(metadata)
    named = [vocabulary.named(name) for name in ("eos", "eot", "eom")]
    found = dict.fromkeys([*named, *sorted(vocabulary.stops_by_spelling())])
    stops = [token for token in found if token is not None]
    return {
        "bos_token_id": vocabulary.named("bos"),
        "pad_token_id": vocabulary.named("padding"),
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
    }


class TokenizerFiles(Mapping[str, bytes]):
    """Made when first read, so that a tokenizer that we can't follow doesn't bar the weights."""

    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata

    def __getitem__(self, name: str) -> bytes:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        kinds = ("llama", "gpt2", "gemma4", "none", "no_vocab")
        if self._metadata.choice(f"{_PREFIX}model", kinds, "none") in ("none", "no_vocab"):
            return {}
        self._metadata.get(f"{_PREFIX}tokens", list)
        return {name: text.encode() for name, text in _files_of(_Vocabulary(self._metadata))}


def _files_of(vocabulary: _Vocabulary) -> Iterator[tuple[str, str]]:
    metadata, is_scored = vocabulary.metadata, vocabulary.kind == "llama"
    pre = "default" if is_scored else metadata.get(f"{_PREFIX}pre", str, "") or "default"
    pre = "gemma4" if vocabulary.kind == "gemma4" else pre
    if pre not in gguf_splitting.PATTERNS:
        raise metadata.error(f"{_PREFIX}pre is {pre!r}, a way to split text that opkiln lacks")
    types = vocabulary.types()
    spelled = {
        name: vocabulary.tokens[token]
        for name in ("bos", "eos", "unknown", "padding")
        if (token := vocabulary.named(name)) is not None
    }
    defaults = {"bos": is_scored or pre in gguf_splitting.ADDS_BOS, "eos": False}
    ends = {
        name: spelled[name]
        for name, default in defaults.items()
        if name in spelled and metadata.get(f"{_PREFIX}add_{name}_token", bool, default)
    }
    if pre == "gemma4" and "bos" in spelled:  # Early files turn it off, and llama.cpp back on.
        ends = {"bos": spelled["bos"]} | ends
    parts = _scored_pieces(vocabulary, types) if is_scored else _merged_words(vocabulary, pre)
    parts["added_tokens"] = _added_tokens(vocabulary, types)
    parts["post_processor"] = _post_processor(ends, vocabulary.ids)
    parts["version"] = "1.0"
    yield "tokenizer.json", json.dumps(parts, ensure_ascii=False, check_circular=False)

    # transformers makes each named token special, which a default id that is a letter must not be.
    config = {
        f"{name[:3]}_token": spelling
        for name, spelling in spelled.items()
        if types[vocabulary.ids[spelling]] in _ADDED_TYPES or len(spelling) > 1
    }
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    yield "tokenizer_config.json", json.dumps(config, ensure_ascii=False, indent=2)

    if metadata.get("tokenizer.chat_template", str, ""):
        template = metadata.values["tokenizer.chat_template"]
        if "bos" in ends and "bos_token" not in template and ends["bos"] not in template:
            template = "{{ bos_token }}{# llama.cpp adds it #}\n" + template
        yield "chat_template.jinja", template


def _scored_pieces(vocabulary: _Vocabulary, types: list[int]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the best-scored piece, and so do these."""
    ids, scores = vocabulary.ids, vocabulary.array("scores", int | float, [0] * len(types))
    # Among equal scores the leftmost pair goes first, which is the one that has grown the most.
    ranked = sorted(
        (-scores[token], -cut, token, piece[:cut], piece[cut:])
        for piece, token in ids.items()
        if types[token] == TokenType.NORMAL
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    adds_space = vocabulary.metadata.get(f"{_PREFIX}add_space_prefix", bool, True)
    return _piece_parts(vocabulary, [row[-2:] for row in ranked], adds_space)


def _piece_parts(vocabulary: _Vocabulary, merges: list[Any], adds_space: bool) -> dict[str, Any]:
    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    prepend = [{"type": "Prepend", "prepend": _SPACE}] * adds_space
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    decoders = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    unknown = vocabulary.named("unknown")
    model = {"type": "BPE", "vocab": vocabulary.ids, "merges": merges, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prepend, replace(" ", _SPACE)]},
        "model": model | {"unk_token": None if unknown is None else vocabulary.tokens[unknown]},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merged_words(vocabulary: _Vocabulary, pre: str) -> dict[str, Any]:
    vocabulary.metadata.choice(f"{_PREFIX}metaspace.prepend_scheme", ("never",), "never")
    vocabulary.metadata.get(f"{_PREFIX}merges", list)
    ids, merges = vocabulary.ids, []
    # The first of two equal merges counts, and a part may itself start with a space.
    for merge in dict.fromkeys(vocabulary.array("merges", str, [])):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in gguf_splitting.PATTERNS[pre]
    ]
    if pre in gguf_splitting.SPELLS_PIECES:
        parts = _piece_parts(vocabulary, merges, adds_space=False)
    else:
        to_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        steps.append({"type": "ByteLevel", **to_bytes})
        model = {"type": "BPE", "vocab": ids, "merges": merges}
        whole_words = {"ignore_merges": pre in gguf_splitting.TAKES_WHOLE_WORDS}
        parts = {"model": model | whole_words, "decoder": steps[-1]}
    return parts | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _added_tokens(vocabulary: _Vocabulary, types: list[int]) -> list[dict[str, Any]]:
    name = vocabulary.metadata.get("general.name", str, "")
    is_phi_3 = "phi-3" in name or "phi3" in name  # Its markers swallow the spaces after them.
    return [
        {
            "id": token,
            "content": spelling,
            "special": kind != TokenType.USER_DEFINED,
            "rstrip": is_phi_3 and spelling not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for token, (spelling, kind) in enumerate(zip(vocabulary.tokens, types, strict=True))
        if kind in _ADDED_TYPES
    ]


def _post_processor(ends: dict[str, str], ids: dict[str, int]) -> dict[str, Any]:
    """Puts ``ends["bos"]`` before a text and ``ends["eos"]`` after it, if they are there."""

    def around(sequence: str) -> list[dict[str, Any]]:
        items = {name: {"SpecialToken": {"id": it, "type_id": 0}} for name, it in ends.items()}
        items["text"] = {"Sequence": {"id": sequence, "type_id": 0}}
        return [items[name] for name in ("bos", "text", "eos") if name in items]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            it: {"id": it, "ids": [ids[it]], "tokens": [it]} for it in ends.values()
        },
    }
