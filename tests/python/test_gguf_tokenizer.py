"""A GGUF's tokenizer. The expected tokens are those that llama.cpp gives for such files."""
# ruff: noqa: RUF001

import gguf
import numpy as np
import pytest
from text_support import in_cpp, needs_tokenize, streamed

import opkiln
from opkiln._checkpoints.formats.gguf_splitting import PATTERNS
from opkiln._checkpoints.loading import open_contents
from opkiln._text.codecs import codec_of_checkpoint
from opkiln._text.stream import BYTE_CHARACTERS

pytestmark = needs_tokenize

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, _, BYTE = range(1, 7)
MERGES = ["Ġ Ġ", "1 2", "12 3", "123 4", "a b", "Ġ ab", "a B", "' S", "Ċ Ċ", "a Ċ"]
PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "bc": -1.0, "ab": -2.0, "▁a": -3.0}


def words(pre="gpt-2", added=None, **keys):
    """The tokens and keys of a byte-level vocabulary."""
    spellings = [*map(chr, BYTE_CHARACTERS), *(merge.replace(" ", "") for merge in MERGES), "xyz"]
    tokens = {"<s>": CONTROL, "<e>": CONTROL, **dict.fromkeys(spellings, NORMAL), **(added or {})}
    own = {"tokenizer_model": "gpt2", "tokenizer_pre": pre, "token_merges": MERGES}
    return tokens, own | {"bos_token_id": 0, "eos_token_id": 1} | keys


def pieces(**keys):
    """Those of a SentencePiece vocabulary."""
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|endoftext|>": CONTROL}
    tokens |= {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(PIECES, NORMAL)
    scores = [PIECES.get(token, 0.0) for token in tokens]
    return tokens, {"tokenizer_model": "llama", "token_scores": scores} | keys


def write(folder, tokens, keys):
    writer = gguf.GGUFWriter(path := folder / "a.gguf", "llama")
    sizes = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"block_count": 1, "head_count": 2, "layer_norm_rms_eps": 1e-5}
    listed = {"token_list": list(tokens), "token_types": list(tokens.values())}
    for name, value in (sizes | listed | keys).items():
        getattr(writer, f"add_{name}")(value)
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": (len(tokens), 32)} | {f"blk.0.{name}": (32, 32) for name in layers}
    shapes |= {f"{name}_norm": (32,) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def codec_at(path):
    return codec_of_checkpoint(open_contents(path))


@pytest.fixture
def spell(tmp_path):
    """A prompt's tokens, on which Python and C++ must agree."""

    def spell(vocabulary, prompt, special=False):
        codec = codec_at(write(tmp_path, *vocabulary))
        is_raw = isinstance(prompt, str)
        ids = codec.encode_raw(prompt, special) if is_raw else codec.encode_chat(prompt)
        assert in_cpp(tmp_path, codec.constants(), [prompt], special)[0][0] == ids
        return " ".join(list(vocabulary[0])[token] for token in ids)

    return spell


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB Ġ Ġ 1234 ' S Ċ Ċ x y z"),
        ("default", "aB Ġ Ġ 123 4 ' S Ċ Ċ x y z"),
        ("smollm", "aB ĠĠ 1 2 3 4 ' S Ċ Ċ x y z"),
        ("qwen2", "aB Ġ Ġ 1 2 3 4 'S ĊĊ x y z"),
        ("llama-bpe", "<s> aB Ġ Ġ 123 4 'S ĊĊ xyz"),
        ("tekken", "<s> a B Ġ Ġ 1 2 3 4 'S ĊĊ xyz"),
        ("deepseek-llm", "aB ĠĠ 1234 ' S Ċ Ċ x y z"),
    ],
)
def test_the_pre_type_decides_splitting_bos_and_whole_words(pre, expected, spell):
    assert spell(words(pre), "aB  1234'S\n\nxyz") == expected


def test_every_pre_type_keeps_the_whole_text(tmp_path):
    text = "Größe  1234'S\r\n\n中文 ?! "
    for pre in {tuple(patterns): pre for pre, patterns in PATTERNS.items()}.values():
        vocabulary = words(pre, {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {"▁": NORMAL})
        codec = codec_at(write(tmp_path, *vocabulary))
        assert streamed(codec, codec.encode_raw(text)) == text, pre


def test_the_file_s_own_keys_for_bos_and_eos_win(spell):
    assert spell(words("llama-bpe", add_bos_token=False, add_eos_token=True), "ab") == "ab <e>"
    assert spell(words("qwen2", add_bos_token=True), "ab") == "<s> ab"


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abc", "<s> ▁a bc"),  # The best score goes first, wherever it is.
        ({}, " a\né", "<s> ▁ ▁a <0x0A> <0xC3> <0xA9>"),
        ({}, "a</s>a", "<s> ▁a </s> ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "a</s>a", "a </s> a"),
        ({"name": "Phi3"}, "a</s> \n a", "<s> ▁a </s> ▁a"),
    ],
)
def test_sentencepiece_s_scores_spaces_and_bytes(keys, text, expected, spell):
    assert spell(pieces(**keys), text, special=True) == expected


def test_gemma_4_merges_pieces_within_a_line_and_always_adds_bos(spell):
    tokens = pieces()[0] | dict.fromkeys(["\n", "a\n"], NORMAL)
    keys = {"tokenizer_model": "gemma4", "token_merges": ["a \n", "a b", "b c", "▁ a"]}
    keys |= {"bos_token_id": 1, "add_bos_token": False, "add_space_prefix": False}
    assert spell((tokens, keys), "abc a\né") == "<s> ab c ▁a \n <0xC3> <0xA9>"


def test_only_user_defined_tokens_are_read_in_plain_text(spell):
    vocabulary = words(added={"<c>": CONTROL, "<｜u▁>": USER_DEFINED, "<eos>": NORMAL})
    assert spell(vocabulary, "<c><｜u▁><eos>") == "< c > <｜u▁> < e o s >"
    assert spell(vocabulary, "<c><｜u▁><eos>", special=True) == "<c> <｜u▁> <eos>"


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_conversation_has_one_bos_and_only_the_template_s_markers(start, spell):
    template = start + "<u>{{ messages[0].content }}<u>"
    vocabulary = words("llama-bpe", {"<u>": USER_DEFINED}, chat_template=template)
    assert spell(vocabulary, [{"role": "user", "content": "a<u>"}]) == "<s> <u> a < u > <u>"


@pytest.mark.parametrize(
    ("added", "keys", "expected"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|start|>"], {}, {"<e>", "<|eot_id|>", "<|eom_id|>"}),
        (["<|file_sep|>", "<|fim_prefix|>"], {"eot_token_id": 0}, {"<e>", "<s>", "<|file_sep|>"}),
        (["<|end|>"], {}, {"<e>", "<|end|>"}),
        (["<|end|>", "<|call|>", "<|return|>"], {}, {"<e>", "<|call|>", "<|return|>"}),
    ],
)
def test_stop_tokens_are_found_by_key_and_by_spelling(added, keys, expected, tmp_path):
    tokens, keys = words(added=dict.fromkeys(added, CONTROL), **keys)
    stops = opkiln.load_model(write(tmp_path, tokens, keys)).generation_config.eos_token_id
    assert {list(tokens)[token] for token in stops} == expected


@pytest.mark.parametrize("vocabulary", [words("llama-bpe"), pieces()])
def test_a_converted_folder_gives_the_same_ids_in_transformers_too(vocabulary, tmp_path):
    from transformers import AutoTokenizer

    path, text = write(tmp_path, *vocabulary), " abc  1234"
    opkiln.save_model(opkiln.load_model(path), folder := tmp_path / "folder")
    expected = codec_at(path).encode_raw(text)
    assert codec_at(folder).encode_raw(text) == expected
    assert AutoTokenizer.from_pretrained(folder).encode(text) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer_pre": "tomorrow"}, "pre is 'tomorrow'"),
        ({"tokenizer_model": "rwkv"}, "model is 'rwkv'"),
        ({"token_types": [1, 1]}, "token_type is too short"),
    ],
)
def test_a_tokenizer_that_we_cannot_follow_is_named(keys, message, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.gguf: tokenizer\.ggml\.{message}"):
        opkiln.LanguageModel(write(tmp_path, *words(**keys)))
