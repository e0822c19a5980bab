"""Whom opkiln serve answers, what it refuses, and how it ends."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from chat_support import chat_model, chat_parts
from serve_support import CHAT, COMPLETIONS, NAME, Client, serving
from test_generate import run_command

from opkiln._serve import exchange
from opkiln._serve.access import Access
from opkiln._serve.errors import ApiError
from opkiln._text.language_model import parts_of

LONG = {"model": NAME, "prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return chat_model(max_sequences=2)[0]


@contextlib.contextmanager
def stepping_by_hand(model):
    """Gives a semaphore from which each step takes one."""
    pool, allowed = parts_of(model)[1].pool, threading.Semaphore(0)
    step = pool.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "step", lambda *given: allowed.acquire() and step(*given))
        try:
            yield allowed
        finally:
            allowed.release(10**5)


def test_loopback_refuses_a_foreign_host_or_origin(model):
    with serving(model) as client:
        own = f"localhost:{client.port}"
        for headers in ({"Host": own, "Origin": f"http://{own}"}, {"Host": "[::1]"}):
            assert client.send("/v1/models", **headers)[0] == 200
        hosts = ["a.invalid", "localhost.invalid", "127.0.0.1.invalid", "localhost@a.invalid", ""]
        origins = ["null", "http://a.invalid", "http://localhost:1", f"http://{own}.invalid"]
        for headers in [*({"Host": it} for it in hosts), *({"Origin": it} for it in origins)]:
            assert client.send(COMPLETIONS, LONG, **headers)[0] == 403, headers
            assert client.send("/health", **headers)[0] == 403


def test_a_key_guards_all_but_health(model):
    with serving(model, key="sesame") as client:
        assert client.chat(max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            client.api.with_options(api_key="sesam").models.list()
        for headers in ({}, {"Authorization": "sesame"}, {"Authorization": "Bearer é"}):
            assert client.send("/metrics", **headers)[0] == 401
        assert client.send("/health")[0] == 200


def test_any_other_address_needs_a_key(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)  # Nothing here may listen.
    monkeypatch.delenv("OPKILN_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "0"):
        with pytest.raises(ValueError, match="needs an API key"):
            Access(host, 0, None)
    with pytest.raises(ValueError, match="not empty"):
        Access("0.0.0.0", 0, "")
    assert "needs an API key" in run_command("serve", "absent", "--host", "0.0.0.0").stderr
    access = Access("0.0.0.0", 0, "sesame")
    access.check({"host": "a.invalid", "authorization": "Bearer sesame"}, CHAT)
    with pytest.raises(ApiError, match="API key"):
        access.check({"host": "localhost"}, CHAT)


def test_a_large_body_or_answer_is_refused(model):
    with serving(model, max_body_bytes=1000, max_new_tokens=5, max_queue=1) as client:
        with client.connect() as connection:  # Before any of it is sent.
            connection.request("POST", CHAT, headers={"Content-Length": "1001"})
            assert connection.getresponse().status == 413
        assert client.send(CHAT, iter([b" " * 600] * 2))[0] == 413
        assert client.chat(seed=0).usage.completion_tokens == 5
        for field, value in (("max_tokens", 6), ("n", 4)):
            with pytest.raises(openai.BadRequestError) as caught:
                client.chat(**{field: value})
            assert caught.value.param == field


def test_a_full_queue_is_a_429_and_those_in_it_are_answered(model):
    with serving(model, max_queue=1) as client, ThreadPoolExecutor(3) as pool:
        with stepping_by_hand(model):
            calls = [pool.submit(client.chat, max_tokens=4, seed=0) for _ in range(3)]
            client.wait_for(answers_held=3)
            with pytest.raises(openai.RateLimitError):
                client.chat()
        assert [it.result().usage.completion_tokens for it in calls] == [4] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(model, stream):
    with serving(model) as client, stepping_by_hand(model) as allowed:
        steps = client.metrics()["opkiln_steps_total"]
        with client.connect() as connection:
            connection.request("POST", COMPLETIONS, json.dumps(LONG | {"stream": stream, "n": 3}))
            allowed.release(2)
            client.wait_for(steps_total=steps + 2, answers_running=2, answers_waiting=1)
            assert client.metrics()["opkiln_cache_tokens"] > 0
        client.wait_for(answers_held=0)
        allowed.release()
        client.wait_until_idle()


def test_a_body_that_never_comes_loses_its_place(model, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.05)
    with serving(model) as client, client.connect() as connection:
        connection.request("POST", CHAT, headers={"Content-Length": "10"})
        assert connection.getresponse().status == 408
        client.wait_until_idle()


def test_a_failed_step_is_an_error_and_the_server_goes_on(model):
    def fail(*_):
        raise RuntimeError("out of memory")

    with serving(model) as client:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parts_of(model)[1].pool, "step", fail)
            with pytest.raises(openai.InternalServerError, match="out of memory"):
                client.chat()
            with pytest.raises(openai.APIError, match="out of memory"):
                list(client.chat(stream=True))
        assert client.chat(max_tokens=2, seed=0).usage.completion_tokens == 2


def test_sigterm_finishes_what_is_running_and_no_prompt_is_logged(tmp_path):
    for part in chat_parts():
        part.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "opkiln", "serve", tmp_path, "--port", "0", "--threads", "1"]
    environment = os.environ | {"OPKILN_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            lines = (re.search(r"at http://127.0.0.1:(\d+)/v1", it) for it in process.stderr)
            client = Client(int(next(filter(None, lines))[1]), "sesame")
            assert client.send("/v1/models?secret")[0] == 401
            settings = {"max_tokens": 2000, "n": 2, "stream_options": {"include_usage": True}}
            more = {"model": str(tmp_path), "extra_body": {"ignore_eos": True}}
            chunks = client.chat("secret", stream=True, **settings, **more)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].usage.completion_tokens == 4000
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
