"""How llama.cpp cuts text into words, for each value of ``tokenizer.ggml.pre``.

Each pattern in turn cuts the pieces that the earlier ones left. They give llama.cpp's words, even
where those differ from the original tokenizer's: it knows the case only of ASCII letters.
"""

_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTER = r"[\p{L}\p{M}]"
_OTHER = r"[^\s\p{L}\p{N}]"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_BY_LINE = r"[^\n]+|\n+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?{_NUMBER}| ?{_OTHER}+|{_SPACES}"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff&&[^\s]]+"
# Letters that have a case, less those that its authors left out.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK_WORD = rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?{_LETTER}+"
_SIGNS = r" ?[\p{P}\p{S}]+"
_YOUTU_CJK = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    rf"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)


def _gpt4(
    digits: str, word: str = r"\p{L}+", signs: str = rf"{_OTHER}+[\r\n]*", spaces: str = _LINES
) -> str:
    """GPT-4's pattern, which most later tokenizers vary."""
    return f"{_CONTRACTION}|{_LEAD}{word}|{digits}| ?{signs}|{spaces}"


def _cased(digits: str, suffix: str = "") -> str:
    """GPT-4o's pattern, in which a capital starts a word."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?{_OTHER}+[\r\n/]*|{_LINES}"


def _uncased(rest: str) -> str:
    return f"{_LEAD}{_LETTER}+(?:{_CONTRACTION})?|{rest}|{_LINES}"


_HALVING_SPACES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1))
_ONE_LINE = rf"\s*[\r\n]|{_SPACES}"

_PATTERNS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": [
        _GPT2
    ],
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": [_DIGIT, _GPT2],
    "chameleon": [
        *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT),
        *(r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
    ],
    "poro-chat bloom gpt3-finnish": [_BLOOM],
    "viking": [_BLOOM, _DIGIT],
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 dbrx smaug-bpe "
    "chatglm-bpe glm4 glm5": [_gpt4(_DIGITS)],
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": [
        _gpt4(_DIGIT)
    ],
    "qwen35": [_gpt4(_DIGIT, f"{_LETTER}+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")],
    "bailingmoe bailingmoe2 llada-moe": [_gpt4(_DIGIT, spaces=_ONE_LINE)],
    "seed-coder": [_gpt4(_DIGIT, signs=f"{_OTHER}+")],
    "ufakzeka": [_gpt4(_DIGIT).removeprefix(f"{_CONTRACTION}|")],
    "laguna": [_BY_LINE, _gpt4(_DIGIT)],
    "minicpm5": [_DIGITS, _gpt4(_NUMBER)],
    "k2-horizon": [_gpt4(_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")],
    "jais-2": [_gpt4(_DIGITS, spaces=rf"\s*[\r\n]+|{_HALVING_SPACES}\s{{1,2}}(?!\S)|\s")],
    "exaone-moe": [
        _gpt4(
            _DIGIT,
            rf"\p{{L}}{_LETTER}*(?: \p{{L}}{_LETTER}*)*",
            rf"{_OTHER}+[\r\n/]?",
            _ONE_LINE,
        )
    ],
    "tekken pixtral": [_cased(_DIGIT)],
    "tekken-num3": [_cased(rf"{_DIGITS}(?=(?:\p{{N}}{{3}})*(?!\p{{N}}))|\p{{N}}{{1,2}}")],
    "gpt-4o llama4 kanana2 talkie inkling2 minimax-m2 granite-embed-multi-97m": [
        _cased(_DIGITS, f"(?:{_CONTRACTION})?")
    ],
    "youtu": [_YOUTU_CJK, _uncased(rf"{_DIGIT}| ?{_OTHER}+[\r\n/]*")],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT],
    "deepseek-llm": [
        *(r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_CJK, _NUMBER)
    ],
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": [
        *(_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORD}|{_SIGNS}[\r\n]*|{_LINES}")
    ],
    "spark2_5": [_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORD}|{_SIGNS}|[\r\n]|{_SPACES}", _DIGIT],
    "zonos3": [rf"{_DIGITS}| ?{_OTHER}{{2,}}[\r\n/]*| +(?!\S)"],
    "gemma4 sarvam-moe domyn-small": [_BY_LINE],
}
PATTERNS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}

# Tokens are spelled as in SentencePiece, and not with a character for each byte.
SPELLS_PIECES = {"gemma4", "sarvam-moe", "domyn-small"}
_LIKE_LLAMA_3 = {
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"),
    *("lfm2", "tekken", "pixtral", "tekken-num3"),
}
# A text starts with BOS, unless the file says otherwise.
ADDS_BOS = {*_LIKE_LLAMA_3, "chameleon"}
# A word that is in the vocabulary is one token, whatever the merges would give.
TAKES_WHOLE_WORDS = {
    *_LIKE_LLAMA_3,
    *("minicpm5", "youtu", "glm4", "glm5", "inkling2", "granite-embed-multi-97m"),
}
