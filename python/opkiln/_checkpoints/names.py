"""The names of a model folder's files. Any other file in the folder is the user's."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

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
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "bpe.codes",
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "vocab-tgt.json",
    "word_pronunciation.json",
    "word_shape.json",
)
