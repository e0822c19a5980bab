"""The codecs of Python and C++ against the tokenizers library, token for token."""

import json
import random
import shutil
import sys
import unicodedata

import pytest
from checkpoint_support import ids_of, tiny_model, tiny_tokenizer
from text_support import (
    BYTE_LEVEL,
    SENTENCE_PIECE,
    TEXTS,
    codec_of,
    in_cpp,
    needs_tokenize,
    streamed,
    trained_tokenizer,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

import opkiln
from opkiln._text import methods

pytestmark = needs_tokenize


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


def assert_follows(tokenizer, folder, texts):
    codec = codec_of(tokenizer)
    constants, added = codec.constants(), tokenizer.get_added_tokens_decoder().values()
    special = [token.content for token in added if token.special]
    for text, (ids, decoded) in zip(texts, in_cpp(folder, constants, texts), strict=True):
        if not any(spelling in text for spelling in special):
            assert ids == tokenizer.encode(text).ids, ascii(text)
        assert ids == codec.encode_raw(text), ascii(text)
        assert decoded == streamed(codec, ids), ascii(text)
        assert decoded.lstrip() == tokenizer.decode(ids).lstrip(), ascii(text)
    for text, (ids, _) in zip(texts, in_cpp(folder, constants, texts, special=True), strict=True):
        expected = tokenizer.encode(text).ids
        assert ids == codec.encode_raw(text, special=True) == expected, ascii(text)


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
    ((_, text),) = in_cpp(tmp_path, codec_of(tokenizer).constants(), ["".join(texts)])
    assert text == normalizers.NFC().normalize_str("".join(texts))


@pytest.mark.parametrize("kind", ["llama3", "llama2"])
def test_long_runs_neither_overflow_the_stack_nor_take_quadratic_time(kind, tmp_path):
    tokenizer = trained_tokenizer(kind)
    texts = [" " * 100_000 + "x", "Hello" * 20_000]
    found = in_cpp(tmp_path, codec_of(tokenizer).constants(), texts)
    assert [ids for ids, _ in found] == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", ["llama3", "llama2", "mistral"])
def test_a_prompt_cannot_spell_a_special_token(kind, tmp_path):
    tokenizer = trained_tokenizer(kind)
    ((ids, text),) = in_cpp(tmp_path, codec_of(tokenizer).constants(), ["<s></s><s>"])
    assert not {1, 2} & set(ids)
    assert text.lstrip() == "<s></s><s>"


@pytest.mark.parametrize("kind", ["llama3", "llama2"])
def test_bos_is_added_once_and_markers_keep_their_ways_with_spaces(kind, tmp_path):
    tokenizer = trained_tokenizer(kind)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    flags = {"[L]": {"lstrip": True}, "[R]": {"rstrip": True}, "[N]": {"normalized": True}}
    tokenizer.add_special_tokens(
        [AddedToken(text, special=True, **{"normalized": False} | it) for text, it in flags.items()]
    )
    codec, texts = codec_of(tokenizer), ["a  [L]  b [R] \n c", "[N]a [N] b", "a</s>b", ""]
    expected = [tokenizer.encode(text).ids for text in texts]
    texts.append("<s>a")
    expected.append(tokenizer.encode("<s>a").ids[1:])
    assert [codec.encode_raw(text, special=True) for text in texts] == expected
    assert [ids for ids, _ in in_cpp(tmp_path, codec.constants(), texts, special=True)] == expected


def test_a_stream_gives_whole_characters_and_survives_a_broken_one():
    tokenizer = trained_tokenizer("llama2")
    codec = codec_of(tokenizer)
    stream = codec.stream()
    assert [it for it in map(stream.push, codec.encode_raw("a🦀")) if it] == [" ", "a", "🦀"]
    ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in b"\xe8\xaa\n\xc3\xa9\xc3"]
    assert streamed(codec, [*ids, 1, 10**6]) == "\ufffd\né\ufffd"


def test_a_stream_of_word_pieces():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}))
    tokenizer.decoder = decoders.WordPiece()
    assert streamed(codec_of(tokenizer), [1, 2, 1]) == " ab a"


@pytest.mark.parametrize("prompt", [b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"])
def test_invalid_utf8_is_refused(prompt, tmp_path):
    codec, text = codec_of(trained_tokenizer("llama2")), prompt.decode(errors="surrogateescape")
    assert in_cpp(tmp_path, codec.constants(), [text]) == [(None, "the prompt is not valid UTF-8")]
    with pytest.raises(ValueError, match="not valid UTF-8"):
        codec.encode_raw(text)


@pytest.mark.parametrize("unit", ["Hello ", "</s>", "a</s>"])
def test_a_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(unit, tmp_path):
    codec, text = codec_of(trained_tokenizer("llama3")), unit * 100_000
    with pytest.raises(ValueError, match="context limit is 99") as refusal:
        codec.encode_raw(text, special=True, limit=99)
    found = in_cpp(tmp_path, codec.constants(), [text], special=True, limit=99)
    assert found == [(None, str(refusal.value))]


def test_a_text_of_far_too_many_bytes_is_not_tokenized_at_all(tmp_path):
    codec, text = codec_of(trained_tokenizer("llama3"), "{{ messages[0].content }}"), "é" * 2**20
    message = "the prompt has 2097152 bytes, but the context limit is 99 tokens"
    chat = [{"role": "user", "content": text}]
    assert in_cpp(tmp_path, codec.constants(), [text, chat], limit=99) == [(None, message)] * 2
    for encode, prompt in ((codec.encode_raw, text), (codec.encode_chat, chat)):
        with pytest.raises(ValueError, match=message):
            encode(prompt, limit=99)


def test_a_long_text_that_fits_keeps_its_ids(tmp_path):
    tokenizer = trained_tokenizer("llama3")
    tokenizer.add_tokens([word := "a very long token indeed"])
    codec, ids = codec_of(tokenizer), [tokenizer.token_to_id(word)] * 2000
    assert codec.encode_raw(word * 2000, limit=2001) == ids
    assert in_cpp(tmp_path, codec.constants(), [word * 2000], limit=2001)[0][0] == ids


@pytest.mark.parametrize("pattern", [r"(ab)+", r"a+?b", r"a*", r"(?<=a)b", r"\bword", r"^a"])
def test_a_pattern_that_the_runner_cannot_follow_is_refused(pattern, capsys):
    tokenizer = trained_tokenizer("llama2")
    tokenizer.pre_tokenizer = splitters.Split(Regex(pattern), "isolated")
    assert methods.TOKENIZER_TABLES not in codec_of(tokenizer).constants()
    assert f"its pattern {pattern!r} is not supported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"normalizer": {"type": "NFKC"}}, "its NFKC step is not supported"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "not BPE"),
    ],
)
def test_other_steps_and_models_are_left_to_python(part, message, tmp_path, capsys):
    parts = json.loads(trained_tokenizer("llama2").to_str()) | part
    constants = codec_of(Tokenizer.from_str(json.dumps(parts))).constants()
    assert message in capsys.readouterr().err
    assert "only Python can run" in in_cpp(tmp_path, constants, ["a"])[0][1]


def test_tokenizer_json_counts_as_written_whatever_class_is_named(tmp_path):
    tokenizer = trained_tokenizer("smollm2")
    listed = {str(tokenizer.get_vocab_size()): {"content": "<|late|>", "special": False}}
    config = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": listed}
    tiny_model().save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = [*tokenizer.encode("a  12345").ids, tokenizer.get_vocab_size()]
    assert ids_of(tmp_path, "a  12345<|late|>") == expected

    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(), "utf-16")
    with pytest.raises(ValueError, match=r"tokenizer\.json: the tokenizer can't be loaded"):
        ids_of(tmp_path, "a")


def test_a_vocabulary_with_no_tokenizer_json(tmp_path):
    tokenizer = trained_tokenizer("smollm2")
    tiny_model().save_pretrained(tmp_path)
    tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert ids_of(tmp_path, "Hello, world!") == tokenizer.encode("Hello, world!").ids


@pytest.mark.parametrize("origin", ["none", "no tokenizer", "emptied", "removed"])
def test_a_model_with_no_tokenizer_takes_ids_and_explains_text(origin, tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "no tokenizer")
    (tmp_path / "emptied").mkdir()
    model.name_or_path = "" if origin == "none" else str(tmp_path / origin)
    opened = opkiln.LanguageModel(model)
    assert len(opened.generate([1, 2], 3, ignore_stop=True).tokens) == 3
    with pytest.raises(ValueError, match="has no tokenizer; give the prompt as token ids"):
        opened.generate("a")


def test_a_loaded_model_keeps_its_tokenizer_when_its_folder_goes(tmp_path):
    opkiln.save_model(tiny_model(), tmp_path / "a", tokenizer=tiny_tokenizer())
    model = opkiln.load_model(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert opkiln.LanguageModel(model).encode("a b") == [3, 1, 4]
