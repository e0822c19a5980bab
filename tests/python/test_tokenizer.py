"""opkiln-run's tokenizer against the tokenizers library, token for token."""

import json
import random
import subprocess
import sys
import unicodedata

import pytest
from text_support import BYTE_LEVEL, SENTENCE_PIECE, TEXTS, trained_tokenizer
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as splitters

from opkiln._text.codec import Encoder, TextStream
from opkiln._text.compile.vocabulary import tokenizer_tables
from opkiln._text.template import Template
from support import BUILD

TOKENIZE = BUILD / "tests" / "cpp" / "tokenize"
PLAIN = Template([], [])

pytestmark = pytest.mark.skipif(not TOKENIZE.exists(), reason="opkiln-run is not built")


def mixed_texts(count):
    """Scraps of the texts, between marks, spaces and characters from all of Unicode."""
    rng = random.Random(0)
    ranges = [(0, 0x250), (0x300, 0x370), (0x1100, 0x1200), (0, 0xD800), (0xE000, 0x20000)]
    ranges.append((0x20000, sys.maxunicode + 1))

    def scrap():
        if rng.random() < 0.4:
            return chr(rng.randrange(*rng.choice(ranges))) * rng.randint(1, 2)
        if rng.random() < 0.2:
            return rng.choice([" ", "  ", "\n", " \n ", "'S", "<think>", "<|pad|>", "</s>"])
        text = rng.choice(TEXTS)
        return text[(start := rng.randrange(len(text))) : start + rng.randint(1, 12)]

    return ["".join(scrap() for _ in range(rng.randint(1, 10))) for _ in range(count)]


def run_tokenize(folder, tables, template, prompts):
    paths = [folder / "tokenizer", folder / "template"]
    for path, packed in zip(paths, (tables, template.pack()), strict=True):
        packed.numpy().tofile(path)
    text = b"".join(prompt + b"\xff" for prompt in prompts)
    return subprocess.run([TOKENIZE, *paths], input=text, capture_output=True)


def in_cpp(folder, tables, texts, template=PLAIN):
    """The ids of each text, and what they decode to."""
    result = run_tokenize(folder, tables, template, [text.encode() for text in texts])
    assert result.returncode == 0, result.stderr
    answers = [answer.decode().partition("\n") for answer in result.stdout.split(b"\xff")[:-1]]
    return [([int(word) for word in ids.split()], text) for ids, _, text in answers]


def assert_follows(tokenizer, folder, texts):
    codec, tables = Encoder(tokenizer.to_str()), tokenizer_tables(tokenizer.to_str())
    added = tokenizer.get_added_tokens_decoder().values()
    special = [token.content for token in added if token.special]
    for text, (ids, decoded) in zip(texts, in_cpp(folder, tables, texts), strict=True):
        if not any(spelling in text for spelling in special):
            assert ids == tokenizer.encode(text, add_special_tokens=False).ids, ascii(text)
        assert ids == codec.encode(text), ascii(text)
        assert decoded == codec.decode(ids), ascii(text)
    inside = Template([1], [2], "a\n", " b", starts_text=False, trims_start=True, trims_end=True)
    for text, (ids, _) in zip(texts, in_cpp(folder, tables, texts[:200], inside), strict=False):
        assert ids == codec.encode_prompt(text, inside), ascii(text)


@pytest.mark.parametrize("kind", BYTE_LEVEL | SENTENCE_PIECE)
def test_each_kind_of_tokenizer_on_many_scripts(kind, tmp_path):
    texts = ["", "an unmerged word", *TEXTS, *mixed_texts(600)]
    assert_follows(trained_tokenizer(kind), tmp_path, texts)


def test_a_published_tokenizer(tmp_path):
    try:
        tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the tokenizer can't be had: {error}")
    assert_follows(tokenizer, tmp_path, [*TEXTS, "a<|im_end|>b", *mixed_texts(600)])


def test_every_character_is_composed_as_the_library_composes_it(tmp_path):
    characters = map(chr, [*range(0xD800), *range(0xE000, 0x30000)])
    affected = [
        it for it in characters if unicodedata.combining(it) or unicodedata.decomposition(it)
    ]
    texts = [f"{it}a\u0301{it}\u0323 {unicodedata.normalize('NFD', it)}" for it in affected]
    tokenizer = trained_tokenizer("qwen")
    ((_, text),) = in_cpp(tmp_path, tokenizer_tables(tokenizer.to_str()), ["".join(texts)])
    assert text == normalizers.NFC().normalize_str("".join(texts))


@pytest.mark.parametrize("kind", ["llama3", "llama2"])
def test_long_runs_neither_overflow_the_stack_nor_take_quadratic_time(kind, tmp_path):
    tokenizer = trained_tokenizer(kind)
    texts = [" " * 100_000 + "x", "Hello" * 20_000]
    found = in_cpp(tmp_path, tokenizer_tables(tokenizer.to_str()), texts)
    assert [ids for ids, _ in found] == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", ["llama3", "llama2", "mistral"])
def test_a_prompt_cannot_spell_a_special_token(kind, tmp_path):
    tokenizer = trained_tokenizer(kind)
    ((ids, text),) = in_cpp(tmp_path, tokenizer_tables(tokenizer.to_str()), ["<s></s><s>"])
    assert not {1, 2} & set(ids)
    assert text.lstrip() == "<s></s><s>"


def test_a_stream_gives_only_whole_characters():
    codec = Encoder(trained_tokenizer("llama2").to_str())
    stream = TextStream(codec)
    assert [it for it in map(stream.push, codec.encode("a🦀")) if it] == [" ", "a", "🦀"]


@pytest.mark.parametrize("prompt", [b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"])
def test_invalid_utf8_is_refused(prompt, tmp_path):
    tables = tokenizer_tables(trained_tokenizer("llama2").to_str())
    assert b"not valid UTF-8" in run_tokenize(tmp_path, tables, PLAIN, [prompt]).stderr


def test_damaged_tables_are_refused(tmp_path):
    tables = tokenizer_tables(trained_tokenizer("llama2").to_str())
    tables[len(tables) // 2] += 1
    assert b"checksum is wrong" in run_tokenize(tmp_path, tables, PLAIN, [b"a"]).stderr


@pytest.mark.parametrize("pattern", [r"(ab)+", r"a+?b", r"a*", r"(?<=a)b", r"\bword", r"^a"])
def test_a_pattern_that_the_runner_cannot_follow_is_refused(pattern):
    tokenizer = trained_tokenizer("llama2")
    tokenizer.pre_tokenizer = splitters.Split(Regex(pattern), "isolated")
    with pytest.raises(ValueError, match=r"its pattern .* is not supported"):
        tokenizer_tables(tokenizer.to_str())


def test_other_steps_and_models_are_refused():
    parts = json.loads(trained_tokenizer("llama2").to_str())
    with pytest.raises(ValueError, match="its NFKC step is not supported"):
        tokenizer_tables(json.dumps(parts | {"normalizer": {"type": "NFKC"}}))
    words = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    with pytest.raises(ValueError, match="it is WordLevel, not BPE"):
        tokenizer_tables(json.dumps(parts | {"model": words}))
