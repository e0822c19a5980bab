"""Reads a tokenizer from its files, or takes it from transformers."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from opkiln._checkpoints.names import VOCABULARIES
from opkiln._checkpoints.settings import CheckpointError, Settings, find_file, fold_case
from opkiln._checkpoints.snapshot import Snapshot, read_folder

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclasses.dataclass
class TokenizerSpec:
    """All that decides a model's ids."""

    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # What a template calls ``eos_token`` and so on.
    chat_template: str | None


def tokenizer_files(path: Path) -> Mapping[str, bytes]:
    """Those of a checkpoint's folder or GGUF, without its weights."""
    if path.is_dir():
        return read_folder(path, Snapshot.tokenizer_files)
    from opkiln._checkpoints.formats import gguf_file, gguf_tokenizer

    return gguf_tokenizer.TokenizerFiles(gguf_file.read_file(path)[0])


def read_tokenizer(
    files: Mapping[str, bytes], source: Path, model_config: Mapping[str, Any]
) -> TokenizerSpec | None:
    """None if ``files``, which came from ``source``, hold no vocabulary.

    A tokenizer.json is used as it is written. transformers would replace its steps with those of
    the class that tokenizer_config.json names.
    """
    if "tokenizer.json" not in files:
        return _converted(files, source) if files.keys() & VOCABULARIES else None
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        config |= fold_case(Settings.parse(files.get(name, b"{}"), source / name).values)
    try:
        tokenizer = Tokenizer.from_str(files[name := "tokenizer.json"].decode("utf-8-sig"))
        name = "tokenizer_config.json"
        named = _add_tokens(tokenizer, config)
        template = _default_template(config.get("chat_template"))
        if (name := "chat_template.jinja") in files:
            template = files[name].decode("utf-8-sig")
    except Exception as error:  # The tokenizers package raises plain Exception.
        blamed = source / name if source.is_dir() else source
        raise CheckpointError(blamed, f"the tokenizer can't be loaded: {error}") from error
    # Where the files are silent, the tokenizer's class would supply the model's own.
    for key in {"bos_token", "eos_token"} - config.keys():
        if isinstance(token := model_config.get(f"{key}_id"), int) and (
            added := tokenizer.get_added_tokens_decoder().get(token)
        ):
            named[key] = added.content
    return TokenizerSpec(tokenizer, named, template)


def _add_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that only ``config`` lists, and returns those that it names."""
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict) and value
    }
    known = {added.content for added in tokenizer.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {}
    for entry in (listed[token] for token in sorted(listed, key=int)):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
            known.add(entry["content"])
    others = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    for spelling in (*named.values(), *(others if isinstance(others, list) else ())):
        spelling = spelling["content"] if isinstance(spelling, dict) else spelling
        if spelling not in known and tokenizer.token_to_id(spelling) is not None:
            tokenizer.add_special_tokens([spelling])
    return named


def _default_template(templates: Any) -> str | None:
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    template = templates.get("default") if isinstance(templates, dict) else templates
    if not isinstance(template, str | None):
        raise ValueError(f"chat_template must be text, got {template!r:.80}")
    return template or None


def _converted(files: Mapping[str, bytes], folder: Path) -> TokenizerSpec:
    """An older vocabulary, which transformers can convert only from its folder."""
    from transformers import AutoTokenizer

    from opkiln._checkpoints.config import make_config

    config = make_config(Settings.read(find_file(folder, "config.json") or folder / "config.json"))
    try:
        spec = spec_of(
            AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        )
    except Exception as error:
        raise CheckpointError(folder, f"its tokenizer can't be loaded: {error}") from error
    if tokenizer_files(folder) != files:
        raise CheckpointError(folder, "its tokenizer has changed since its weights were read")
    return spec


def spec_of(tokenizer: Any) -> TokenizerSpec:
    """A copy of a transformers tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    named = {key: it for key, it in tokenizer.special_tokens_map.items() if isinstance(it, str)}
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    return TokenizerSpec(copy, named, _default_template(tokenizer.chat_template))
