"""opkiln serve's endpoints, through the openai package."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from chat_support import chat_model
from serve_support import CHAT, COMPLETIONS, NAME, serving

import opkiln
from support import needs_executorch

SAMPLED = {"max_tokens": 24, "seed": 7}


@pytest.fixture(scope="module")
def model():
    return chat_model()[0]


@pytest.fixture(scope="module")
def client():
    with serving(chat_model()[0]) as client:
        yield client


def test_the_model_is_listed_under_its_name(client):
    assert [it.id for it in client.api.models.list()] == [NAME]
    assert client.api.models.retrieve(NAME).id == NAME
    for call in (lambda: client.api.models.retrieve("other"), lambda: client.chat(model="other")):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == "model_not_found"
    assert client.send("/health") == (200, '{"status":"ok"}')


def test_a_chat_is_answered_as_generate_does(client, model):
    parts = [{"type": "text", "text": "Hello"}]
    messages = [{"role": "developer", "content": "Be short."}, {"role": "user", "content": parts}]
    settings = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5}
    more = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1}
    found = client.chat(messages=messages, **SAMPLED, **settings, extra_body=more)
    plain = [{"role": "system", "content": "Be short."}, {"role": "user", "content": "Hello"}]
    expected = model.generate(plain, 24, seed=7, **settings, **more)
    (choice,) = found.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (found.model, found.object, choice.finish_reason) == (NAME, "chat.completion", "length")
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (len(expected.prompt), 24)
    assert found.usage.total_tokens == len(expected.prompt) + 24
    # A message goes back as the client gives it, with all its empty fields.
    messages += [choice.message.model_dump(), {"role": "user", "content": "More"}]
    again = client.chat(messages=messages, max_completion_tokens=1, tools=[], store=False)
    assert again.usage.prompt_tokens_details.cached_tokens >= len(expected.prompt)


def test_a_stream_holds_each_choice_and_the_usage(client):
    settings = SAMPLED | {"n": 3, "logprobs": True}
    whole = client.chat(**settings)
    assert len({it.message.content for it in whole.choices}) == 3
    *chunks, last = client.chat(**settings, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        own = [it for chunk in chunks for it in chunk.choices if it.index == choice.index]
        assert "".join(it.delta.content for it in own) == choice.message.content
        assert [it.delta.role for it in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [it.finish_reason for it in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [it for part in own for it in part.logprobs.content] == choice.logprobs.content


def test_prompts_of_every_form_are_completed(client, model):
    ids = [model.encode(text, raw=True) for text in ("Hello", "Größe <s>")]
    expected = [model.generate(it, 16).text for it in ids]
    for prompt, count in [("Hello", 1), (ids[0], 1), (["Hello", "Größe <s>"], 2), (ids, 2)]:
        found = client.complete(prompt, temperature=0, n=2)
        assert [it.text for it in found.choices] == [it for it in expected[:count] for _ in "12"]
        assert found.usage.prompt_tokens == sum(map(len, ids[:count]))
    chunks = client.complete(top_p=0, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello" + expected[0]


def test_stop_strings_and_tokens_end_an_answer(client):
    whole = client.complete(**SAMPLED).choices[0].text
    stop = whole[len(whole) // 2 :][:4]
    (found,) = client.complete(**SAMPLED, stop=["never", stop]).choices
    assert (found.text, found.finish_reason) == (whole[: whole.index(stop)], "stop")
    chunks = client.complete(**SAMPLED, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == found.text
    (at_once,) = client.chat(logit_bias={"2": 100}, stream=True)
    assert (at_once.choices[0].delta.content, at_once.choices[0].finish_reason) == ("", "stop")
    ignored = client.chat(max_tokens=3, logit_bias={"2": 100}, extra_body={"ignore_eos": True})
    assert ignored.usage.completion_tokens == 3


def test_log_probabilities_are_those_of_the_logits(client, model):
    done = model.generate("Hello", 24, temperature=1, seed=7)
    expected = model.logits(done.prompt + done.tokens).log_softmax(1)[len(done.prompt) - 1 : -1]
    (choice,) = client.chat(**SAMPLED, logprobs=True, top_logprobs=3).choices
    scores = choice.logprobs.content
    close = {"rtol": 0, "atol": 0.1}
    found = torch.tensor([it.logprob for it in scores])
    torch.testing.assert_close(found, expected[range(24), done.tokens], **close)
    found = torch.tensor([[other.logprob for other in it.top_logprobs] for it in scores])
    torch.testing.assert_close(found, expected.topk(3).values, **close)
    text = bytes(byte for it in scores for byte in it.bytes).decode(errors="replace")
    assert text == choice.message.content


def test_an_echoed_prompt_is_scored(client, model):
    text = "Hello, world! It's what we do. " * 12
    ids = model.encode(text, raw=True)
    assert len(ids) > 100
    (choice,) = client.complete(text, echo=True, logprobs=2, max_tokens=1, temperature=0).choices
    expected, found = model.logits(ids).log_softmax(1), choice.logprobs
    wanted = [*expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
    assert found.token_logprobs[1:] == pytest.approx(wanted, abs=0.1)
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert all(len(it) in (2, 3) for it in found.top_logprobs[1:])
    assert "".join(found.tokens[:-1]) == choice.text[: found.text_offset[-1]] == text


class Planet(pydantic.BaseModel):
    name: Literal["Mars", "Größe"]
    moons: int = pydantic.Field(ge=0, le=99)
    rings: list[bool] = pydantic.Field(max_length=3)


def test_json_follows_a_schema(client):
    messages = [{"role": "user", "content": "A planet"}]
    found = client.api.chat.completions.parse(
        model=NAME, messages=messages, response_format=Planet, n=8, seed=0
    )
    assert all(isinstance(it.message.parsed, Planet) for it in found.choices)
    assert len({it.message.content for it in found.choices}) > 4
    found = client.chat(response_format={"type": "json_object"}, max_tokens=3, n=4, seed=0)
    assert all(it.message.content.startswith("{") for it in found.choices)


def test_a_schema_reads_no_file(client, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": 1}')
    for schema in ({"$ref": path.as_uri()}, {"type": "list"}, {"x-guidance": {"lenient": True}}):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat(response_format=wanted)
        assert caught.value.param == "response_format"


def test_requests_that_come_together_get_their_own_answers(client, model):
    def answer(seed):
        chunks = client.chat(f"Hello {seed}", max_tokens=20, seed=seed, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    expected = [model.generate(f"Hello {it}", 20, temperature=1, seed=it).text for it in range(12)]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(answer, range(12))) == expected


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["a"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "name": "b"}]}, "messages[0].name"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": IMAGE}]},
            "messages[0].content[0].image_url",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 3000}]}, "messages"),
        (CHAT, {"model": None}, "model"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"temperature": 3}, "temperature"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": 2048}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 10**30}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stop": {"a": 1}}, "stop"),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"logit_bias": {"720": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"7": "a"}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"stream_options": {"other": 1}}, "stream_options.other"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [720]}, "prompt"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt"),
        (COMPLETIONS, {"prompt": [{"role": "user", "content": "a"}]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_field_is_a_400_that_names_it(client, path, fields, param):
    good = {"messages": [{"role": "user", "content": "a"}]} if path == CHAT else {"prompt": "a"}
    status, text = client.send(path, {"model": NAME} | good | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"{", 400),
        (CHAT, b"[]", 400),
        (CHAT, b"\xff", 400),
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b'{"temperature": NaN}', 400),
        (COMPLETIONS, b'{"model": "tiny/model", "prompt": "\\ud800"}', 400),
        (CHAT, None, 405),
        ("/v1/embeddings", b"{}", 404),
        ("/docs", None, 404),
    ],
    ids=lambda it: str(it)[:24],
)
def test_every_error_has_openai_s_form(client, path, body, status):
    found, text = client.send(path, body)
    assert (found, set(json.loads(text)["error"])) == (status, {"message", "type", "param", "code"})


def test_metrics_count_requests_and_tokens(client):
    client.wait_until_idle()
    before = client.metrics()
    usage = client.chat(**SAMPLED).usage
    client.send(CHAT, b"{")
    client.wait_until_idle()
    added = {name: value - before.get(name, 0) for name, value in client.metrics().items()}
    assert added["opkiln_prompt_tokens_total"] == usage.prompt_tokens
    assert added["opkiln_generated_tokens_total"] == added["opkiln_steps_total"] == 24
    assert added["opkiln_first_token_seconds_count"] == added["opkiln_requests_total400"] == 1


@needs_executorch
def test_a_program_is_served_one_request_at_a_time(model, tmp_path):
    model.export(tmp_path / "model.pte")
    with serving(opkiln.LanguageModel(tmp_path / "model.pte")) as client:
        found = client.chat(**SAMPLED, n=3, logprobs=True)
    expected = [model.generate("Hello", 24, temperature=1, seed=seed).text for seed in (7, 8, 9)]
    assert [it.message.content for it in found.choices] == expected
