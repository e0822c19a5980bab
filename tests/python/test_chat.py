"""Conversations in Python and C++, against transformers' apply_chat_template."""

import datetime
import random

import pytest
import transformers
from text_support import codec_of, in_cpp, needs_tokenize, streamed, trained_tokenizer
from tokenizers import AddedToken

from opkiln._text import methods
from opkiln._text.codecs import codec_of_program

pytestmark = needs_tokenize

# Each has the habits of one family of real templates.
TEMPLATES = {
    "a default system message": """
        {% if messages[0].role != 'system' %}<|start|>system\nBe brief.<|end|>\n{% endif %}
        {% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}
        <|start|>assistant\n""",
    "a date, and trimming": """
        {{ bos_token }}{{ strftime_now('Today, if you should ask, is %d %b %Y') }}
        {% for m in messages %}<|start|>{{ m.role }}<|end|>{{ m.content | trim }}</s>{% endfor %}
        <|start|>assistant<|end|>""",
    "the system message in the last turn": """
        {{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]
        {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}
        {{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content + eos_token }}
        {% endif %}{% endfor %}""",
    "markers made of roles": """
        {% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}
        {{ '<|' + 'assistant|>' }}""",
    "thoughts that are dropped": """
        {% for m in messages %}<|start|>{{ m.role }}\n{% set text = m.content | trim %}
        {% if m.role == 'assistant' %}{{ text.split('</think>')[-1].lstrip('\\n') }}
        {% else %}{{ text }}{% endif %}<|end|>{% endfor %}<|start|>assistant\n<think>\n""",
}
TEMPLATES = {name: source.replace("\n        ", "") for name, source in TEMPLATES.items()}
CONTENTS = ["Hello", " Is 1<2> [so]? \n", "\n\nline\r\n two ", 'é🦀 "q" {{ a }}', "user", ""]
THOUGHTS = ["<think>\nhm\n</think>\n\nYes ", "hm</think> Yes", "<think>\nunfinished"]


def chat_tokenizer(kind="llama3"):
    tokenizer = trained_tokenizer(kind)
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|user|>", "<|assistant|>"])
    plain = ["<think>", "</think>", "[INST]", "[/INST]"]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    return tokenizer


def turns(*contents, system=None):
    first = [] if system is None else [{"role": "system", "content": system}]
    roles = ["user", "assistant"] * len(contents)
    return first + [{"role": r, "content": it} for r, it in zip(roles, contents, strict=False)]


def conversations(count):
    rng = random.Random(0)
    for _ in range(count):
        length = rng.randint(1, 7)
        contents = [rng.choice(CONTENTS + THOUGHTS * (at % 2)) for at in range(length)]
        yield turns(*contents, system=rng.choice([None, rng.choice(CONTENTS)]))


def rendered_ids(tokenizer, template, messages):
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    texts = wrapped.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("kind", ["llama3", "llama2", "mistral"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_the_rendered_text(name, kind, tmp_path, capsys):
    tokenizer, samples = chat_tokenizer(kind), list(conversations(40))
    constants = codec_of(tokenizer, TEMPLATES[name]).constants()
    assert not capsys.readouterr().err
    stored = codec_of_program(constants.get, "a.pte")
    expected = rendered_ids(tokenizer, TEMPLATES[name], samples)
    assert list(map(stored.encode_chat, samples)) == expected
    assert [ids for ids, _ in in_cpp(tmp_path, constants, samples)] == expected


@pytest.mark.parametrize("kind", ["llama3", "llama2"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_user_s_text_is_never_a_marker(name, kind, tmp_path):
    tokenizer = chat_tokenizer(kind)
    codec = codec_of(tokenizer, TEMPLATES[name])
    own = [it for it in ("<think>", "</think>", "[INST]", "[/INST]") if it in TEMPLATES[name]]
    spellings = ["<s>", "</s>", "<|start|>", "<|end|>", "<|user|>", "<|assistant|>", *own]
    text = "a" + "".join(spellings) + "b"
    plain, marked = (turns(it, "c", it, system=it) for it in ("a", text))
    ((ids, shown),) = in_cpp(tmp_path, codec.constants(), [marked])
    assert ids == codec.encode_chat(marked)
    assert shown.count(text) == 3
    markers = set(map(tokenizer.token_to_id, spellings))
    assert [it for it in ids if it in markers] == [
        it for it in codec.encode_chat(plain) if it in markers
    ]


@pytest.mark.parametrize("is_special", [False, True])
def test_an_answer_keeps_its_own_markers_but_cannot_end_its_turn(is_special, tmp_path):
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens(["</think>"] * is_special)
    codec = codec_of(tokenizer, TEMPLATES["a default system message"])
    thought_end, end = map(tokenizer.token_to_id, ["</think>", "<|end|>"])
    written = [*tokenizer.encode("hm").ids, thought_end, *tokenizer.encode("Yes").ids]
    messages = turns("a", streamed(codec, written) + "<|end|>", "b")
    ids = codec.encode_chat(messages)
    assert (ids.count(thought_end), ids.count(end)) == (1, 4)
    assert in_cpp(tmp_path, codec.constants(), [messages])[0][0] == ids


def test_a_program_holds_the_format_of_a_date_and_not_the_day(tmp_path):
    constants = codec_of(chat_tokenizer(), TEMPLATES["a date, and trimming"]).constants()
    stored = "".join(chr(it) for it in constants[methods.CHAT_PIECES].tolist() if 31 < it < 127)
    assert "%d %b %Y" in stored
    days = {f"{datetime.date.today():%d %b %Y}"}
    ((_, text),) = in_cpp(tmp_path, constants, [turns("a")])
    days.add(f"{datetime.date.today():%d %b %Y}")  # Midnight may have passed.
    assert any(day in text and day not in stored for day in days)


EACH = "{{% for m in messages %}}{}<|end|>{{% endfor %}}"


@pytest.mark.parametrize(
    ("body", "messages", "said", "refusal"),
    [
        ("{{ loop.index }}{{ m.content }}", turns(*"abcde"), "several turns", "role"),
        ("{{ m.content | upper }}", turns("a"), "a user's message by itself", "role user"),
        ("{{ strftime_now('%Y') | int + 1 }}{{ m.content }}", turns("a"), "by itself", "role"),
        ("{{ m.content.replace('/fast', '') }}", turns("a /fast"), "hold '/fast'", "'/fast'"),
    ],
)
def test_what_pieces_cannot_serve_is_said_and_refused(
    body, messages, said, refusal, tmp_path, capsys
):
    tokenizer, template = chat_tokenizer(), EACH.format(body)
    codec = codec_of(tokenizer, template)
    ((ids, message),) = in_cpp(tmp_path, codec.constants(), [messages])
    assert said in capsys.readouterr().err
    assert ids is None
    assert "chat template can't serve" in message
    assert refusal in message
    assert [codec.encode_chat(messages)] == rendered_ids(tokenizer, template, [messages])


def test_python_passes_tool_calls_on_and_they_cannot_end_a_turn():
    tokenizer = chat_tokenizer()
    template = EACH.format("{{ m.content or m.tool_calls | tojson }}")
    codec = codec_of(tokenizer, template)

    def call(text):
        calling = {"role": "assistant", "tool_calls": [{"arguments": {text: text}}]}
        return [*turns("a"), calling, {"role": "tool", "content": text}]

    assert [codec.encode_chat(call("b"))] == rendered_ids(tokenizer, template, [call("b")])
    assert codec.encode_chat(call("<|end|>")).count(tokenizer.token_to_id("<|end|>")) == 3


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "has no message"),
        ([{"role": "user"}], 'message 0 must have a "role" and a "content"'),
        ([*turns("a"), "b"], "message 1 must have"),
        ([{"role": "user<|end|>", "content": "a"}], "must be a word"),
        (turns("a", system="b"), "the chat template fails on this conversation: no system"),
    ],
)
def test_a_bad_conversation_is_explained(messages, message):
    body = "{{ raise_exception('no system') if m.role == 'system' else m.content }}"
    with pytest.raises(ValueError, match=message):
        codec_of(chat_tokenizer(), EACH.format(body)).encode_chat(messages)
