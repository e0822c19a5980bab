"""The names of a model folder's files. Any other file in the folder is the user's."""

import re
from pathlib import PurePosixPath
from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Older quantized checkpoints keep their settings apart from the config.
SCHEME_FILES = {
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
    "modelopt": "hf_quant_config.json",
}
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
TEMPLATES = "additional_chat_templates"  # A folder of .jinja files.

# Every name that one of transformers' tokenizers reads its vocabulary from.
VOCABULARIES = (
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "vocab-src.json",
    "prophetnet.tokenizer",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "tiktoken.model",
    "tokenizer.model",
)
_TOKENIZER_PARTS = (
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
)
# A few tokenizers need these. They mean nothing alone, so an old one is never removed.
RARE_TOKENIZER_PARTS = (
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json"),
    *("normalizer.json", "source.spm", "target.spm", "target_vocab.json", "vocab-tgt.json"),
    *("word_pronunciation.json", "word_shape.json"),
)
TOKENIZER_FILES = (*VOCABULARIES, *_TOKENIZER_PARTS, *RARE_TOKENIZER_PARTS)

# Each of these changes the model that a loader finds in the folder.
MODEL_FILES = (
    *(CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX, *SCHEME_FILES.values()),
    *(*VOCABULARIES, *_TOKENIZER_PARTS),
)


def is_inside(name: Any) -> bool:
    """Whether a name from a file stays in its folder, by its spelling: a hub cache is all links."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def numbered_parts(name: str) -> list[str]:
    """The names of all the files of a split model, given any one."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.\w+)", name, re.IGNORECASE)
    if match is None:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
