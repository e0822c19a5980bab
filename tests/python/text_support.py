"""Text in many scripts, and small tokenizers that are built like the well-known ones."""
# ruff: noqa: RUF001

import json
import subprocess
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters

from opkiln._checkpoints.tokenizer import TokenizerSpec
from opkiln._text.codec import Codec
from support import BUILD

TOKENIZE = BUILD / "tests" / "cpp" / "tokenize"
needs_tokenize = pytest.mark.skipif(not TOKENIZE.exists(), reason="opkiln-run is not built")

TEXTS = [
    "Hello, world! It's what we'LL do: I'm sure they'd've liked 1234567 of 3.14159%.",
    "Größe, naïve café, ſ'ſ, İstanbul'da ılık; Łódź, Tiếng Việt có dấu.",
    "Съешь же ещё этих мягких булок. Ξεσκεπάζω την ψυχοφθόρα βδελυγμία.",
    "日本語のテキスト、カタカナ。中文没有空格，数字１２３和Ⅻ、½。한국어 문장입니다.",
    "مرحبا بالعالم ١٢٣٤ שָׁלוֹם עוֹלָם",
    "नमस्ते दुनिया १२३ क़ ড়া สวัสดีชาวโลก வணக்கம் བོད་ཡིག ሰላም ქართული",
    "👩‍👩‍👧 🇯🇵 ❤️ 𝔘𝔫𝔦 𠀀 \ufffd \x00\x01\x1c\x7f\x85",
    "def f(x):\r\n\tif x:  \n\n        return  a/b\xa0\u2003\u3000 //\n/ \n",
    "   spaces before, ▁ in the middle, and after   ",
    "<s>user</s> <think> a <thinking>b  <|pad|>  c <unk> HTTPServer camelCase",
]
TEXTS += [unicodedata.normalize("NFD", text) for text in TEXTS[1:6]]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _words(digits):
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _split(pattern, behavior="isolated", invert=False):
    return splitters.Split(Regex(pattern), behavior, invert)


def _bytes(*first, use_regex=False, add_prefix_space=False):
    return splitters.Sequence([*first, splitters.ByteLevel(add_prefix_space, use_regex=use_regex)])


_CASED = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n/]*|\s+$|{_SPACES}"
)
_UNDERLINE = normalizers.Replace(" ", "▁")
# Each one's normalizer and pre-tokenizer.
BYTE_LEVEL = {
    "gpt2": (None, _bytes(use_regex=True, add_prefix_space=True)),
    "smollm2": (None, _bytes(splitters.Digits(True), use_regex=True)),
    "llama3": (None, _bytes(_split(_words(r"\p{N}{1,3}")))),
    "qwen": (normalizers.NFC(), _bytes(_split(_words(r"\p{N}")))),
    "cased": (None, _bytes(_split(_CASED, "removed", invert=True))),
    "falcon": (None, _bytes(splitters.Punctuation("contiguous"), splitters.Digits(False))),
}
SENTENCE_PIECE = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), _UNDERLINE]), None),
    "mistral": (None, splitters.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (_UNDERLINE, splitters.Split("▁", "merged_with_previous")),
    "unknowns": (None, splitters.Metaspace(prepend_scheme="always", split=True)),
}


def trained_tokenizer(kind, size=700):
    """It has not seen the last texts, so some characters are new to it."""
    is_bytes = kind in BYTE_LEVEL
    falls_back = not is_bytes and kind != "unknowns"
    unknown = {} if is_bytes else {"unk_token": "<unk>", "fuse_unk": True}
    tokenizer = Tokenizer(models.BPE(byte_fallback=falls_back, **unknown))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (BYTE_LEVEL | SENTENCE_PIECE)[kind]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=splitters.ByteLevel.alphabet() if is_bytes else [],
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS[:10] + ["<s>"] * 20, trainer)

    parts = json.loads(tokenizer.to_str())
    vocabulary = parts["model"]["vocab"]
    extra = [f"<0x{byte:02X}>" for byte in range(256)] if falls_back else []
    for spelling in [*extra, "Ġunmerged"]:
        vocabulary[spelling] = len(vocabulary)
    parts["model"]["ignore_merges"] = kind == "llama3"
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    pieces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = (
        decoders.ByteLevel() if is_bytes else decoders.Sequence([*pieces, decoders.Strip(" ", 1)])
    )
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("<thinking>", normalized=True),
            AddedToken("<|pad|>", lstrip=True, rstrip=True, normalized=False),
        ]
    )
    return tokenizer


def codec_of(tokenizer, template=None):
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Codec(TokenizerSpec(Tokenizer.from_str(tokenizer.to_str()), named, template))


def streamed(codec, ids):
    stream = codec.stream()
    return "".join(map(stream.push, ids)) + stream.finish()


def in_cpp(folder, constants, prompts, special=False, limit=2**40):
    """For each text or conversation, its ids and what they decode to; or None and the error."""

    def request(prompt):
        if isinstance(prompt, list):
            fields = ["chat", *(it[key] for it in prompt for key in ("role", "content"))]
        else:
            fields = ["special" if special else "raw", prompt]
        return b"".join(it.encode(errors="surrogateescape") + b"\xfe" for it in fields) + b"\xff"

    def answer(printed):
        ids, _, text = printed.partition("\n")
        return (None, printed[1:]) if printed[0] == "!" else ([*map(int, ids.split())], text)

    for method, packed in constants.items():
        packed.numpy().tofile(folder / method)
    requests = b"".join(map(request, prompts))
    result = subprocess.run([TOKENIZE, folder, str(limit)], input=requests, capture_output=True)
    assert result.returncode == 0, result.stderr
    return [answer(printed.decode()) for printed in result.stdout.split(b"\xff")[:-1]]
